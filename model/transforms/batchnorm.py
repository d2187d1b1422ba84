"""BatchNorm for training: fp32 statistics in any precision, shared between ranks on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.blocks.layers import replace_layers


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
        momentum = self.momentum if policy.updating else 0.0
        if policy.updating:
            self.num_batches_tracked += 1
        if policy.group is None and not x.is_cpu:
            return F.batch_norm(x, *running, *affine, True, momentum, self.eps)

        count = x.numel() // x.shape[1]
        with torch.no_grad():
            mean, variance = _moments(x.float())
            if policy.group is not None:
                count *= policy.group.size()
                mean, variance = _shared_moments(mean, variance, policy.group)
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * (count / (count - 1)), momentum)
        return _Normalisation.apply(x, *affine, mean, variance, self.eps, count, policy.group)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    if not x.is_cpu:
        return torch.batch_norm_update_stats(x, None, None, 0)
    # With the channels last, torch's CPU kernel keeps one fp32 sum, and is up to 0.3 % out. Column
    # by column its sums are short.
    frames, channels, height, width = x.shape
    columns = x.movedim(1, -1).reshape(frames * height, width * channels)
    means, variances = torch.batch_norm_update_stats(columns, None, None, 0)
    between, mean = torch.var_mean(means.view(width, channels), dim=0, correction=0)
    return mean, between.add_(variances.view(width, channels).mean(0))


def _sum_over(group: dist.ProcessGroup, values: Tensor) -> Tensor:
    if values.is_cuda:
        dist.all_reduce(values, group=group)
        return values
    # gloo's all-reduce takes several round trips, and these few numbers need only one.
    sent = values.expand(group.size(), *values.shape).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.sum(0)


def _shared_moments(
    mean: Tensor, variance: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    # In float64, or E[x²] − E[x]² would lose a small variance beside a large mean.
    moments = torch.stack([mean, variance]).double()
    moments[1] += moments[0].square()
    mean, square = _sum_over(group, moments) / group.size()
    return mean.float(), (square - mean.square()).clamp_(min=0).float()


class _Normalisation(torch.autograd.Function):
    """Normalises by all ranks' moments. torch's SyncBatchNorm does not run on a CPU."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        count: int,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        ctx.eps, ctx.count, ctx.group = eps, count, group
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        for_x, alone = ctx.needs_input_grad[0], ctx.group is None
        by_x, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward(
            *(gradient, x, weight, None, None, mean, inverse_std, True, ctx.eps),
            [for_x and alone, True, True],
        )
        if for_x and not alone:
            sums = _sum_over(ctx.group, torch.stack([by_weight, by_bias]))
            gain = weight * inverse_std
            slope, offset = -gain * sums / ctx.count
            slope = slope * inverse_std
            gain, slope, offset = (v.view(-1, 1, 1) for v in (gain, slope, offset - slope * mean))
            by_x = torch.addcmul(offset, x, slope).addcmul_(gradient, gain).to(x.dtype)
        return by_x, by_weight, by_bias, None, None, None, None, None
