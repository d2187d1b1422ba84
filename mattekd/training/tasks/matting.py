"""Training the network: from labels, from teachers, or from both."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.distill.distiller import (
    Distiller,
    Inherited,
    Link,
    PassShape,
    features_of,
    same_size,
    total_loss,
)
from mattekd.distill.taps import Features, Read, TapReader, read_taps
from mattekd.distill.teachers.failures import without_gradient
from mattekd.distill.views import side_by_side, similarity
from mattekd.errors import MattekdError
from mattekd.model import Prediction
from mattekd.model.blocks.ops import resize
from mattekd.model.parts import PARTS, Call, Mode, Tappable, part_of
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import write_with_adapters
from mattekd.training.compiling import compiled
from mattekd.training.engine import Engine
from mattekd.training.inheriting import KeptChannels, parent_of
from mattekd.training.networks import load_extras, refiner_rate, saved_extras, start_network
from mattekd.training.passes import NETWORK_FAMILIES, Pass
from mattekd.training.passes.unlabeled import PseudoLabelPass
from mattekd.training.schedule import hard_share
from mattekd.training.streams import carrying_on, remember
from mattekd.training.tasks.base import Losses, StepInfo, Tagged, Task, Trainable
from mattekd.training.teachers import Teachers, terms_of

log = logging.getLogger(__name__)


class TeacherOutputs(NamedTuple):
    """What the teachers make of one batch of a pass."""

    pass_name: str
    features: Mapping[str, Features]
    """By teacher."""
    matte: Tensor | None
    failed: Tensor | None


class StudentOutputs(NamedTuple):
    prediction: Prediction
    features: Features
    link_losses: dict[str, Tensor]
    auxiliary: dict[str, Tensor]
    """Segmentation logits at full size, by the decoder's stage."""


class MattingTask(Task):
    families = NETWORK_FAMILIES
    trains_network = True

    def __init__(
        self,
        settings: Settings,
        passes: Sequence[Pass],
        teachers: Mapping[str, Tappable],
        resumed: Checkpoint | None,
    ) -> None:
        super().__init__(settings, passes, teachers, resumed)
        self.network = start_network(settings, resumed)
        self.auxiliary = nn.ModuleDict()
        self.distiller: Distiller | None = None
        inherited = None
        if settings.inherit:
            self.kept = KeptChannels(saved_extras(settings, resumed) or {})
            inherited = Inherited(parent_of(teachers)[0], self.kept.by_tap())
        if settings.distill:
            shapes = {each.name: PassShape(each.call.mode, each.frames) for each in passes}
            self.distiller = Distiller(
                terms_of(settings), self.network, teachers, shapes, inherited
            )
        weights = enumerate(settings.auxiliary_weights or (), start=1)
        self._auxiliary_weights = {f"decode{n}": weight for n, weight in weights if weight}
        for stage in self._auxiliary_weights:
            self.auxiliary[stage] = nn.Conv2d(self.network.widths[stage], 1, 1)
        self._read: Read = partial(read_taps, self.network)
        self._learn = self._taught
        just_inherited = resumed is not None and not resumed.state
        if (fresh := load_extras(self, settings, resumed)) and not just_inherited:
            log.warning(
                "%d adapters start afresh: they were not saved with these weights and terms.", fresh
            )
        if any(each.call.mode is Mode.BACKBONE and not self.links_in(each.name) for each in passes):
            raise MattekdError(
                "With only a foundation teacher, --unlabeled needs --distill and a term on the "
                "backbone. For mattes as labels, add --teacher-checkpoint."
            )

    def links_in(self, pass_name: str) -> list[Link]:
        return [] if self.distiller is None else self.distiller.links_in(pass_name)

    def trainables(self, ranks: int) -> Iterator[Trainable]:
        settings = self.settings
        rates = {
            "backbone": settings.learning_rate_backbone,
            "aspp": settings.learning_rate_aspp,
            "refiner": refiner_rate(settings),
        }
        for path, parameter in self.network.named_parameters():
            part = part_of(path)
            rate = rates.get(part, settings.learning_rate_decoder)
            always_refines = part == "refiner" and self.network.decoder.lean
            modes = PARTS["project_mat" if always_refines else part]
            yield Trainable(parameter, part, rate, self._passes_in(modes))
        rate = settings.learning_rate_adapters
        for parameter in self.auxiliary.parameters():
            yield Trainable(parameter, "auxiliary", rate, self._passes_in([Mode.SEGMENTATION]))
        if self.distiller is None:
            return
        for link in self.distiller.links:
            in_all = len(link.passes) == len(self.passes)
            group = "adapters" if in_all else f"adapters_{'+'.join(sorted(link.passes))}"
            for parameter in self.distiller.adapter(link).parameters():
                yield Trainable(parameter, group, rate, link.passes)

    def prepare(self, teachers: Teachers, device: torch.device) -> None:
        if self.distiller is not None:
            self.distiller.move_channel_lists(device)
        if not self.settings.compile:
            return
        # All passes' taps at once, since a hook that came later would outdate compiled graphs.
        reader = TapReader(self.network)
        reader.watch([f"decoder.{stage}" for stage in self.auxiliary])
        for link in self.distiller.links if self.distiller else ():
            reader.watch([link.pair.student])
            teachers.watch(link.teacher, link.pair.teacher)
        self._read, self._learn = reader.read, compiled(self._taught, "the student and its terms")

    def forward(
        self, src: Tensor, call: Call, targets: TeacherOutputs | None = None
    ) -> StudentOutputs:
        """Without `targets`, only the network runs."""
        if targets is None:
            return StudentOutputs(self.network.run(src, call), {}, {}, {})
        return self._learn(src, call, targets)

    def _taught(self, src: Tensor, call: Call, targets: TeacherOutputs) -> StudentOutputs:
        """All of `forward` that may be compiled."""
        stages = list(self.auxiliary) if call.mode is Mode.SEGMENTATION else []
        taps = [link.pair.student for link in self.links_in(targets.pass_name)]
        taps += [f"decoder.{stage}" for stage in stages]
        prediction, features = self._read(src, call, taps)
        losses, logits = {}, {}
        if self.distiller is not None:
            losses = self.distiller(targets.pass_name, features, *targets[1:])
        for stage in stages:
            small = self.auxiliary[stage](features[f"decoder.{stage}"].flatten(0, 1))
            logits[stage] = resize(small.to(src.dtype), src.shape[-2:]).unflatten(0, src.shape[:2])
        return StudentOutputs(prediction, features, losses, logits)

    def losses(
        self, engine: Engine, teachers: Teachers, current: Pass, batch: Batch, step: StepInfo
    ) -> Losses:
        src, links = current.source(batch), self.links_in(current.name)
        taps: dict[str, list[str]] = {}
        for link in links:
            taps.setdefault(link.teacher, []).append(link.pair.teacher)
        if teachers.labeller in taps:  # For pictures, but in every step, which keeps one graph.
            taps[teachers.labeller] += ["pha", "seg"]
        features = teachers.read(src, current.call, taps, step.states)
        failed = teachers.failures.of_any_teacher()
        targets = TeacherOutputs(current.name, features, current.matte(batch), failed)
        call = carrying_on(current.call, step.states, "student")
        outputs: StudentOutputs = engine(src, call, targets)
        remember(outputs.prediction, step.states, "student")

        scored = outputs.prediction
        if isinstance(current, PseudoLabelPass):
            rec, *mattes = scored
            scored = Prediction(rec, *(without_gradient(x, failed) for x in mattes))
        terms = current.loss(scored, batch, hard_share(self.settings, step.share))
        parts = [terms["total"]] if terms else []
        for stage, logits in outputs.auxiliary.items():
            terms[stage] = current.loss(Prediction([], seg=logits), batch)["total"]
            parts.append(self._auxiliary_weights[stage] * terms[stage])
        if links:
            terms["distill"] = total_loss(links, outputs.link_losses, step.share)
            parts.append(self.settings.distill_weight * terms["distill"])
        loss = sum(parts[1:], parts[0])

        scalars = {current.tag(name): value for name, value in ({"total": loss} | terms).items()}
        scalars |= {f"distill_{current.name}/{name}": v for name, v in outputs.link_losses.items()}
        images = {}
        if step.pictured:
            shown = current.images(outputs.prediction, batch)
            images = {current.tag(name): clips.detach() for name, clips in shown.items()}
        if links and (step.logged or step.pictured):
            _inspect(links, outputs, targets, scalars, images if step.pictured else None)
        return Losses(loss, scalars, images)

    def describe(self) -> str:
        return "" if self.distiller is None else self.distiller.describe()

    @classmethod
    def write(cls, folder: Path, stem: str, checkpoint: Checkpoint) -> None:
        write_with_adapters(folder / f"{stem}.pth", checkpoint)

    def _passes_in(self, modes: Collection[Mode]) -> list[str]:
        return [each.name for each in self.passes if each.call.mode in modes]


@torch.no_grad()
def _inspect(
    links: Sequence[Link],
    outputs: StudentOutputs,
    targets: TeacherOutputs,
    scalars: Tagged,
    images: Tagged | None,
) -> None:
    """Add each pair's similarity to the scalars, and both sides of it to the images."""
    name, by_term = targets.pass_name, dict[str, list[tuple[Tensor, Tensor]]]()
    for link in links:
        pair = same_size(*features_of(link, outputs.features, targets.features))
        scalars[f"similarity_{name}/{link.name}"] = similarity(*pair)
        by_term.setdefault(link.spec.name, []).append(pair)
    if images is None:
        return
    images |= {f"distill_{name}/{term}": side_by_side(pairs) for term, pairs in by_term.items()}
    for teacher, features in targets.features.items():
        for tap, shown in (("pha", torch.clone), ("seg", torch.sigmoid)):
            if tap in features and (ours := getattr(outputs.prediction, tap)) is not None:
                both = torch.stack([ours.flatten(0, 1), features[tap].flatten(0, 1)])
                images[f"distill_{name}/student_above_{teacher}"] = shown(both)
