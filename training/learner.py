"""One optimizer step of one pass: batches → teachers and student → losses → engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.dataset.loader import Batch
from mattekd.distill.codebook import colour_concepts
from mattekd.distill.distiller import Link, features_of, same_size, total_loss
from mattekd.distill.views import side_by_side, similarity
from mattekd.errors import MattekdError
from mattekd.model import Prediction
from mattekd.model.parts import Call, Mode
from mattekd.training.batchnorm import BatchNormPolicy, Statistics, convert_batchnorm
from mattekd.training.cluster import Cluster
from mattekd.training.ds_config import EngineConfig
from mattekd.training.engine import Engine
from mattekd.training.passes import Pass
from mattekd.training.recompute import recompute_blocks
from mattekd.training.settings import Settings
from mattekd.training.student import Answer, Lesson, Student
from mattekd.training.teachers import Teachers

Tagged = dict[str, Tensor]


class Moment(NamedTuple):
    """Where a step stands in the run, and what of it will be looked at."""

    iteration: int = 0
    horizon: int = 1
    logged: bool = False
    pictured: bool = False


@dataclass
class Outcome:
    """What a step came to on this rank. Tensors stay on the device until they are logged."""

    skipped: bool = False
    frames: int = 0
    scalars: Tagged = field(default_factory=dict)
    """Averaged over the batches of an accumulation."""
    images: Tagged = field(default_factory=dict)


class Learner:
    """The student's engine and the teachers'."""

    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        passes: Sequence[Pass],
        student: tuple[Student, EngineConfig],
        teachers: Teachers,
        optimizer_state: Mapping[str, Tensor],
    ) -> None:
        self.student, config = student
        self.teachers, self._settings, self._accumulation = teachers, settings, config.accumulation
        group = cluster.batchnorm_group(settings.sync_bn)
        policy = BatchNormPolicy(group, settings.freeze_bn, settings.bn_momentum)
        convert_batchnorm(self.student, policy)
        if settings.activation_checkpointing:
            recompute_blocks(self.student.network, policy)
        groups = self.student.groups(settings, passes, cluster.world_size)
        self._trained_in = {
            each.name: [group.name for group, used_in in groups if each.name in used_in]
            for each in passes
        }
        for each in passes:
            if each.call.mode is Mode.BACKBONE and not self.student.links_in(each.name):
                raise MattekdError(
                    "With only a foundation teacher, --unlabeled needs --distill and a term on the "
                    "backbone. For mattes as labels, add --teacher-checkpoint."
                )
        if not groups:
            raise MattekdError("The rate of every part that the passes use is 0.")
        self.engine = Engine(self.student, [group for group, _ in groups], config, optimizer_state)
        self.statistics = Statistics(self.student)

    def step(
        self, current: Pass, batches: Iterable[Batch], moment: Moment | None = None
    ) -> Outcome:
        """Train on the batches of one accumulation."""
        outcome, trained = Outcome(), self._trained_in[current.name]
        forward = self._teach if self.student.codebook is None else self._cluster
        self.student.train()
        self.statistics.remember()
        for loaded in batches:
            batch = current.label(loaded, self.teachers.label)
            loss, scalars, outcome.images = forward(current, batch, moment or Moment())
            self._add(outcome, scalars)
            outcome.frames += current.batch_size * current.frames
            if not trained:  # All that the pass uses is frozen, so it only feeds BatchNorm.
                outcome.skipped |= not self.statistics.finite_everywhere()
            elif (step := self.engine.learn(loss, trained)) is not None:
                outcome.skipped = not step.applied
                outcome.scalars[f"grad_norm/{current.name}"] = torch.as_tensor(step.gradient_norm)
        if outcome.skipped:
            self.statistics.roll_back()
        return outcome

    @torch.no_grad()
    def predict(self, src: Tensor, call: Call) -> Prediction:
        """Run the student alone, in eval mode."""
        self.student.eval()
        return self.engine("answer", src, call).prediction

    def close(self) -> None:
        self.engine.close()
        self.teachers.close()

    def _teach(self, current: Pass, batch: Batch, moment: Moment) -> tuple[Tensor, Tagged, Tagged]:
        src, links = current.source(batch), self.student.links_in(current.name)
        taps: dict[str, list[str]] = {}
        for link in links:
            taps.setdefault(link.teacher, []).append(link.pair.teacher)
        if moment.pictured and self.teachers.labeller in taps:
            taps[self.teachers.labeller] += ["pha", "seg"]
        read = self.teachers.read(src, current.call, taps)
        lesson = Lesson(current.name, read, current.matte(batch))
        answer: Answer = self.engine("answer", src, current.call, lesson)

        terms = current.loss(answer.prediction, batch)
        parts = [terms["total"]] if terms else []
        for stage, logits in answer.auxiliary.items():
            terms[stage] = current.loss(Prediction([], seg=logits), batch)["total"]
            parts.append(self.student.auxiliary_weights[stage] * terms[stage])
        if links:
            terms["distill"] = total_loss(links, answer.losses, moment.iteration / moment.horizon)
            parts.append(self._settings.distill_weight * terms["distill"])
        loss = sum(parts[1:], parts[0])

        scalars = {current.tag(name): value for name, value in ({"total": loss} | terms).items()}
        scalars |= {f"distill_{current.name}/{name}": v for name, v in answer.losses.items()}
        images = {}
        if moment.pictured:
            shown = current.images(answer.prediction, batch)
            images = {current.tag(name): clips.detach() for name, clips in shown.items()}
        if links and (moment.logged or moment.pictured):
            _inspect(links, answer, lesson, scalars, images if moment.pictured else None)
        return loss, scalars, images

    def _cluster(
        self, current: Pass, batch: Batch, moment: Moment
    ) -> tuple[Tensor, Tagged, Tagged]:
        settings, src = self._settings, current.source(batch)
        taps = {name: [settings.codebook_tap] for name in self.teachers.engines}
        (features,) = self.teachers.read(src, current.call, taps).values()
        if settings.codebook_tap not in features:
            raise MattekdError(f"--codebook-tap: {settings.codebook_tap} does not run in matting.")
        maps = features[settings.codebook_tap][:, 0]
        score, concepts = self.engine("cluster", maps, settings.codebook_cell, moment.iteration)
        scalars = {current.tag("total"): -score, current.tag("modularity"): score}
        images = {}
        if moment.pictured:
            colours = F.interpolate(colour_concepts(concepts), src.shape[-2:])[:, None]
            images = {current.tag("true_src"): src, current.tag("concepts"): colours}
        return -score, scalars, images

    def _add(self, outcome: Outcome, scalars: Mapping[str, Tensor]) -> None:
        values = torch.stack([value.detach() for value in scalars.values()]) / self._accumulation
        if outcome.scalars:
            values += torch.stack([outcome.scalars[tag] for tag in scalars])
        outcome.scalars = dict(zip(scalars, values, strict=True))


@torch.no_grad()
def _inspect(
    links: Sequence[Link], answer: Answer, lesson: Lesson, scalars: Tagged, images: Tagged | None
) -> None:
    """Add each pair's similarity to the scalars, and both sides of it to the images."""
    name, by_term = lesson.pass_name, dict[str, list[tuple[Tensor, Tensor]]]()
    for link in links:
        pair = same_size(*features_of(link, answer.features, lesson.teachers))
        scalars[f"similarity_{name}/{link.name}"] = similarity(*pair)
        by_term.setdefault(link.spec.name, []).append(pair)
    if images is None:
        return
    images |= {f"distill_{name}/{term}": side_by_side(pairs) for term, pairs in by_term.items()}
    for teacher, features in lesson.teachers.items():
        for tap, shown in (("pha", torch.clone), ("seg", torch.sigmoid)):
            if tap in features and (ours := getattr(answer.prediction, tap)) is not None:
                both = torch.stack([ours.flatten(0, 1), features[tap].flatten(0, 1)])
                images[f"distill_{name}/student_above_{teacher}"] = shown(both)
