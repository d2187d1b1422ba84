"""One optimizer step of one pass: batches → teachers and student → losses → engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mattekd.config.ds_config import EngineConfig
from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.errors import MattekdError
from mattekd.model import Prediction
from mattekd.model.parts import Call, Mode
from mattekd.training.batchnorm import BatchNormPolicy, Statistics, convert_batchnorm
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.engine import Engine
from mattekd.training.objectives import Moment, Objective, Tagged
from mattekd.training.passes import Pass
from mattekd.training.recompute import recompute_blocks
from mattekd.training.student import Student
from mattekd.training.teachers import Teachers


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
        self.teachers, self._accumulation = teachers, config.accumulation
        group = cluster.batchnorm_group(settings.sync_bn)
        policy = BatchNormPolicy(
            group, settings.freeze_bn or settings.trains_fusion, settings.bn_momentum
        )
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
        self._objective = Objective(settings, self.student, self.engine, teachers)

    def step(
        self, current: Pass, batches: Iterable[Batch], moment: Moment | None = None
    ) -> Outcome:
        """Train on the batches of one accumulation."""
        outcome, trained = Outcome(), self._trained_in[current.name]
        self.student.train()
        self.statistics.remember()
        for batch in batches:
            loss, scalars, outcome.images = self._objective(current, batch, moment or Moment())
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

    def _add(self, outcome: Outcome, scalars: Mapping[str, Tensor]) -> None:
        values = torch.stack([value.detach() for value in scalars.values()]) / self._accumulation
        if outcome.scalars:
            values += torch.stack([outcome.scalars[tag] for tag in scalars])
        outcome.scalars = dict(zip(scalars, values, strict=True))
