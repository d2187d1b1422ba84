"""One view of the loss scale, which DeepSpeed keeps in four different ways."""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler

from mattekd.config.ds_config import EngineConfig
from mattekd.engine.runtime import override

_STATE = {
    "scale": "cur_scale",
    "steps": "cur_iter",
    "last_overflow": "last_overflow_iter",
    "hysteresis": "cur_hysteresis",
}


class LossScale:
    """The loss scale of an engine. It is 1 unless the arithmetic is fp16."""

    def __init__(self, engine: Any, config: EngineConfig) -> None:
        optimizer, fp16 = engine.optimizer, engine._config.float16_config
        self._in_zero, self._scaler = config.zero_stage > 0, None
        self._dynamic = config.precision.endswith("fp16") and fp16.loss_scale == 0
        self._lowest = fp16.min_loss_scale
        if config.precision == "autocast fp16":
            # Its GradScaler never backs off under ZeRO, and hides skipped steps without it.
            arguments = fp16.loss_scale, self._dynamic, fp16.dynamic_loss_scale_args()
            self._scaler = CreateLossScaler(torch.half, *arguments)
            override(engine, torch_autocast_z0_gradscaler=None)
            if self._in_zero:
                override(optimizer, torch_autocast_gradscaler=None)
                override(optimizer, loss_scaler=self._scaler, dynamic_loss_scale=self._dynamic)
            if config.zero_stage in (1, 2):
                override(optimizer, check_grad_overflow=True)
        elif config.precision == "fp16":
            self._scaler = optimizer.loss_scaler if self._in_zero else optimizer.loss_scale_config
        # The trainer says more when it gives up. The fp16 optimizer of ZeRO 0 never does.
        if self._dynamic and (self._in_zero or config.precision != "fp16"):
            override(self._scaler, raise_error_at_min_scale=False)

    @property
    def value(self) -> float:
        return 1.0 if self._scaler is None else float(self._scaler.cur_scale)

    @property
    def can_fall(self) -> bool:
        """Whether an overflow may still be cured by a lower scale."""
        return self._dynamic and self.value > self._lowest

    def apply(self, loss: torch.Tensor) -> torch.Tensor:
        """Scale a loss where the engine will not: in ZeRO 0 it only unscales the gradients."""
        return loss if self._in_zero or self._scaler is None else loss * self.value

    def update(self, overflow: bool) -> None:
        """Adjust a scale that no optimizer of DeepSpeed's looks after."""
        if self._scaler is not None:
            self._scaler.update_scale(overflow)

    def state(self) -> dict[str, float] | None:
        if not self._dynamic:
            return None
        return {key: getattr(self._scaler, attribute) for key, attribute in _STATE.items()}

    def load(self, state: Mapping[str, float] | None) -> None:
        if self._dynamic and state:
            override(self._scaler, **{attribute: state[key] for key, attribute in _STATE.items()})
