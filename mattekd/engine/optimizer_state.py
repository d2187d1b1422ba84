"""The optimizer's state by parameter name, as a checkpoint holds it: `<key>/<name>`."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mattekd.engine.masters import Masters
from mattekd.errors import MattekdError, listing
from mattekd.optimizers import OptimizerSpec

log = logging.getLogger(__name__)

_NUMBER = ":number"
"""Ends the key of a value that the optimizer keeps as a Python number."""


class OptimizerState:
    """Reads and restores the state. All ranks must read together."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, spec: OptimizerSpec, masters: Masters
    ) -> None:
        self._optimizer, self._spec, self._masters = optimizer, spec, masters
        self._cut_keys = spec.state if spec.works_on_shards else ()
        optimizer.state.clear()  # DeepSpeed may have taken a step with zeros.
        if spec.works_on_shards:
            for master in masters.tensors:
                state = {key: torch.zeros_like(master) for key in spec.state}
                # On the parameter's device, where a fused optimizer wants them.
                state |= {key: torch.zeros((), device=master.device) for key in spec.counters}
                optimizer.state[master] = state

    def read(self) -> dict[str, Tensor]:
        entries: dict[str, Tensor] = {}
        for key in self._cut_keys:
            whole = self._masters.gather(self._all(key))
            entries |= {f"{key}/{name}": value for name, value in whole.items()}
        for name, master in self._masters.holders.items():
            for key, value in self._optimizer.state[master].items():
                if not isinstance(value, Tensor):
                    dtype = torch.float64 if isinstance(value, float) else None
                    entries[f"{key}{_NUMBER}/{name}"] = torch.tensor(value, dtype=dtype)
                elif key not in self._cut_keys:
                    entries[f"{key}/{name}"] = value.to("cpu", copy=True).contiguous()
        return entries

    def load(self, entries: Mapping[str, Tensor]) -> None:
        """Restore the state of each parameter that was trained before."""
        saved: dict[str, dict[str, Any]] = {}
        for entry, value in entries.items():
            key, _, name = entry.partition("/")
            plain = key.removesuffix(_NUMBER)
            saved.setdefault(name, {})[plain] = value if key == plain else value.item()
        holders = self._masters.holders
        if saved and (fresh := [name for name in holders if name not in saved]):
            log.warning("The optimizer starts afresh for %s.", listing(fresh, limit=3))
        saved = {name: state for name, state in saved.items() if name in holders}
        for name, state in saved.items():
            self._check_keys(name, set(state))
            master = holders[name]
            for key in state.keys() - self._cut_keys:
                self._optimizer.state[master][key] = self._placed(key, state[key], master)
        for key in self._cut_keys:
            whole = {name: state[key] for name, state in saved.items()}
            self._masters.scatter(whole, self._all(key))

    def pieces(self, names: Sequence[str]) -> list[Tensor]:
        """Return this rank's pieces of these parameters, and of their state."""
        kinds = None, *map(self._all, self._cut_keys)
        return [piece for kind in kinds for piece in self._masters.pieces(names, kind)]

    def _all(self, key: str) -> dict[Tensor, Tensor]:
        return {master: self._optimizer.state[master][key] for master in self._masters.tensors}

    def _check_keys(self, name: str, saved: set[str]) -> None:
        declared = {*self._spec.state, *self._spec.counters}
        if saved - declared or (self._spec.works_on_shards and declared - saved):
            raise MattekdError(
                f"--resume: for {name} the checkpoint has {listing(sorted(saved))}, and the "
                f"optimizer needs {listing(sorted(declared))}. To start a new optimizer, use "
                "--checkpoint."
            )

    def _placed(self, key: str, value: Any, master: Tensor) -> Any:
        if not isinstance(value, Tensor):
            return value
        # torch's optimizers count their steps on the CPU, unless they are fused or capturable.
        counts_on_cpu = not any(map(self._optimizer.defaults.get, ("fused", "capturable")))
        return value.to("cpu" if key == "step" and counts_on_cpu else master.device, copy=True)
