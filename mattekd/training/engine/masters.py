"""Reading and writing the fp32 master weights and Adam's state, however ZeRO has cut them up.

DeepSpeed's own `safe_get_full_*` and `safe_set_full_*` do not cover ZeRO 0, take a collective for
each parameter, and cannot reach a group that has not stepped yet.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")


class _Shard(NamedTuple):
    """This rank's piece of a parameter, inside one of the tensors that Adam updates."""

    master: Tensor
    in_master: int
    in_parameter: int
    length: int


class Masters:
    """The trained parameters in full and by name. All ranks must read together."""

    def __init__(
        self,
        engine: Any,
        adam: torch.optim.Adam,
        groups: list[dict[str, nn.Parameter]],
        shapes: Mapping[str, torch.Size],
    ) -> None:
        self._adam, self._device = adam, engine.device
        self._sharded = engine.zero_optimization_stage() > 0
        self._shapes = {name: shapes[name] for group in groups for name in group}
        self._shards = dict(_find_shards(engine, adam, groups, shapes))
        for shard in self._shards.values():
            if shard.master not in adam.state:
                zeros = {key: torch.zeros_like(shard.master) for key in MOMENTS}
                step = torch.zeros((), device=shard.master.device)  # Where fused Adam wants it.
                adam.state[shard.master] = {"step": step, **zeros}

    def weights(self) -> dict[str, Tensor]:
        return self._gather(None)

    def optimizer_state(self) -> dict[str, Tensor]:
        """Return `exp_avg/<name>`, `exp_avg_sq/<name>` and `step/<name>`."""
        state = {f"{key}/{name}": v for key in MOMENTS for name, v in self._gather(key).items()}
        for name, shard in self._shards.items():
            state[f"step/{name}"] = self._adam.state[shard.master]["step"].to("cpu", copy=True)
        return state

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]) -> None:
        """Set the master weights, and Adam's state; a parameter that has none starts from zero."""
        for name, shard in self._shards.items():
            piece = slice(shard.in_parameter, shard.in_parameter + shard.length)
            self._view(shard, None).copy_(weights[name].flatten()[piece])
            for key in MOMENTS:
                moment = optimizer_state.get(f"{key}/{name}", torch.zeros(self._shapes[name]))
                self._view(shard, key).copy_(moment.flatten()[piece])
            step = optimizer_state.get(f"step/{name}", 0)
            self._adam.state[shard.master]["step"].fill_(float(step))

    def _view(self, shard: _Shard, key: str | None) -> Tensor:
        whole = shard.master if key is None else self._adam.state[shard.master][key]
        return whole.detach().view(-1)[shard.in_master : shard.in_master + shard.length]

    def _gather(self, key: str | None) -> dict[str, Tensor]:
        sizes = [shape.numel() for shape in self._shapes.values()]
        flat = torch.zeros(sum(sizes), device=self._device)
        for full, shard in zip(flat.split(sizes), self._shards.values(), strict=True):
            full[shard.in_parameter : shard.in_parameter + shard.length] = self._view(shard, key)
        if self._sharded:
            dist.all_reduce(flat.view(torch.int32))  # As integers, every bit survives the sum.
        pieces = zip(self._shapes.items(), flat.cpu().split(sizes), strict=True)
        return {name: piece.view(shape).clone() for (name, shape), piece in pieces}


def _find_shards(
    engine: Any,
    adam: torch.optim.Adam,
    groups: list[dict[str, Any]],
    shapes: Mapping[str, torch.Size],
) -> Iterator[tuple[str, _Shard]]:
    stage, zero = engine.zero_optimization_stage(), engine.optimizer
    for group, adam_group in zip(groups, adam.param_groups, strict=True):
        for index, (name, parameter) in enumerate(group.items()):
            size = shapes[name].numel()
            if stage == 0:
                yield name, _Shard(adam_group["params"][index], 0, 0, size)
            elif stage == 3:
                flat, offset, padded = zero.grad_position[zero.get_param_id(parameter)]
                start = min(padded * zero._get_param_partition_rank(parameter), size)
                master = zero.fp32_partitioned_groups_flat[flat]
                yield name, _Shard(master, offset, start, min(padded, size - start))
            elif (mapping := parameter._hp_mapping) is None:
                yield name, _Shard(adam_group["params"][0], 0, 0, 0)
            else:
                ours, whole = mapping.hp_fragment_address, mapping.lp_fragment_address
                yield name, _Shard(adam_group["params"][0], ours.start, whole.start, ours.numel)
