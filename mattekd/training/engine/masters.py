"""Reading and writing the fp32 master weights and optimiser state, however ZeRO has cut them up.

DeepSpeed's own `safe_get_full_*` and `safe_set_full_*` do not cover ZeRO 0, take a collective for
each parameter, and cannot reach a group that has not stepped yet.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mattekd.errors import MattekdError, listing
from mattekd.training.engine.optimizers import OptimizerSpec

log = logging.getLogger(__name__)


class _Shard(NamedTuple):
    """This rank's piece of a parameter, inside one of the tensors that the optimiser updates."""

    master: Tensor
    in_master: int
    in_parameter: int
    length: int


class Masters:
    """The trained parameters in full and by name. All ranks must read together."""

    def __init__(
        self,
        engine: Any,
        optimizer: torch.optim.Optimizer,
        spec: OptimizerSpec,
        groups: list[dict[str, nn.Parameter]],
        shapes: Mapping[str, torch.Size],
    ) -> None:
        self._optimizer, self._spec, self._device = optimizer, spec, engine.device
        self._sharded = engine.zero_optimization_stage() > 0
        self._shapes = {name: shapes[name] for group in groups for name in group}
        self._shards = dict(_find_shards(engine, optimizer, groups, shapes))
        for master in {shard.master for shard in self._shards.values()}:
            state = {key: torch.zeros_like(master) for key in spec.state_keys}
            # On the parameter's device, where a fused optimiser wants them.
            state |= {key: torch.zeros((), device=master.device) for key in spec.counter_keys}
            optimizer.state[master] = state

    def weights(self) -> dict[str, Tensor]:
        return self._gather(None)

    def optimizer_state(self) -> dict[str, Tensor]:
        """Return `<key>/<name>` for each of the optimiser's keys and each parameter."""
        state: dict[str, Tensor] = {}
        for key in self._spec.state_keys:
            state |= {f"{key}/{name}": value for name, value in self._gather(key).items()}
        for key in self._spec.counter_keys:
            for name, shard in self._shards.items():
                counter = self._optimizer.state[shard.master][key]
                state[f"{key}/{name}"] = counter.to("cpu", copy=True)
        return state

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]) -> None:
        """Set the master weights, and the state of each parameter that was trained before."""
        saved: dict[str, dict[str, Tensor]] = {}
        for entry, value in optimizer_state.items():
            key, _, name = entry.partition("/")
            saved.setdefault(name, {})[key] = value
        fresh = []
        for name, shard in self._shards.items():
            piece = slice(shard.in_parameter, shard.in_parameter + shard.length)
            self._view(shard, None).copy_(weights[name].flatten()[piece])
            if name not in saved or not self._fits(name, saved[name]):
                fresh.append(name)
                continue
            for key in self._spec.state_keys:
                self._view(shard, key).copy_(saved[name][key].flatten()[piece])
            for key in self._spec.counter_keys:
                self._optimizer.state[shard.master][key].fill_(float(saved[name][key]))
        if saved and fresh:
            log.warning("The optimiser starts afresh for %s.", listing(fresh, limit=3))

    def _fits(self, name: str, saved: Mapping[str, Tensor]) -> bool:
        """An adapter can keep its name and change its shape. Other keys are another optimiser's."""
        keys = (*self._spec.state_keys, *self._spec.counter_keys)
        if saved.keys() != set(keys):
            raise MattekdError(
                f"--resume: for {name} the checkpoint has {listing(saved)}, and the optimiser "
                f"needs {listing(keys)}. To start a new optimiser, use --checkpoint."
            )
        return all(saved[key].shape == self._shapes[name] for key in self._spec.state_keys)

    def _view(self, shard: _Shard, key: str | None) -> Tensor:
        whole = shard.master if key is None else self._optimizer.state[shard.master][key]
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
    optimizer: torch.optim.Optimizer,
    groups: list[dict[str, Any]],
    shapes: Mapping[str, torch.Size],
) -> Iterator[tuple[str, _Shard]]:
    stage, zero = engine.zero_optimization_stage(), engine.optimizer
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
            elif (mapping := parameter._hp_mapping) is None:
                yield name, _Shard(updated["params"][0], 0, 0, 0)
            else:
                ours, whole = mapping.hp_fragment_address, mapping.lp_fragment_address
                yield name, _Shard(updated["params"][0], ours.start, whole.start, ours.numel)
