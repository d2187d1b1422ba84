"""Reading and writing the fp32 master weights, however ZeRO has cut them up.

DeepSpeed's own `safe_get_full_*` and `safe_set_full_*` do not cover ZeRO 0, take a collective for
each parameter, and cannot reach a group that has not stepped yet.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _Shard(NamedTuple):
    """This rank's piece of a parameter, inside one of the tensors that the optimiser updates."""

    master: Tensor
    in_master: int
    in_parameter: int
    length: int


class Masters:
    """The trained parameters in full and by name. All ranks must read together.

    `alongside` maps each of `tensors` to a tensor of its shape, such as its momentum. Given that,
    `gather` and `scatter` work on those instead of the weights.
    """

    def __init__(
        self,
        engine: Any,
        optimizer: torch.optim.Optimizer,
        groups: list[dict[str, nn.Parameter]],
        shapes: Mapping[str, torch.Size],
    ) -> None:
        self._device, self._sharded = engine.device, engine.zero_optimization_stage() > 0
        self._shapes = {name: shapes[name] for group in groups for name in group}
        self._shards = dict(_find_shards(engine, optimizer, groups, shapes))
        self.holders = {name: shard.master for name, shard in self._shards.items()}
        self.tensors = list(dict.fromkeys(self.holders.values()))
        """What the optimizer updates on this rank."""

    def gather(self, alongside: Mapping[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
        sizes = [shape.numel() for shape in self._shapes.values()]
        flat = torch.zeros(sum(sizes), device=self._device)
        for full, (name, shard) in zip(flat.split(sizes), self._shards.items(), strict=True):
            full[self.slice_of(name)] = _view(shard, alongside)
        if self._sharded:
            dist.all_reduce(flat.view(torch.int32))  # As integers, every bit survives the sum.
        pieces = zip(self._shapes.items(), flat.cpu().split(sizes), strict=True)
        return {name: piece.view(shape).clone() for (name, shape), piece in pieces}

    def scatter(
        self, values: Mapping[str, Tensor], alongside: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        """Set this rank's piece of each parameter that `values` names."""
        for name, shard in self._shards.items():
            if name in values:
                _view(shard, alongside).copy_(values[name].flatten()[self.slice_of(name)])

    def slice_of(self, name: str) -> slice:
        shard = self._shards[name]
        return slice(shard.in_parameter, shard.in_parameter + shard.length)

    def pieces(
        self, names: Iterable[str], alongside: Mapping[Tensor, Tensor] | None = None
    ) -> list[Tensor]:
        return [_view(self._shards[name], alongside) for name in names]


def _view(shard: _Shard, alongside: Mapping[Tensor, Tensor] | None) -> Tensor:
    whole = shard.master if alongside is None else alongside[shard.master]
    return whole.detach().view(-1)[shard.in_master : shard.in_master + shard.length]


def _find_shards(
    engine: Any,
    optimizer: torch.optim.Optimizer,
    groups: list[dict[str, Any]],
    shapes: Mapping[str, torch.Size],
) -> Iterator[tuple[str, _Shard]]:
    stage, zero = engine.zero_optimization_stage(), engine.optimizer
    if stage in (1, 2):
        # Not `_hp_mapping`, which forgets that `round_robin_gradients` reorders the parameters.
        layouts = zero.round_robin_bit16_groups, zero.round_robin_bit16_offsets
        offsets = dict(zip(*map(chain.from_iterable, layouts), strict=True))
    for group, updated in zip(groups, optimizer.param_groups, strict=True):
        for index, (name, parameter) in enumerate(group.items()):
            size = shapes[name].numel()
            if stage == 0:
                yield name, _Shard(updated["params"][index], 0, 0, size)
            elif stage == 3:
                flat, offset, padded = zero.grad_position[zero.get_param_id(parameter)]
                start = min(padded * zero._get_param_partition_rank(parameter), size)
                master = zero.fp32_partitioned_groups_flat[flat]
                yield name, _Shard(master, offset, start, min(padded, size - start))
            else:
                master = updated["params"][0]
                first = offsets[parameter] - dist.get_rank() * master.numel()
                start, end = (min(max(edge - first, 0), size) for edge in (0, master.numel()))
                yield name, _Shard(master, max(first, 0), start, end - start)
