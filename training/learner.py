"""One optimizer step of one pass: batches → teacher and student → losses → engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mattekd.dataset.loader import Batch
from mattekd.distill.hooks import Outputs
from mattekd.distill.teacher import Teacher
from mattekd.model import MattingNetwork, Prediction
from mattekd.model.parts import Mode
from mattekd.training.batchnorm import BatchNormPolicy, Statistics, convert_batchnorm
from mattekd.training.cluster import Cluster
from mattekd.training.ds_config import EngineConfig
from mattekd.training.engine import Engine, frozen_engine
from mattekd.training.passes import Pass
from mattekd.training.recompute import recompute_blocks
from mattekd.training.settings import Settings
from mattekd.training.student import Student


@dataclass
class Outcome:
    """What a step came to on this rank. Tensors stay on the device until they are logged."""

    skipped: bool = False
    frames: int = 0
    scalars: dict[str, Tensor] = field(default_factory=dict)
    """By tag, averaged over the batches of an accumulation."""
    images: dict[str, Tensor] = field(default_factory=dict)


class Learner:
    """The student's engine and the teacher's."""

    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        student: tuple[Student, EngineConfig],
        teacher: tuple[MattingNetwork, EngineConfig] | None,
        optimizer_state: Mapping[str, Tensor],
    ) -> None:
        self.student, config = student
        self._accumulation, self._distill_weight = config.accumulation, settings.distill_weight
        group = cluster.batchnorm_group(settings.sync_bn)
        policy = BatchNormPolicy(group, settings.freeze_bn, settings.bn_momentum)
        convert_batchnorm(self.student, policy)
        if settings.activation_checkpointing:
            recompute_blocks(self.student.network, policy)
        groups = self.student.groups(settings)
        self._trained_in = {
            mode: [name for name, (_, modes) in groups.items() if mode in modes] for mode in Mode
        }
        self.engine = Engine(self.student, [g for g, _ in groups.values()], config, optimizer_state)
        self.statistics = Statistics(self.student)
        self.teacher = None
        if teacher is not None:
            convert_batchnorm(teacher[0], BatchNormPolicy())
            self.teacher = frozen_engine(Teacher(teacher[0]), teacher[1])

    def step(self, current: Pass, batches: Iterable[Batch], with_images: bool = False) -> Outcome:
        """Train on the batches of one accumulation."""
        outcome, trained = Outcome(), self._trained_in[current.mode]
        call = current.downsample_ratio, current.mode is Mode.SEGMENTATION
        self.student.train()
        self.statistics.remember()
        for batch in batches:
            src = current.source(batch)
            prediction, by_layer = self.engine(src, *call, self._targets(src, current))
            terms = current.loss(prediction, batch)
            loss, scalars = terms["total"], {current.tag(name): v for name, v in terms.items()}
            if by_layer:
                distill = torch.stack(list(by_layer.values())).mean()
                loss = loss + self._distill_weight * distill
                scalars[f"train_{current.name}_distill"] = distill
                scalars |= {f"distill_{current.name}/{path}": v for path, v in by_layer.items()}
            self._add(outcome, scalars)
            outcome.frames += src.shape[0] * src.shape[1]
            if with_images:
                images = current.images(prediction, batch)
                outcome.images = {current.tag(name): v.detach() for name, v in images.items()}
            if not trained:  # All that the pass uses is frozen, so it only feeds BatchNorm.
                outcome.skipped |= not self.statistics.finite_everywhere()
            elif (step := self.engine.learn(loss, trained)) is not None:
                outcome.skipped = not step.applied
                outcome.scalars[f"grad_norm/{current.name}"] = torch.as_tensor(step.gradient_norm)
        if outcome.skipped:
            self.statistics.roll_back()
        return outcome

    @torch.no_grad()
    def predict(self, src: Tensor, downsample_ratio: float) -> Prediction:
        """Run the student alone, in eval mode."""
        self.student.eval()
        return self.engine(src, downsample_ratio, False)[0]

    def close(self) -> None:
        self.engine.close()
        if self.teacher is not None:
            self.teacher.destroy()

    def _targets(self, src: Tensor, current: Pass) -> Outputs | None:
        if self.student.layer_loss is None:
            return None
        assert self.teacher is not None
        paths = [pair.teacher for pair in self.student.layer_loss.pairs_in(current.mode)]
        return self.teacher(src, current.downsample_ratio, current.mode is Mode.SEGMENTATION, paths)

    def _add(self, outcome: Outcome, scalars: Mapping[str, Tensor]) -> None:
        values = torch.stack([value.detach() for value in scalars.values()]) / self._accumulation
        if outcome.scalars:
            values += torch.stack([outcome.scalars[tag] for tag in scalars])
        outcome.scalars = dict(zip(scalars, values, strict=True))
