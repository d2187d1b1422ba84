"""Normalising by the moments of all ranks' batches: on a CPU, on a GPU, and for a compiler.

torch's SyncBatchNorm does not run on a CPU, and waits for a GPU in every layer.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mattekd.model.blocks.ops import channels_last


@dataclass
class Tracking:
    """A layer's running statistics, and how a batch moves them."""

    mean: Tensor
    variance: Tensor
    momentum: float

    def update(self, mean: Tensor, variance: Tensor, count: int) -> None:
        self.mean.lerp_(mean.detach(), self.momentum)
        self.variance.lerp_(variance.detach() * (count / (count - 1)), self.momentum)


def normalise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    tracking: Tracking,
    eps: float,
    group: dist.ProcessGroup | None,
) -> Tensor:
    """With no group, the moments are this rank's own."""
    if x.is_cpu and not torch.compiler.is_compiling():
        return _OnCPU.apply(x, weight, bias, tracking, eps, group)
    if group is None:
        running = tracking.mean, tracking.variance
        return F.batch_norm(x, *running, weight, bias, True, tracking.momentum, eps)
    shared = _plain if torch.compiler.is_compiling() else _OnGPU.apply
    return shared(x, weight, bias, tracking, eps, group)


def _count(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def _raw_moments(mean: Tensor, variance: Tensor) -> Tensor:
    # In float64, or E[x²] − E[x]² would lose a small variance beside a large mean.
    mean = mean.double()
    return torch.stack([mean, variance + mean.square()])


def _mean_and_variance(raw: Tensor) -> tuple[Tensor, Tensor]:
    mean, square = raw
    return mean.float(), (square - mean.square()).clamp(min=0).float()


class _OnCPU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        tracking: Tracking,
        eps: float,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        count, (mean, variance) = _count(x), _accurate_moments(x.float())
        if group is not None:
            count *= group.size()
            sums = _sum_with_gloo(group, _raw_moments(mean, variance))
            mean, variance = _mean_and_variance(sums / group.size())
        tracking.update(mean, variance, count)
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
            sums = _sum_with_gloo(ctx.group, torch.stack([by_weight, by_bias]))
            gain = weight * inverse_std
            slope, offset = -gain * sums / ctx.count
            slope = slope * inverse_std
            gain, slope, offset = (v.view(-1, 1, 1) for v in (gain, slope, offset - slope * mean))
            by_x = torch.addcmul(offset, x, slope).addcmul_(gradient, gain).to(x.dtype)
        return by_x, by_weight, by_bias, None, None, None


def _accurate_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # With the channels last, torch's CPU kernel keeps one fp32 sum, and is up to 0.3 % out. Column
    # by column its sums are short.
    frames, channels, height, width = x.shape
    columns = x.movedim(1, -1).reshape(frames * height, width * channels)
    means, variances = torch.batch_norm_update_stats(columns, None, None, 0)
    between, mean = torch.var_mean(means.view(width, channels), dim=0, correction=0)
    return mean, between.add_(variances.view(width, channels).mean(0))


def _sum_with_gloo(group: dist.ProcessGroup, values: Tensor) -> Tensor:
    # Its all-reduce takes several round trips, and these few numbers need only one.
    sent = values.expand(group.size(), *values.shape).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.sum(0)


class _OnGPU(torch.autograd.Function):
    """CUDA's fused kernels. The ranks' counts are known to be equal, so nothing waits for them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        tracking: Tracking,
        eps: float,
        group: dist.ProcessGroup,
    ) -> Tensor:
        x, ranks = channels_last(x), group.size()
        own = torch.cat(torch.batch_norm_stats(x, eps))
        everyone = own.new_empty(ranks * len(own))
        dist.all_gather_into_tensor(everyone, own, group=group)
        means, inverse_stds = everyone.view(ranks, 2, -1).unbind(1)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            *(x, means, inverse_stds, tracking.mean, tracking.variance, tracking.momentum, eps),
            own.new_full((ranks,), _count(x)),
        )
        ctx.save_for_backward(x, mean, inverse_std, weight)
        ctx.group = group
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std, weight = ctx.saved_tensors
        given, by_x = (channels_last(gradient), x, mean, inverse_std, weight), None
        *own, by_weight, by_bias = torch.batch_norm_backward_reduce(*given, True, True, True)
        if ctx.needs_input_grad[0]:
            dist.all_reduce(sums := torch.stack(own), group=ctx.group)
            counts = x.new_full((ctx.group.size(),), _count(x), dtype=torch.int32)
            by_x = torch.batch_norm_backward_elemt(*given, sums[0], sums[1], counts)
        return by_x, by_weight, by_bias, None, None, None


def _plain(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    tracking: Tracking,
    eps: float,
    group: dist.ProcessGroup,
) -> Tensor:
    """The formula itself, for a compiler to differentiate and fuse."""
    floats, ranks = x.float(), group.size()
    variance, mean = torch.var_mean(floats, (0, 2, 3), correction=0)
    sums = _SumOverRanks.apply(_raw_moments(mean, variance), group.group_name)
    mean, variance = _mean_and_variance(sums / ranks)
    tracking.update(mean, variance, ranks * _count(x))
    mean, gain, bias = (v.view(-1, 1, 1) for v in (mean, weight * (variance + eps).rsqrt(), bias))
    return ((floats - mean) * gain + bias).to(x.dtype)


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce that a compiler can hold in its graph, with another as its gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        return _functional_sum(values, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _functional_sum(gradient.contiguous(), ctx.group_name), None


def _functional_sum(values: Tensor, group_name: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(values, "sum", group_name))
