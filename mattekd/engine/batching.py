"""DeepSpeed's step with a few calls for all parameters, where it makes several for each.

On a GPU those calls, and the waits for their results, take longer than the arithmetic. The sums
keep the order and precision of DeepSpeed's, so on a CPU every bit of the result is the same.
"""

import math
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.utils import get_global_norm
from deepspeed.runtime.zero.utils import get_norm_dtype
from torch import Tensor

from mattekd.engine.runtime import override


def batch_the_step(engine: Any) -> None:
    wrapper = engine.optimizer
    override(engine, allreduce_and_copy=partial(_reduce, engine))
    if isinstance(wrapper, FP16_UnfusedOptimizer):
        override(wrapper, step=_HalfStep(wrapper))
    elif engine.zero_optimization_stage() in (1, 2) and not wrapper.cpu_offload:
        norm = wrapper.scaled_global_norm
        override(
            wrapper,
            # The norm is summed over the ranks, and a step is skipped if it is not finite.
            check_overflow=lambda partition_gradients: None,
            get_grad_norm_direct=partial(_norm_of_shards, wrapper.dp_process_group),
            scaled_global_norm=lambda: norm().cpu(),  # It is tested again for each group.
        )


def _reduce(engine: Any, bucket: list[Tensor], *args: Any, **kwargs: Any) -> None:
    flat = engine.allreduce_bucket(bucket, *args, **kwargs)
    torch._foreach_copy_(bucket, engine.unflatten(flat, bucket))


def _norm_of_shards(
    group: dist.ProcessGroup, gradients: list[Tensor], *_: object, **__: object
) -> Tensor:
    """Return the norm of one parameter group in ZeRO 1 or 2, over all ranks."""
    own = [each for each in gradients if not getattr(each, "_zero_padding", False)] or gradients
    square = torch.stack(torch._foreach_norm(own, 2, get_norm_dtype())).pow(2.0).sum().float()
    dist.all_reduce(square, group=group)
    return square.pow(0.5)


class _HalfStep:
    """The step of ZeRO 0 with 16-bit weights. All ranks have the same gradients by then."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._weights = list(chain.from_iterable(wrapper.fp16_groups))
        self._masters = list(chain.from_iterable(wrapper.fp32_groups))
        self._gradients = [torch.zeros_like(master) for master in self._masters]
        self._group_sizes = [len(group) for group in wrapper.fp16_groups]

    @torch.no_grad()
    def __call__(self) -> None:
        wrapper, gradients = self._wrapper, self._gradients
        # The reduction has given an unused parameter zeros.
        torch._foreach_copy_(gradients, [weight.grad for weight in self._weights])
        wrapper._global_grad_norm = norm = self._norm()
        if not math.isfinite(norm):
            wrapper._skip_invalid_grad_norm()
            return
        wrapper.overflow = False
        wrapper._update_scale(False)
        torch._foreach_mul_(gradients, 1 / wrapper.unscale_and_clip_grads(norm, apply_scale=False))
        for master, gradient in zip(self._masters, gradients, strict=True):
            master.grad = gradient
        wrapper.optimizer.step()
        torch._foreach_copy_(self._weights, self._masters)

    def _norm(self) -> float:
        squares = torch.stack(torch._foreach_norm(self._gradients)).square().cpu()
        norms = [group.sum().pow(0.5).item() for group in squares.split(self._group_sizes)]
        return get_global_norm(norms)
