"""Parameters that a layer may write in `forward`, or leave without a gradient.

DeepSpeed would overwrite the first from its master weights, and let decay and momentum move the
second. Looking for either takes time, which the layers that are known to do neither are spared.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, ZeroParamStatus
from torch import Tensor

from mattekd.engine.masters import Masters
from mattekd.errors import MattekdError

_BLOCKS = ("ops.", "models.mobilenetv3", "models.resnet")
_KNOWN = ("mattekd.", "torch.nn.", *(f"torchvision.{name}" for name in _BLOCKS))


class ForeignParameters:
    """The parameters in and below the layers of any other class."""

    def __init__(self, engine: Any, masters: Masters) -> None:
        self._engine, self._masters = engine, masters
        layers = [x for x in engine.module.modules() if not type(x).__module__.startswith(_KNOWN)]
        inside = {parameter for layer in layers for parameter in layer.parameters()}
        self.all = {name: p for name, p in engine.module.named_parameters() if p in inside}
        self._trained = [name for name in self.all if name in masters.holders]
        self._cut = engine.zero_optimization_stage() == 3
        for parameter in self.all.values() if self._cut else ():
            parameter.partition = partial(self._release, parameter, parameter.partition)
            if dist.get_world_size() == 1:
                parameter.all_gather = partial(_gather_in_place, parameter)

    @torch.no_grad()
    def settle(self, used: Collection[str]) -> list[str]:
        """Before a step, keep what was written. Return what no rank has used. A collective."""
        if not self.all:
            return []
        if dist.get_world_size() > 1:
            used = self._agree(used)
        if self._trained:
            masters = self._masters.pieces(self._trained)
            flat = torch.cat(masters)
            _keep_writes(flat, torch.cat([self._piece(name) for name in self._trained]))
            torch._foreach_copy_(masters, flat.split([len(master) for master in masters]))
        return [name for name in self._trained if name not in used]

    def update_frozen(self, frozen: dict[str, Tensor]) -> None:
        """Bring the fp32 values of frozen parameters up to date. A collective."""
        own = {name: parameter for name, parameter in self.all.items() if name in frozen}
        with GatheredParameters(list(own.values())):
            for name, parameter in own.items():
                frozen[name] = _keep_writes(frozen[name].clone(), parameter.detach())

    def _agree(self, used: Collection[str]) -> set[str]:
        """Where the ranks have written different values, rank 0's count. In ZeRO 3, the owner's."""
        values = [parameter.data for parameter in self.all.values()]
        own = torch.tensor([[name in used, 0.0] for name in self.all], device=self._engine.device)
        if not self._cut:
            own[:, 1] = torch.stack(torch._foreach_norm(values, 2, torch.float))
        dist.all_reduce(extremes := torch.cat([own, -own], 1), dist.ReduceOp.MAX)
        rows = dict(zip(self.all, extremes.tolist(), strict=True))
        for name, (anywhere, most, minus_everywhere, minus_least) in rows.items():
            if anywhere != -minus_everywhere and self._engine.zero_optimization_stage():
                raise MattekdError(f"Only some ranks have used {name}. That needs ZeRO stage 0.")
            if most != -minus_least:
                dist.broadcast(self.all[name].data, src=0)
        return {name for name, (anywhere, *_) in rows.items() if anywhere}

    def _piece(self, name: str) -> Tensor:
        parameter, piece = self.all[name], self._masters.slice_of(name)
        if self._cut:
            return self._own_piece(parameter)[: piece.stop - piece.start]
        return parameter.flatten()[piece]

    def _release(self, parameter: Any, release: Callable, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("has_been_updated"):
            self._own_piece(parameter)
        release(*args, **kwargs)

    def _own_piece(self, parameter: Any) -> Tensor:
        """ZeRO 3 throws a gathered weight away, so copy what was written to this rank's piece."""
        own, engine = parameter.ds_tensor, self._engine
        lossy = engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
        if parameter.ds_status is ZeroParamStatus.AVAILABLE and not lossy:
            held = parameter.data.flatten()[dist.get_rank() * len(own) :][: len(own)]
            gathered_as = getattr(parameter, "comm_dtype", held.dtype)  # 16 bits, under autocast.
            _keep_writes(own[: len(held)], held.to(gathered_as))
        return own


def _gather_in_place(parameter: Any, param_list: Collection[Any] = ()) -> None:
    """A weight that is read outside its layer would be copied, but only in a run's first step.

    The last bit of a product depends on the address, so a resumed run would go another way.
    """
    absent = (p for p in param_list or [parameter] if p.ds_status is ZeroParamStatus.NOT_AVAILABLE)
    parameter.all_gather_coalesced(list(absent)).wait()


def _keep_writes(exact: Tensor, rounded: Tensor) -> Tensor:
    """Take over the values in which a copy differs by more than its rounding."""
    rounded = rounded.to(exact.device)
    return exact.copy_(torch.where(rounded == exact.to(rounded.dtype), exact, rounded))
