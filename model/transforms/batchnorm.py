"""BatchNorm for training: fp32 statistics in any precision, shared between ranks on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.blocks.layers import replace_layers
from mattekd.model.transforms.shared_norm import Tracking, normalise


@dataclass
class BatchNormPolicy:
    """How all of a network's BatchNorm layers behave."""

    group: dist.ProcessGroup | None = None
    """The ranks that share statistics. They must all be given batches of one shape."""
    frozen: bool = False
    momentum: float | None = None
    updating: bool = True

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Leave the running statistics alone while a forward pass is run again."""
        before, self.updating = self.updating, False
        try:
            yield
        finally:
            self.updating = before


def convert_batchnorm(network: nn.Module, policy: BatchNormPolicy) -> None:
    """Replace every BatchNorm2d in place. The state dict does not change."""

    def converted(layer: nn.Module) -> nn.Module:
        # timm's BatchNormAct2d is a subclass, with its dropout and its activation as children.
        known = type(layer) is nn.BatchNorm2d or hasattr(layer, "act")
        if known and isinstance(layer, nn.BatchNorm2d) and layer.affine:
            return _BatchNorm(layer, policy)
        return layer

    replace_layers(network, converted)


class RunningStatistics:
    """A network's running statistics, with a copy to go back to."""

    def __init__(self, network: nn.Module) -> None:
        layers = (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d))
        buffers = [buffer for layer in layers for buffer in layer.buffers()]
        # By dtype, since a mixed list would be copied with one kernel a tensor.
        self._moments = [buffer for buffer in buffers if buffer.is_floating_point()]
        counters = [buffer for buffer in buffers if not buffer.is_floating_point()]
        self._live = [self._moments, counters] if buffers else []
        self._kept = [[buffer.clone() for buffer in same] for same in self._live]

    def remember(self) -> None:
        for kept, live in zip(self._kept, self._live, strict=True):
            torch._foreach_copy_(kept, live)

    def roll_back(self) -> None:
        for kept, live in zip(self._kept, self._live, strict=True):
            torch._foreach_copy_(live, kept)

    def finite_everywhere(self) -> bool:
        if not self._moments:
            return True
        total = torch.cat(self._moments).sum()
        dist.all_reduce(total)
        return bool(total.isfinite())

    def take_from_first_rank(self) -> None:
        """Make all ranks agree with the one whose statistics are saved."""
        for live in self._live:
            flat = torch.cat([buffer.flatten() for buffer in live])
            dist.broadcast(flat, src=0)
            for buffer, values in zip(live, flat.split([b.numel() for b in live]), strict=True):
                buffer.copy_(values.view_as(buffer))


class _BatchNorm(nn.BatchNorm2d):
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, source: nn.BatchNorm2d, policy: BatchNormPolicy) -> None:
        super().__init__(source.num_features, source.eps, policy.momentum or source.momentum)
        for name, child in source.named_children():
            self.add_module(name, child)
        self.load_state_dict(source.state_dict())
        self.requires_grad_(source.weight.requires_grad).train(source.training)
        self._policy = policy

    def forward(self, x: Tensor) -> Tensor:
        x = self._normalise(x)
        for child in self.children():
            x = child(x)
        return x

    def _normalise(self, x: Tensor) -> Tensor:
        policy = self._policy
        running = self.running_mean, self.running_var
        affine = self.weight.float(), self.bias.float()
        if policy.frozen or not self.training:
            return F.batch_norm(x, *running, *affine, eps=self.eps)
        if policy.updating:
            self.num_batches_tracked += 1
        tracking = Tracking(*running, self.momentum if policy.updating else 0.0)
        return normalise(x, *affine, tracking, self.eps, policy.group)
