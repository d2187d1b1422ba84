"""The student's engine: DeepSpeed, made to step as plain PyTorch does."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mattekd.config.ds_config import EngineConfig
from mattekd.engine.average import Average
from mattekd.engine.foreign import ForeignParameters
from mattekd.engine.masters import Masters
from mattekd.engine.optimizer_state import OptimizerState
from mattekd.engine.runtime import (
    DEEPSPEED_VERSION,
    TESTED_RELEASES,
    initialize,
    override,
    overwrite,
)
from mattekd.engine.scaling import LossScale
from mattekd.engine.transfers import copies_on_cpu
from mattekd.errors import MattekdError
from mattekd.optimizers import OPTIMIZERS

_TRAINED = "trained/"
"""With an average, a checkpoint's weights are the average, and the trained ones have this key."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that share a rate, and are always used together."""

    name: str
    rate: float
    passes: Collection[str]
    parameters: dict[str, nn.Parameter]


class Update(NamedTuple):
    applied: bool
    """False if a loss or gradient was not finite on some rank; then nothing changed on any."""
    gradient_norm: float | Tensor
    """Unscaled, and before clipping."""


class Engine:
    """Trains the given groups of a module's parameters, and freezes the rest."""

    def __init__(
        self,
        module: nn.Module,
        groups: Sequence[ParameterGroup],
        config: EngineConfig,
        optimizer_state: Mapping[str, Tensor],
        ema_decay: float | None = None,
    ) -> None:
        self.module, self._config = module, config
        self.groups = {group.name: group for group in groups}
        start = {}
        for name, value in module.state_dict().items():
            if not isinstance(value, Tensor):
                raise MattekdError(f"A checkpoint holds only tensors, and {name} is not one.")
            start[name] = value.clone()
        saved = dict(optimizer_state)
        weights = {name: saved.pop(_TRAINED + name, value) for name, value in start.items()}
        # Only floats are averaged. The rest, such as a changed frame size, is the module's own.
        weights |= {name: value for name, value in start.items() if not value.is_floating_point()}
        module.load_state_dict(weights)
        trained = {name for group in groups for name in group.parameters}
        # A frozen parameter has no master copy, and a 16-bit engine is about to round it.
        self._frozen = {}
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in trained)
            if name not in trained:
                self._frozen[name] = weights[name]

        assert config.optimizer is not None
        spec = OPTIMIZERS[config.optimizer]
        self._optimizer = spec.build(
            [{"name": g.name, "lr": g.rate, "params": list(g.parameters.values())} for g in groups],
            **config.optimizer_options,
        )
        self._engine = initialize(module, config, self._optimizer)
        override(self._engine, clip_fp32_gradients=lambda: None)  # `_bare_step` clips.
        # It would divide a gradient that `backward` has not asked for, once at each output.
        override(self._engine, _backward_prologue_per_tensor=lambda gradient: gradient)
        if DEEPSPEED_VERSION in TESTED_RELEASES:  # It only saves time, and uses many private names.
            from mattekd.engine.batching import batch_the_step

            batch_the_step(self._engine)
        self.loss_scale = LossScale(self._engine, config)
        shapes = {name: value.shape for name, value in weights.items()}
        self._masters = Masters(
            self._engine, self._optimizer, [g.parameters for g in groups], shapes
        )
        # Also on a fresh start: DeepSpeed makes its masters from the rounded 16-bit weights.
        self._masters.scatter(weights)
        self._state = OptimizerState(self._optimizer, spec, self._masters)
        self._state.load(saved)
        self._average = Average(ema_decay, module, self._masters, start) if ema_decay else None

        self.foreign = ForeignParameters(self._engine, self._masters)
        self._used: set[str] = set()
        self._spoilers: list[Tensor] = []
        for group in groups:
            for index, (name, parameter) in enumerate(group.parameters.items()):
                if index == 0 or name in self.foreign.all:  # Any other is used if the first is.
                    parameter.register_hook(partial(self._note_gradient, name))

        self._active: Collection[str] = ()
        self._unused: list[Tensor] = []
        self._held: list[tuple[Tensor, Tensor]] = []
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._optimizer.register_step_pre_hook(self._hide_idle_gradients)
        self._optimizer.register_step_post_hook(self._restore_idle_gradients)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine(*args, **kwargs)

    def set_rates(self, options: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
        """Set each group's `lr`, and its `betas` if it has any. Return the rates."""
        for group in self._optimizer.param_groups:
            group.update({k: v for k, v in options[group["name"]].items() if k in group})
        return {group["name"]: group["lr"] for group in self._optimizer.param_groups}

    def backward(self, loss: Tensor, keep_graph: bool = False) -> None:
        """Add a loss's gradients. A graph that is kept can be differentiated until the `step`."""
        # A non-finite loss can have finite gradients. Spoiling one gets it to all ranks for free.
        self._spoilers = [loss.detach() * 0]
        self._engine.backward(self.loss_scale.apply(loss), retain_graph=keep_graph)

    def step(self, active: Sequence[str]) -> Update | None:
        """Follow each `backward`. At the end of an accumulation, step the active groups."""
        self._active = active
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()
            return None
        self._hold(self.foreign.settle(self._used))
        self._used.clear()
        bare = self._engine.optimizer is self._optimizer
        return self._bare_step() if bare else self._wrapped_step()

    def parameters(self) -> dict[str, Tensor]:
        """Return `weights` without the buffers. A collective."""
        return self._frozen | self._masters.gather()

    def weights(self) -> dict[str, Tensor]:
        """Return the module's state dict, on the CPU, with fp32 master weights. A collective."""
        return self._state_dict({})

    def output_weights(self) -> dict[str, Tensor]:
        """Return what the user is given: `weights`, or their average. A collective."""
        return self._state_dict(self._average.weights() if self._average else {})

    def optimizer_state(self) -> dict[str, Tensor]:
        """Return what a resume needs beside `output_weights`, by parameter name. A collective."""
        trained = self.weights() if self._average else {}
        return self._state.read() | {_TRAINED + name: value for name, value in trained.items()}

    def end_iteration(self, iteration: int) -> None:
        if self._average:
            self._average.update(iteration)

    @contextmanager
    def using_output_weights(self, other: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        """Inside the block, compute with the average or with `other` weights. A collective."""
        used = other or (self._average.weights() if self._average else {})
        if not used:
            yield
            return
        trained = self.weights()
        overwrite(self.module, used)
        yield  # After an error the job ends, and the other ranks would not join in a collective.
        overwrite(self.module, trained)  # All of them: a layer may write in eval mode too.

    def close(self) -> None:
        self._engine.destroy()

    def _state_dict(self, averages: dict[str, Tensor]) -> dict[str, Tensor]:
        self.foreign.update_frozen(self._frozen)
        live = self.module.state_dict(keep_vars=True)
        first = {tensor: key for key, tensor in reversed(live.items())}  # Of a shared one's names.
        buffers = {key: each for key, each in live.items() if not isinstance(each, nn.Parameter)}
        state = copies_on_cpu(buffers) | self.parameters() | averages
        return {key: state[first[each]].clone() for key, each in live.items()}

    def _note_gradient(self, name: str, gradient: Tensor) -> Tensor:
        self._used.add(name)
        return gradient + self._spoilers.pop().to(gradient.dtype) if self._spoilers else gradient

    def _hold(self, unused: list[str]) -> None:
        """Keep the step from moving these. Under ZeRO they share their tensors with others."""
        if self._config.zero_stage:
            self._held = [(piece, piece.clone()) for piece in self._state.pieces(unused)]
        else:
            self._unused = [self._masters.holders[name] for name in unused]

    def _wrapped_step(self) -> Update:
        # Without ZeRO, DeepSpeed reports the norm of the gradients as they were scaled.
        scale = self.loss_scale.value if self._config.zero_stage == 0 else 1
        self._engine.step()
        if not self._engine.was_step_applied():
            return Update(False, math.inf)
        return Update(True, self._engine.get_global_grad_norm() / scale)

    def _bare_step(self) -> Update:
        """Step in ZeRO 0 with fp32 weights, where DeepSpeed checks nothing."""
        parameters = list(self.module.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        if self.loss_scale.value != 1:
            torch._foreach_div_(gradients, self.loss_scale.value)
        norm = nn.utils.get_total_norm(gradients)
        if clipping := self._engine.gradient_clipping():
            nn.utils.clip_grads_with_norm_(parameters, clipping, norm)
        finite = bool(norm.isfinite())
        self.loss_scale.update(overflow=not finite)
        if not finite:
            self._active = ()
        self._engine.step()
        return Update(finite, norm)

    def _hide_idle_gradients(self, *_: object) -> None:
        # DeepSpeed gives an unused parameter a zero gradient, and momentum would move it.
        idle = (
            group for group in self._optimizer.param_groups if group["name"] not in self._active
        )
        masters = [*self._unused, *(master for group in idle for master in group["params"])]
        self._hidden = [(master, master.grad) for master in masters]
        for master, _gradient in self._hidden:
            master.grad = None

    def _restore_idle_gradients(self, *_: object) -> None:
        while self._hidden:
            master, gradient = self._hidden.pop()
            master.grad = gradient
        for piece, before in self._held:
            piece.copy_(before)
