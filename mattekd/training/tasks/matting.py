"""Training the network: from labels, from teachers, or from both."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.distill import Distiller
from mattekd.distill.pairs import Link
from mattekd.distill.taps import TapReader
from mattekd.distill.teachers.failures import without_gradient
from mattekd.distill.views import one_above_the_other, pictures, similarities
from mattekd.engine import Engine
from mattekd.errors import MattekdError
from mattekd.model import Prediction
from mattekd.model.blocks.ops import resize
from mattekd.model.parts import PARTS, Mode, Tappable, part_of
from mattekd.model.quantize import roundings
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import write_with_adapters
from mattekd.train_ds import training_step
from mattekd.training.links import links_with_passes
from mattekd.training.passes import NETWORK_FAMILIES, Pass
from mattekd.training.passes.unlabeled import PseudoLabelPass
from mattekd.training.setup.inheriting import KeptChannels, parent_of
from mattekd.training.setup.networks import load_extras, refiner_rate, start_network
from mattekd.training.streams import States, carrying_on, remember
from mattekd.training.tasks.base import Losses, StepInfo, Tagged, Task, Trainable, hard_share
from mattekd.training.teachers import Teachers, terms_of

log = logging.getLogger(__name__)


class MattingTask(Task):
    """Its step is in train_ds.py."""

    families = NETWORK_FAMILIES
    trains_network = True

    def __init__(
        self,
        settings: Settings,
        passes: Sequence[Pass],
        teachers: Mapping[str, Tappable],
        resumed: Checkpoint | None,
        extras: Mapping[str, Tensor] | None,
    ) -> None:
        super().__init__(settings, passes, teachers, resumed, extras)
        self.network = start_network(settings, resumed)
        self.auxiliary = nn.ModuleDict()
        kept = {}
        if settings.inherit:
            parent_of(teachers)
            self.kept = KeptChannels(extras or {})
            kept = self.kept.by_tap()
        self.passes_of: dict[Link, list[str]] = {}
        if settings.distill:
            terms, student = terms_of(settings, teachers, resumed), self.network
            self.passes_of = links_with_passes(terms, student, teachers, passes, kept, settings)
        self.distiller = Distiller(self.network, teachers, list(self.passes_of))
        self.loss_weights = {"total": 1.0}
        """Of the terms on the labels: their own sum, and that of each auxiliary head."""
        for number, weight in enumerate(settings.auxiliary_weights or (), start=1):
            if weight:
                self.loss_weights[stage := f"decode{number}"] = weight
                self.auxiliary[stage] = nn.Conv2d(self.network.widths[stage], 1, 1)
        self.side_reader = TapReader(self.network)
        self.side_taps = [f"decoder.{stage}" for stage in self.auxiliary]
        just_inherited = resumed is not None and not resumed.state
        if (fresh := load_extras(self, extras)) and not just_inherited:
            log.warning(
                "%d adapters start afresh: they are not of these weights, teachers and terms.",
                fresh,
            )
        if any(each.call.mode is Mode.BACKBONE and not self.links_in(each.name) for each in passes):
            raise MattekdError(
                "With only a foundation teacher, --unlabeled needs --distill and a term on the "
                "backbone. For mattes as labels, add --teacher-checkpoint."
            )

    def links_in(self, pass_name: str) -> list[Link]:
        return [link for link, names in self.passes_of.items() if pass_name in names]

    def trainables(self) -> Iterator[Trainable]:
        settings = self.settings
        rates = {
            "backbone": settings.learning_rate_backbone,
            "aspp": settings.learning_rate_aspp,
            "refiner": refiner_rate(settings),
        }
        levels = {each.layer.weight: each.levels for each in roundings(self.network)}
        for path, parameter in self.network.named_parameters():
            part = part_of(path)
            rate = rates.get(part, settings.learning_rate_decoder)
            always_refines = part == "refiner" and self.network.lean
            modes = PARTS["project_mat" if always_refines else part]
            if rate and settings.rounded_rate and (count := levels.get(parameter)):
                part, rate = f"{part}_{count}_levels", settings.rounded_rate * 2 / max(count - 1, 2)
            yield Trainable(parameter, part, rate, self._passes_in(modes))
        rate = settings.learning_rate_adapters
        for parameter in self.auxiliary.parameters():
            yield Trainable(parameter, "auxiliary", rate, self._passes_in([Mode.SEGMENTATION]))
        for link, names in self.passes_of.items():
            group = "adapters" if len(names) == len(self.passes) else f"adapters_{'+'.join(names)}"
            for parameter in self.distiller.adapters[link.key].parameters():
                yield Trainable(parameter, group, rate, names)

    def forward(self, function: Callable[[], Any]) -> Any:
        """An engine runs only `forward`, so this runs whatever uses the task's modules."""
        return function()

    def run(
        self, current: Pass, src: Tensor, states: States | None, failed: Tensor | None
    ) -> tuple[Prediction, dict[str, Prediction]]:
        """Return the student's prediction, and that of each auxiliary head by its stage."""
        taps = self.side_taps if current.call.mode is Mode.SEGMENTATION else []
        with self.side_reader.reading(taps, src.shape[:2]):
            prediction = self.network.run(src, carrying_on(current.call, states, "student"))
        remember(prediction, states, "student")
        if isinstance(current, PseudoLabelPass):  # Where a teacher has failed, there is no label.
            rec, *images = prediction
            prediction = Prediction(rec, *(without_gradient(x, failed) for x in images))
        sides = {}
        for tap, clips in self.side_reader.features().items():
            small = self.auxiliary[stage := tap.removeprefix("decoder.")](clips.flatten(0, 1))
            logits = resize(small.to(src.dtype), src.shape[-2:]).unflatten(0, src.shape[:2])
            sides[stage] = Prediction([], seg=logits)
        self.side_reader.forget()
        return prediction, sides

    def losses(
        self, engine: Engine, teachers: Teachers, current: Pass, batch: Batch, step: StepInfo
    ) -> Losses:
        return training_step(engine, teachers, current, batch, step)

    def hard_share(self, info: StepInfo) -> float:
        return hard_share(self.settings, info.share)

    def views(self, current: Pass, info: StepInfo) -> tuple[Tagged, Tagged]:
        """Return the pairs' similarities and their pictures, if this step logs them."""
        links = self.links_in(current.name)
        alike = similarities(self.distiller, links) if info.logged or info.pictured else {}
        return alike, pictures(self.distiller, links) if info.pictured else {}

    def report(
        self,
        teachers: Teachers,
        current: Pass,
        batch: Batch,
        info: StepInfo,
        prediction: Prediction,
        views: tuple[Tagged, Tagged],
        terms: Tagged,
        task_loss: Tensor | float,
        loss: Tensor,
    ) -> Losses:
        """Add what is logged to the loss."""
        distiller, name, links = self.distiller, current.name, self.links_in(current.name)
        logged = {k: v for k, v in ({"total": loss} | terms).items() if links or k != "distill"}
        scalars = {current.tag(term): value for term, value in logged.items()}
        scalars |= {f"distill_{name}/{pair}": value for pair, value in distiller.losses.items()}
        (alike, shown), images, parts = views, {}, None
        scalars |= {f"similarity_{name}/{pair}": value for pair, value in alike.items()}
        if info.weighed and links:
            weight, by_term = self.settings.distill_weight, distiller.terms(info.share)
            parts = torch.as_tensor(task_loss), {term: weight * x for term, x in by_term.items()}
        if info.pictured:
            own = current.images(prediction, batch)
            images = {current.tag(key): clips.detach() for key, clips in own.items()}
            for teacher in dict.fromkeys(link.teacher for link in links):
                theirs = teachers.predict(teacher, current.source(batch), current.call)
                if (both := one_above_the_other(prediction, theirs)) is not None:
                    shown[f"student_above_{teacher}"] = both
            images |= {f"distill_{name}/{key}": clips for key, clips in shown.items()}
        return Losses(loss, scalars, images, parts)

    def describe(self) -> str:
        notes = {link: ", ".join(names) for link, names in self.passes_of.items()}
        return self.distiller.describe(notes) if notes else ""

    @classmethod
    def write(cls, folder: Path, stem: str, checkpoint: Checkpoint) -> None:
        write_with_adapters(folder / f"{stem}.pth", checkpoint)

    def _passes_in(self, modes: Collection[Mode]) -> list[str]:
        return [each.name for each in self.passes if each.call.mode in modes]
