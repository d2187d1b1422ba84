"""LAMB (You et al., 2020), with the arithmetic and the options of DeepSpeed's CUDA-only one."""

from typing import Any

import torch


class Lamb(torch.optim.Optimizer):
    """Adam, with each tensor's update scaled by the tensor's norm over the update's."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0,
        max_coeff: float = 10,
        min_coeff: float = 0.01,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be from 0 to below 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self._bias_correction, self._limits = bias_correction, (min_coeff, max_coeff)
        self._inner_eps, self._outer_eps = (eps, 0.0) if eps_inside_sqrt else (0.0, eps)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._step_group(parameters, group)

    def _step_group(self, parameters: list[Any], group: dict[str, Any]) -> None:
        first, second = group["betas"]
        states, gradients = [self.state[p] for p in parameters], [p.grad for p in parameters]
        for p, state in zip(parameters, states, strict=True):
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
            state["step"] += 1
        means, squares = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq"))
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - second)
        roots = torch._foreach_sqrt(torch._foreach_add(squares, self._inner_eps))
        torch._foreach_add_(roots, self._outer_eps)
        updates = torch._foreach_div(means, roots)
        torch._foreach_add_(updates, parameters, alpha=group["weight_decay"])

        own, proposed = (torch.stack(torch._foreach_norm(each)) for each in (parameters, updates))
        trust = torch.where((own > 0) & (proposed > 0), (own / proposed).clamp(*self._limits), 1)
        torch._foreach_mul_(updates, trust.unbind())
        if self._bias_correction:
            steps = (state["step"] for state in states)
            torch._foreach_mul_(updates, [(1 - second**n) ** 0.5 / (1 - first**n) for n in steps])
        torch._foreach_add_(parameters, updates, alpha=-group["lr"])
