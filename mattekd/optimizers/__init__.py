"""The optimizers that `--optimizer` names, and what the engine must know to save their state."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch.optim import SGD, Adadelta, Adagrad, Adam, Adamax, NAdam, Optimizer, RAdam, RMSprop

from mattekd.errors import MattekdError
from mattekd.optimizers.lamb import Lamb
from mattekd.optimizers.lion import Lion
from mattekd.optimizers.muon import Muon
from mattekd.registry import Registry

__all__ = ["register_optimizer"]

_Builder = TypeVar("_Builder", bound=Callable[..., Optimizer])


@dataclass(frozen=True)
class OptimizerSpec:
    """See `register_optimizer`."""

    build: Callable[..., Optimizer]
    state: tuple[str, ...]
    counters: tuple[str, ...] = ()
    works_on_shards: bool = False

    def try_out(self, options: dict[str, Any]) -> None:
        """Take one step on a few values, and refuse state that a checkpoint would lose."""
        parameters = [torch.ones(shape, requires_grad=True) for shape in ((8, 8, 3, 3), (8,))]
        optimizer = self.build([{"params": parameters, "lr": 1e-3}], **options)
        (group,) = optimizer.param_groups
        before = {key: str(value) for key, value in group.items() if key != "params"}
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        for key in group.keys() - {"params"}:
            if str(group[key]) != before.get(key):
                raise MattekdError(f"it changes its group's '{key}', which is not saved.")
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                if key not in (*self.state, *self.counters):
                    raise MattekdError(f"register_optimizer was not told of its state '{key}'.")
                if not isinstance(value, torch.Tensor | int | float):
                    raise MattekdError(f"its state '{key}' is neither a tensor nor a number.")
                shape = parameter.shape if key in self.state else ()
                if self.works_on_shards and torch.as_tensor(value).shape != shape:
                    raise MattekdError(f"to work on shards, its '{key}' needs the shape {shape}.")


OPTIMIZERS = Registry[OptimizerSpec]("optimizer")


def register_optimizer(
    name: str, *, state: Iterable[str], counters: Iterable[str] = (), works_on_shards: bool = False
) -> Callable[[_Builder], _Builder]:
    """Let `--optimizer` name the decorated class, or a function that returns an optimizer.

    It is called with the parameter groups, and with `weight_decay` if the run sets one.

    Args:
        state: The keys of what it keeps in `optimizer.state[parameter]`.
        counters: Further keys there, each of which holds one number.
        works_on_shards: Whether it treats each value alone, so that ZeRO may flatten and cut the
            parameters. Its state then has their shape, and starts as zeros. Otherwise it makes
            its own state, in any shape.
    """

    def register(build: _Builder) -> _Builder:
        OPTIMIZERS[name] = OptimizerSpec(build, tuple(state), tuple(counters), works_on_shards)
        return build

    return register


def _adam(groups: Any, bias_correction: bool = True, **options: Any) -> Adam:
    def skip_the_start(optimizer: Optimizer, *_: object) -> None:
        for state in optimizer.state.values():
            state["step"].fill_(2**24)  # By then, both corrections are 1.

    optimizer = Adam(groups, fused=True, **options)
    if not bias_correction:
        optimizer.register_step_pre_hook(skip_the_start)
    return optimizer


_ADAM_STATE = ("exp_avg", "exp_avg_sq"), ("step",)
OPTIMIZERS["adam"] = OptimizerSpec(_adam, *_ADAM_STATE, works_on_shards=True)
OPTIMIZERS["adamw"] = OptimizerSpec(
    partial(_adam, weight_decay=0.01, decoupled_weight_decay=True),
    *_ADAM_STATE,
    works_on_shards=True,
)
OPTIMIZERS["sgd"] = OptimizerSpec(
    partial(SGD, momentum=0.9, fused=True), ("momentum_buffer",), works_on_shards=True
)
OPTIMIZERS["lamb"] = OptimizerSpec(Lamb, *_ADAM_STATE)
OPTIMIZERS["muon"] = OptimizerSpec(Muon, *_ADAM_STATE)
OPTIMIZERS["lion"] = OptimizerSpec(Lion, ("exp_avg",), works_on_shards=True)
OPTIMIZERS["nadam"] = OptimizerSpec(NAdam, ("exp_avg", "exp_avg_sq"), ("step", "mu_product"))
OPTIMIZERS.update(
    (kind.__name__.lower(), OptimizerSpec(kind, state, ("step",), works_on_shards=True))
    for kind, state in (
        (Adagrad, ("sum",)),
        (Adadelta, ("square_avg", "acc_delta")),
        (Adamax, ("exp_avg", "exp_inf")),
        (RAdam, ("exp_avg", "exp_avg_sq")),
        (RMSprop, ("square_avg", "momentum_buffer", "grad_avg")),
    )
)
