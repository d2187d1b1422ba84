"""Lion (Chen et al., 2023), with the defaults of DeepSpeed's, which needs a compiler."""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    """Steps along the sign of a blend of the momentum and the gradient."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be from 0 to below 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            for p in parameters:
                if not self.state[p]:
                    self.state[p]["exp_avg"] = torch.zeros_like(p)
            first, second = group["betas"]
            means = [self.state[p]["exp_avg"] for p in parameters]
            gradients = [p.grad for p in parameters]
            signs = torch._foreach_sign(torch._foreach_lerp(means, gradients, 1 - first))
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(parameters, signs, alpha=-group["lr"])
            torch._foreach_lerp_(means, gradients, 1 - second)
