"""One optimizer step of one pass: batches → teachers and student → losses → engine."""

import itertools
import logging
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mattekd.dataset.loader import Batch
from mattekd.dataset.sampling import seeded
from mattekd.distill.gradients import Gradients
from mattekd.distill.teachers.failures import Failures
from mattekd.distill.teachers.opaque import OpaqueTeacher
from mattekd.errors import first_line
from mattekd.model import Prediction
from mattekd.model.parts import Call
from mattekd.model.transforms.batchnorm import BatchNormPolicy, convert_batchnorm
from mattekd.model.transforms.buffers import Buffers, mix_precisions
from mattekd.model.transforms.recompute import recompute_blocks
from mattekd.storage.checkpoint import Checkpoint
from mattekd.train_ds import build_engines
from mattekd.training.compiling import compile_networks
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.inputs import Inputs
from mattekd.training.passes import Pass
from mattekd.training.stopwatch import Stopwatch
from mattekd.training.streams import CARRIED, CarriedStates, States
from mattekd.training.tasks.base import StepInfo, Tagged, Task
from mattekd.training.tasks.matting import MattingTask
from mattekd.training.teachers import Teachers

log = logging.getLogger(__name__)


@dataclass
class StepResult:
    """What a step came to on this rank. Tensors stay on the device until they are logged."""

    skipped: bool = False
    frames: int = 0
    scalars: Tagged = field(default_factory=dict)
    """Averaged over the batches of an accumulation."""
    images: Tagged = field(default_factory=dict)
    teachers_failed: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """By teacher, the batch and the clip of each sample on which it has failed."""


class Learner:
    """The task's engine and the teachers'."""

    def __init__(
        self, task: Task, inputs: Inputs, cluster: Cluster, resumed: Checkpoint | None
    ) -> None:
        settings, teachers, config = task.settings, inputs.teachers, inputs.config
        self.task, self._accumulation, self._cluster = task, config.accumulation, cluster
        frozen = settings.freeze_bn or not task.trains_network
        group = cluster.batchnorm_group(settings.sync_bn)
        convert_batchnorm(task, BatchNormPolicy(group, frozen, settings.bn_momentum))
        mix_precisions(task, config.precision)
        if settings.activation_checkpointing and task.has_network:
            recompute_blocks(task.network)
        for network in teachers.values():
            if not isinstance(network, OpaqueTeacher):
                convert_batchnorm(network, BatchNormPolicy())
                mix_precisions(network, inputs.teacher_config.precision)
        if settings.compile and isinstance(task, MattingTask):
            for tap in task.side_taps:
                task.side_reader.hook_for_good(tap)
            compile_networks(task.network, teachers, task.distiller)
        state = _state_that_fits(task, resumed) if resumed else {}
        self.engine, engines = build_engines(task, teachers, config, inputs.teacher_config, state)
        self.stopwatch = Stopwatch(cluster.on_gpu)
        self.teachers = Teachers(engines, inputs.sources, inputs.teacher_config, self.stopwatch)
        self.statistics = Buffers(task)
        self.carried = CarriedStates(cluster)
        # A compiled graph has one backward pass, and ZeRO 3 gathers weights only for its own.
        self._can_weigh = not settings.compile and config.zero_stage < 3

    def step(
        self,
        current: Pass,
        batches: Iterable[Batch],
        info: StepInfo | None = None,
        goes_on: bool = False,
    ) -> StepResult:
        """Train on the batches of one accumulation. Their clips may go on in the next step."""
        result, info = StepResult(), info or StepInfo()
        trained = [name for name, g in self.engine.groups.items() if current.name in g.passes]
        self.task.train()
        self.statistics.remember()
        if self.engine.foreign.all and self._cluster.world_size > 1:
            self.statistics.take_from_first_rank()  # As DDP does, since the step may read them.
        failures, gradients = [], None
        for turn, batch in enumerate(batches):
            self._seed(info.iteration, current.name, turn)
            self.teachers.failures = Failures()
            info = info._replace(states=(states := self.carried.of(current.name, turn)))
            with self.stopwatch("student"):
                labelled = current.label(batch, self._labeller(states))
                losses = self.task.losses(self.engine, self.teachers, current, labelled, info)
                parts = losses.parts if trained and self._can_weigh else None
                if trained:
                    self.engine.backward(losses.total, keep_graph=parts is not None)
            if parts is not None:  # After the step's own backward pass, so that it cannot matter.
                gradients = self._weigh(gradients, *parts)
            for teacher, failed in self.teachers.failures.items():
                on_host = torch.empty(len(failed), dtype=torch.bool, pin_memory=failed.is_cuda)
                failures.append((teacher, turn, on_host.copy_(failed, non_blocking=True)))
            self._add(result, losses.scalars | {f"loss/{current.name}": losses.total})
            result.images = losses.images
            result.frames += current.batch_size * current.frames
            del losses, parts  # They may hold a whole graph.
            if not trained:  # All that the pass uses is frozen, so it only feeds BatchNorm.
                result.skipped |= not self.statistics.finite_everywhere()
                continue
            with self.stopwatch("optimizer"):
                update = self.engine.step(trained)
            if update is not None:
                result.skipped = not update.applied
                result.scalars[f"grad_norm/{current.name}"] = torch.as_tensor(update.gradient_norm)
        if gradients is not None:
            for term, (share, cosine) in gradients.shares_and_cosines().items():
                result.scalars[f"gradient_share_{current.name}/{term}"] = share
                result.scalars[f"gradient_cosine_{current.name}/{term}"] = cosine
        for teacher, turn, failed in failures:  # The step's own wait has brought them in.
            for clip in failed.nonzero():
                result.teachers_failed.setdefault(teacher, []).append((turn, int(clip)))
        if result.skipped:
            self.statistics.roll_back()
        if result.skipped or not goes_on:  # A skipped step's states may not be finite.
            self.carried.forget(current.name)
        return result

    @torch.no_grad()
    def predict(self, src: Tensor, call: Call) -> Prediction:
        """Run the student alone, in eval mode and not compiled."""
        self.task.eval()
        return self.engine(partial(type(self.task.network).run, self.task.network, src, call))

    def close(self) -> None:
        self.engine.close()
        self.teachers.close()

    def _weigh(self, gradients: Gradients | None, task: Tensor, terms: Tagged) -> Gradients | None:
        trained = [each for each in self.task.network.parameters() if each.requires_grad]
        gradients = gradients or Gradients(trained)
        try:
            gradients.add(task, terms, self.engine.loss_scale.value)
        except RuntimeError as error:  # A user's layer may allow only one backward pass.
            log.warning("The terms' shares of the gradient are not logged: %s", first_line(error))
            self._can_weigh = False
            return None
        return gradients

    def _seed(self, *place: int | str) -> None:
        """Give each batch of each rank its own random numbers, so that a resume needs no state."""
        seed = int(seeded(self.task.settings.seed or 0, self._cluster.rank, *place).integers(2**32))
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        if self._cluster.on_gpu:  # Not `torch.manual_seed`, which takes long over other devices.
            torch.cuda.manual_seed_all(seed)

    def _labeller(self, states: States) -> Callable[[Tensor], Tensor]:
        """A pass may have several clips labelled, and each has states of its own."""
        roles = (f"label-{number}" for number in itertools.count())
        return lambda src: self.teachers.label(src, states, next(roles))

    def _add(self, result: StepResult, scalars: Mapping[str, Tensor]) -> None:
        values = torch.stack([value.detach() for value in scalars.values()]) / self._accumulation
        if result.scalars:
            values += torch.stack([result.scalars[tag] for tag in scalars])
        result.scalars = dict(zip(scalars, values, strict=True))


def _state_that_fits(task: Task, resumed: Checkpoint) -> dict[str, Tensor]:
    """Return the optimizer's state, but for adapters that kept their name and changed shape."""
    own = task.state_dict()
    changed = {k for k, v in resumed.adapters.items() if k in own and own[k].shape != v.shape}
    return {
        key: value
        for key, value in resumed.optimizer.items()
        if key.partition("/")[2] not in changed and not key.startswith(CARRIED)
    }
