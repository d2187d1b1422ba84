"""What is done to a task's modules once they have their weights, before the engine wraps them."""

from collections.abc import Callable

from mattekd.model import MattingNetwork
from mattekd.model.transforms.batchnorm import BatchNormPolicy, convert_batchnorm
from mattekd.model.transforms.quantize import simulate_int8
from mattekd.model.transforms.recompute import recompute_blocks
from mattekd.registry import Registry
from mattekd.training.tasks import Task

TRANSFORMS = Registry[Callable[[Task, BatchNormPolicy], None]]("transform")
"""All run, in order. Each finds in the task's settings whether it is wanted."""

TRANSFORMS["batchnorm"] = convert_batchnorm


@TRANSFORMS.register("quantize")
def _quantize(task: Task, _: BatchNormPolicy) -> None:
    for network in task.children():
        if task.settings.quantize and isinstance(network, MattingNetwork):
            simulate_int8(network)


@TRANSFORMS.register("recompute")
def _recompute(task: Task, policy: BatchNormPolicy) -> None:
    for network in task.children():
        if task.settings.activation_checkpointing and isinstance(network, MattingNetwork):
            recompute_blocks(network, policy)
