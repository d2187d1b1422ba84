"""BatchNorm for training: fp32 statistics in any precision, shared between ranks on any device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from mattekd.model.transforms.shared_norm import Tracking, normalise


@dataclass(frozen=True)
class BatchNormPolicy:
    """How all of a network's BatchNorm layers behave."""

    group: dist.ProcessGroup | None = None
    """The ranks that share statistics. They must all be given batches of one shape."""
    frozen: bool = False
    momentum: float | None = None


def convert_batchnorm(network: nn.Module, policy: BatchNormPolicy) -> None:
    """Apply the policy in place. Each layer keeps its `forward`, but for `F.batch_norm` in it."""
    layer: Any
    for layer in [each for each in network.modules() if isinstance(each, _BatchNorm)]:
        if isinstance(layer, nn.SyncBatchNorm):
            own = () if type(layer) is nn.SyncBatchNorm else (type(layer),)
            layer.__class__ = type(type(layer).__name__, (*own, _Unsynchronised), {})
        layer.momentum = policy.momentum or layer.momentum
        layer.forward = partial(_forward, layer, layer.forward, policy.group)
        if policy.frozen:
            layer.eval()
            layer.train = lambda mode=True, layer=layer: layer


class _Unsynchronised(nn.SyncBatchNorm):
    """Leaves the sharing to the policy: torch's own refuses a CPU, and 16-bit weights."""

    forward = _BatchNorm.forward


def _forward(layer: nn.Module, forward: Callable, group: Any, *args: Any, **kwargs: Any) -> Any:
    with _OwnBatchNorm(group if layer.training else None):
        return forward(*args, **kwargs)


class _OwnBatchNorm(TorchFunctionMode):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})

    def _batch_norm(
        self,
        x: Tensor,
        mean: Tensor | None,
        variance: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        def filled(given: Tensor | None, value: float) -> Tensor:
            if given is None:
                return torch.full(x.shape[1:2], value, device=x.device)
            return given.float()

        running = filled(mean, 0.0), filled(variance, 1.0)
        affine = filled(weight, 1.0), filled(bias, 0.0)
        if not training:
            return F.batch_norm(x, *running, *affine, eps=eps)
        maps = x if x.ndim == 4 else x.reshape(*x.shape[:2], -1, 1)
        y = normalise(maps, *affine, Tracking(*running, momentum), eps, self._group)
        return y if x.ndim == 4 else y.reshape(x.shape)
