"""Layer-wise distillation between any two networks.

Forward hooks keep the outputs of some layers, the taps, of a student and of its teacher. Each of
the student's goes through an adapter, a learned 1×1 convolution, and a term then compares it with
the teacher's.

taps.py has the hooks, pairs.py chooses the layers, and terms/builtin.py has the terms' formulas.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.config.terms import parse_terms
from mattekd.distill.pairs import Link, find_links
from mattekd.distill.survey import TappedNetwork, first_parameter
from mattekd.distill.taps import Features, TapReader
from mattekd.distill.teachers.failures import without_gradient
from mattekd.errors import MattekdError
from mattekd.model.blocks.ops import at_least_fp32


class Distiller(nn.Module):
    """Gives the loss between a student's layers and a teacher's. Its parameters are the adapters.

        distiller = Distiller(student, teacher, example=x)
        optimizer = torch.optim.Adam([*student.parameters(), *distiller.parameters()])
        with distiller.watching():
            prediction = student(x)
            with torch.no_grad():
                teacher(x)
        (task_loss(prediction) + distiller.loss()).backward()

    Args:
        student: Any module. Neither it nor the teacher is changed.
        teacher: Any module, or several by name.
        terms: As a recipe's `distill_terms`, such as {"l2": {"taps": ["encoder.*"]}}. With none,
            the convolutions are paired and compared as `standardized`, and the pairs are printed.
        example: An input of both networks, or a tuple of their arguments. It gives the shapes.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module | Mapping[str, nn.Module],
        terms: Mapping[str, Any] | list[Link] | None = None,
        *,
        example: Any = None,
    ) -> None:
        super().__init__()
        teachers = teacher if isinstance(teacher, Mapping) else {"teacher": teacher}
        self.links = _links(terms, student, teachers, example)
        # Through their readers, so that the networks are no part of this module.
        self._reader = TapReader(student)
        self.teacher_readers = {name: TapReader(network) for name, network in teachers.items()}
        self.adapters = nn.ModuleDict({link.key: link.make_adapter() for link in self.links})
        for link in self.links:
            self.register_buffer(link.key, link.kept, persistent=False)
        like = at_least_fp32(first_parameter(student))
        self.to(like.device, like.dtype)
        self.losses: dict[str, Tensor] = {}
        """Each pair's part in the last `loss`, before any weight."""
        self._watched = self.links
        if terms is None:
            print(self.describe())

    @contextmanager
    def watching(
        self, links: list[Link] | None = None, clips: Sequence[int] | None = None
    ) -> Iterator[None]:
        """Hook both networks, which are to be called in the block, in any order.

        The trainer gives the `links` of its pass, and the B and T of its `clips`.
        """
        self._watched, self.losses = self.links if links is None else links, {}
        with ExitStack() as hooks:
            taps = [link.pair.student for link in self._watched]
            hooks.enter_context(self._reader.reading(taps, clips))
            for name, reader in self.teacher_readers.items():
                taps = [t for x in self._watched if x.teacher == name for t in x.teacher_taps]
                hooks.enter_context(reader.reading(taps, clips))
            yield
        self._forget_if_done()

    def loss(
        self, progress: float = 0, *, matte: Tensor | None = None, failed: Tensor | None = None
    ) -> Tensor:
        """Return the sum over the terms of weight × the mean loss of the term's pairs.

        Args:
            progress: How much of the run is over, from 0 to 1, for a term's `schedule`.
            matte: The true alpha, for a term's `edge_weight` and `skip_mistakes`.
            failed: For each sample, whether to learn nothing from it.
        """
        if self._watched and (self._reader.taps or not self.losses):
            self.losses = self(*self.features(), matte, failed)
            self._forget_if_done()
        return sum(self.terms(progress).values(), torch.zeros(()))

    def terms(self, progress: float = 0) -> dict[str, Tensor]:
        """Return each term's part in the last `loss`, with its weight."""
        terms = {}
        for name, spec in {link.spec.name: link.spec for link in self._watched}.items():
            own = [self.losses[link.name] for link in self._watched if link.spec is spec]
            terms[name] = spec.weight_at(progress) * torch.stack(own).mean()
        return terms

    def forward(
        self,
        student: Features,
        teachers: Mapping[str, Features],
        matte: Tensor | None,
        failed: Tensor | None,
    ) -> dict[str, Tensor]:
        """Return the loss of each pair."""
        edged = any(link.spec.edge_weight for link in self._watched)
        edges = matte_edges(matte) if edged and matte is not None else None
        losses = {}
        for link in reversed(self._watched):  # A decoder's last maps need the most scratch space.
            ours, theirs = self.both_sides(link, student, teachers)
            if not isinstance(adapter := self.adapters[link.key], nn.Identity):
                frames = ours.flatten(0, 1).to(next(adapter.parameters(), ours).dtype)
                ours = adapter(frames).unflatten(0, ours.shape[:2])
            ours, mistakes = without_gradient(ours, failed), None
            their_matte = teachers[link.teacher].get("pha")  # A segmentation pass has none.
            if link.spec.skip_mistakes and matte is not None and their_matte is not None:
                mistakes = torch.sub(*same_size(their_matte.to(matte), matte)).abs()
            with torch.autocast(ours.device.type, enabled=False):
                pair = at_least_fp32(ours), at_least_fp32(theirs)
                own_edges = edges if link.spec.edge_weight else None
                losses[link.name] = _pair_loss(link, pair, own_edges, mistakes)
        return dict(reversed(losses.items()))

    def features(self) -> tuple[Features, dict[str, Features]]:
        """Return what the hooks have kept: the student's, and each teacher's."""
        theirs = {
            name: {tap: _constant(clips) for tap, clips in reader.features().items()}
            for name, reader in self.teacher_readers.items()
        }
        return self._reader.features(), theirs

    def both_sides(
        self, link: Link, student: Features, teachers: Mapping[str, Features]
    ) -> tuple[Tensor, Tensor]:
        """Return a pair's features on one device and at one size, before the adapter."""
        ours, theirs = student.get(link.pair.student), teachers[link.teacher].get(link.pair.teacher)
        if ours is None or theirs is None:
            raise MattekdError(
                f"The {'student' if ours is None else 'teacher'}'s side of {link.name} did not "
                "run. Both networks have to be called inside `with distiller.watching():`."
            )
        if ours.shape[:2] != theirs.shape[:2] or ours.shape[1] < link.term.least_frames:
            raise MattekdError(
                f"{link.name} needs the same clips on both sides, of {link.term.least_frames} or "
                f"more frames, and has {tuple(ours.shape)} and {tuple(theirs.shape)}."
            )
        theirs = theirs.to(ours.device)
        if (kept := getattr(self, link.key)) is not None:
            theirs = theirs.movedim(2, -1).index_select(-1, kept).movedim(-1, 2)
        return same_size(ours, theirs)

    def keep_hooks(self) -> None:
        """Leave the hooks on, as a compiled network needs. They still act only when watching."""
        for link in self.links:
            self._reader.hook_for_good(link.pair.student)
            for tap in link.teacher_taps:
                self.teacher_readers[link.teacher].hook_for_good(tap)

    def describe(self, notes: Mapping[Link, str] | None = None) -> str:
        lines, spec = [f"{len(self.links)} distillation pairs (student ← teacher):"], None
        for link in self.links:
            if link.spec is not spec:
                spec = link.spec
                lines.append(f"{spec.name}: {spec.kind} × {spec.weight:g}, from {link.teacher}")
            said = [] if isinstance(self.adapters[link.key], nn.Identity) else ["adapter"]
            said += [notes[link]] if notes else []
            note = f" ({'; '.join(said)})" if said else ""
            lines.append(f"  {link.pair.student} ← {link.pair.teacher}{note}")
        return "\n  ".join(lines)

    def _forget_if_done(self) -> None:
        if self.losses and not self._reader.taps:
            for reader in (self._reader, *self.teacher_readers.values()):
                reader.forget()


def _links(
    terms: Any, student: nn.Module, teachers: Mapping[str, nn.Module], example: Any
) -> list[Link]:
    if isinstance(terms, list) and all(isinstance(each, Link) for each in terms):
        return terms
    networks = student, *teachers.values()
    if not (teachers and all(isinstance(each, nn.Module) for each in networks)):
        raise MattekdError("The student and the teacher must each be an nn.Module.")
    if student in teachers.values():
        raise MattekdError("The student is its own teacher. Give the teacher a copy.deepcopy.")
    if not (terms is None or (terms and isinstance(terms, Mapping))):
        raise MattekdError(
            f"terms must be like {{'l2': {{'taps': ['layer1']}}}}, not {terms!r:.80}."
        )
    specs = parse_terms(terms or {"standardized": {}})
    if any(spec.passes for spec in specs):
        raise MattekdError("A term's `passes` are the trainer's. Leave them out.")
    ours = TappedNetwork(student, example)
    theirs = {name: TappedNetwork(network, example) for name, network in teachers.items()}
    return [link for spec in specs for link in find_links(spec, ours, theirs)]


def _constant(clips: Tensor) -> Tensor:
    """A teacher gets no gradient, however it was run. Autograd refuses inference mode's tensors."""
    return clips.clone() if clips.is_inference() else clips.detach()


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


def _pair_loss(
    link: Link, pair: tuple[Tensor, Tensor], edges: Tensor | None, mistakes: Tensor | None
) -> Tensor:
    """Weigh the error, never its gradient.

    A term that normalises is blind to a channel's mean and scale. A part of its gradient alone is
    not, and would push those without end.
    """
    if edges is None and mistakes is None:
        return link.term.mean_error(*pair)
    if (error := link.term.error(*pair)).ndim != 5:
        return error.mean()
    error = error.mean(2, keepdim=True)
    if mistakes is not None:
        error = error * _trust(mistakes, error)
    return error.mean() if edges is None else weighted_mean(error, edges, link.spec.edge_weight)


def _trust(mistakes: Tensor, like: Tensor) -> Tensor:
    """Return 1 for the places of `like` where a matte is right, and 0 near those a third off."""
    frames = mistakes[:, -like.shape[1] :].flatten(0, 1)
    near = F.max_pool2d(F.adaptive_avg_pool2d(frames, (like.shape[3], like.shape[4])), 3, 1, 1)
    return (1 - 3 * near).clamp(min=0).unflatten(0, like.shape[:2]).to(like)


def matte_edges(matte: Tensor) -> Tensor:
    """Return (B, T, 1, H, W), with 1 where alpha is soft or changes, and 0 where it is solid."""
    frames = matte.flatten(0, -4)
    highest, lowest = (sign * F.max_pool2d(sign * frames, 3, 1, 1) for sign in (1, -1))
    return ((highest > 0.05) & (lowest < 0.95)).to(matte.dtype).unflatten(0, (len(matte), -1))


def weighted_mean(error: Tensor, edges: Tensor, edge_weight: float) -> Tensor:
    """Count a place that touches the edge 1 + `edge_weight` times, within each clip."""
    edges = edges[:, -error.shape[1] :]
    touches = F.adaptive_max_pool2d(edges.flatten(0, 1), error.shape[-2:])
    weights = 1 + edge_weight * touches.unflatten(0, edges.shape[:2])
    weights = weights / weights.mean((1, 2, 3, 4), keepdim=True)
    return (error * weights).mean()
