"""A run's terms, bound to their taps, adapters and passes."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.config.terms import TermSpec
from mattekd.distill.pairs import Pair, TappedNetwork, find_pairs
from mattekd.distill.taps import Features
from mattekd.distill.teachers.failures import without_gradient
from mattekd.distill.terms import builtin  # noqa: F401  (It registers the terms.)
from mattekd.distill.terms.base import Term, build_term
from mattekd.errors import MattekdError, blaming
from mattekd.model.blocks.ops import at_least_fp32
from mattekd.model.parts import Mode, Tappable

log = logging.getLogger(__name__)


class PassShape(NamedTuple):
    """What decides whether a pair takes part in a pass."""

    mode: Mode
    frames: int


class Inherited(NamedTuple):
    """The teacher whose weights the student was given, and the channels kept of each tap."""

    teacher: str
    channels: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Link:
    """One pair of one term."""

    spec: TermSpec
    term: Term
    teacher: str
    pair: Pair
    passes: frozenset[str]
    kept: Tensor | None = None
    """The teacher's channels that the student's stand for, if it has inherited fewer."""

    @property
    def name(self) -> str:
        return f"{self.spec.name}/{self.pair.student}"

    @property
    def adapter_name(self) -> str:
        # A module's name has no dots.
        return f"{self.spec.name}:{self.pair.student}:{self.pair.teacher}".replace(".", "/")


class Distiller(nn.Module):
    """Holds the adapters, and gives each link a loss."""

    def __init__(
        self,
        specs: Sequence[TermSpec],
        student: Tappable,
        teachers: Mapping[str, Tappable],
        passes: Mapping[str, PassShape],
        inherited: Inherited | None = None,
    ) -> None:
        super().__init__()
        self._inherited = inherited
        self.adapters = nn.ModuleDict()
        self.links: list[Link] = []
        ours, theirs = (
            TappedNetwork(student),
            {name: TappedNetwork(t) for name, t in teachers.items()},
        )
        for spec in specs:
            teacher = spec.teacher or next(iter(teachers))
            with blaming(f"Distillation term '{spec.name}': "):
                links = list(self._link(spec, ours, teacher, theirs[teacher], passes))
            if not links:
                log.warning("Distillation term '%s' applies to none of the passes.", spec.name)
            self.links += links
        if not self.links:
            raise MattekdError("No tap of the student pairs with one of a teacher in any pass.")

    def links_in(self, pass_name: str) -> list[Link]:
        return [link for link in self.links if pass_name in link.passes]

    def adapter(self, link: Link) -> nn.Module:
        return self.adapters[link.adapter_name]

    def move_channel_lists(self, device: torch.device) -> None:
        """They are no buffers, so an engine leaves them where they were made."""
        for link in self.links:
            if link.kept is not None:
                link.kept.data = link.kept.to(device)

    def forward(
        self,
        pass_name: str,
        student: Features,
        teachers: Mapping[str, Features],
        matte: Tensor | None,
        failed: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the loss of each of a pass's links by name. `matte` gives the edges."""
        links = self.links_in(pass_name)
        edged = matte is not None and any(link.spec.edge_weight for link in links)
        edges = matte_edges(matte) if edged and matte is not None else None
        losses = {}
        for link in links:
            ours, theirs = same_size(*features_of(link, student, teachers))
            if not isinstance(adapter := self.adapter(link), nn.Identity):
                frames = ours.flatten(0, 1).to(next(adapter.parameters(), ours).dtype)
                ours = adapter(frames).unflatten(0, ours.shape[:2])
            ours = without_gradient(ours, failed)
            with torch.autocast(ours.device.type, enabled=False):
                pair, weight = (at_least_fp32(ours), at_least_fp32(theirs)), link.spec.edge_weight
                if edges is None or weight == 0:
                    losses[link.name] = link.term.mean_error(*pair)
                else:
                    losses[link.name] = weighted_mean(link.term.error(*pair), edges, weight)
        return losses

    def describe(self) -> str:
        lines = [f"{len(self.links)} distillation pairs (student ← teacher):"]
        for spec in {link.spec.name: link.spec for link in self.links}.values():
            links = [link for link in self.links if link.spec is spec]
            lines.append(f"{spec.name}: {spec.kind} × {spec.weight:g}, from {links[0].teacher}")
            for link in links:
                adapter = self.adapter(link)
                note = "" if isinstance(adapter, nn.Identity) else "adapter; "
                passes = ", ".join(sorted(link.passes))
                lines.append(f"  {link.pair.student} ← {link.pair.teacher} ({note}{passes})")
        return "\n  ".join(lines)

    def _link(
        self,
        spec: TermSpec,
        student: TappedNetwork,
        teacher_name: str,
        teacher: TappedNetwork,
        passes: Mapping[str, PassShape],
    ) -> Iterator[Link]:
        term = build_term(spec)
        for pair in find_pairs(spec.taps or term.default_taps, student, teacher):
            ours, theirs = student.taps[pair.student], teacher.taps[pair.teacher]
            active = [
                name
                for name, (mode, frames) in passes.items()
                if mode in ours.modes and frames >= term.least_frames
                if spec.passes is None or name in spec.passes
            ]
            for name in active:
                if passes[name].mode not in theirs.modes:
                    raise MattekdError(
                        f"the teacher's {pair.teacher} does not run in the {name} pass. "
                        "Leave that pass out of the term's `passes`."
                    )
            if active:
                kept = None if spec.adapter else self._kept(teacher_name, pair)
                link = Link(spec, term, teacher_name, pair, frozenset(active), kept)
                needed = term.compares_channels and not pair.aligned and kept is None
                wanted = theirs.shape[0] if kept is None else len(kept)
                self.adapters[link.adapter_name] = term.adapter(
                    ours.shape[0], wanted, needed if spec.adapter is None else spec.adapter
                )
                yield link

    def _kept(self, teacher: str, pair: Pair) -> Tensor | None:
        inherited = self._inherited
        if inherited is None or inherited.teacher != teacher or pair.aligned:
            return None
        return inherited.channels.get(pair.student) if pair.student == pair.teacher else None


def features_of(
    link: Link, student: Features, teachers: Mapping[str, Features]
) -> tuple[Tensor, Tensor]:
    ours, theirs = student.get(link.pair.student), teachers[link.teacher].get(link.pair.teacher)
    if ours is None or theirs is None:
        side = "student" if ours is None else "teacher"
        raise MattekdError(f"The {side}'s side of {link.name} did not run.")
    if link.kept is not None:
        theirs = theirs.movedim(2, -1).index_select(-1, link.kept).movedim(-1, 2)
    return ours, theirs


def same_size(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Average the larger of two clips down to the size of the smaller."""
    if first.shape[-2:] == second.shape[-2:]:
        return first, second
    size = min(first.shape[-2], second.shape[-2]), min(first.shape[-1], second.shape[-1])
    first, second = (
        F.adaptive_avg_pool2d(x.flatten(0, 1), size).unflatten(0, x.shape[:2])
        for x in (first, second)
    )
    return first, second


def total_loss(links: Sequence[Link], losses: Mapping[str, Tensor], share: float) -> Tensor:
    """Sum the terms, each the mean over its links times its weight at this share of the run."""
    by_term: dict[str, list[Link]] = {}
    for link in links:
        by_term.setdefault(link.spec.name, []).append(link)
    means = (
        own[0].spec.weight_at(share) * torch.stack([losses[link.name] for link in own]).mean()
        for own in by_term.values()
    )
    return torch.stack(list(means)).sum()


def matte_edges(matte: Tensor) -> Tensor:
    """Return, for (B, T, 1, H, W), 1 where alpha is soft or changes, and 0 where it is solid."""
    frames = matte.flatten(0, 1)
    highest, lowest = (sign * F.max_pool2d(sign * frames, 3, 1, 1) for sign in (1, -1))
    return ((highest > 0.05) & (lowest < 0.95)).to(matte.dtype).view(matte.shape)


def weighted_mean(error: Tensor, edges: Tensor, edge_weight: float) -> Tensor:
    """Count a place that touches the edge 1 + `edge_weight` times, within each clip."""
    if error.ndim != 5:
        return error.mean()
    edges = edges[:, -error.shape[1] :]
    touches = F.adaptive_max_pool2d(edges.flatten(0, 1), error.shape[-2:])
    weights = 1 + edge_weight * touches.unflatten(0, edges.shape[:2])
    weights = weights / weights.mean((1, 2, 3, 4), keepdim=True)
    return (error.mean(2, keepdim=True) * weights).mean()
