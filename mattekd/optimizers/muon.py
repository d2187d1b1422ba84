"""Muon (Jordan et al., 2024) for convolutional networks.

`torch.optim.Muon` takes only two-dimensional parameters, and always multiplies in bf16, which most
CPUs emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

_QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_UPDATE_RMS = 0.3
"""About that of Adam's updates, so that Adam's rates carry over (after Liu et al., 2025)."""
_MOST_OUTPUTS = 4
"""A layer with no more output channels than this is a head, such as the one for RGBA."""


class Muon(torch.optim.Optimizer):
    """Steps each matrix along its orthogonalised momentum, and all other parameters with AdamW.

    A convolution is the matrix of its output channels by all the rest. Vectors, depthwise kernels
    and heads are left to AdamW. `betas[0]` is the momentum of both, unless `momentum` is given.

    With `matrix_rate`, the matrices have that multiple of the rate, and their updates the size
    that they have in the original and in DeepSpeed, where Adam's rates do not carry over.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float | None = None,
        matrix_rate: float | None = None,
    ) -> None:
        self._momentum, self._matrix_rate = momentum, matrix_rate
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"fused": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict[torch.Size, list[Any]](list)
            others: list[Any] = []
            for p in group["params"]:
                if p.grad is not None:
                    is_matrix = p.ndim > 1 and p.shape[0] > _MOST_OUTPUTS and p.shape[1] > 1
                    (by_shape[p.shape] if is_matrix else others).append(p)
            for matrices in by_shape.values():
                self._step_matrices(matrices, group)
            self._step_with_adam(others, group)

    def _step_matrices(self, parameters: list[Any], group: dict[str, Any]) -> None:
        momentum = group["betas"][0] if self._momentum is None else self._momentum
        averages = self._states(parameters, "exp_avg")
        gradients = [p.grad for p in parameters]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        nesterov = torch.stack(torch._foreach_lerp(gradients, averages, momentum))
        updates = orthogonalize(nesterov.flatten(2))
        rows, columns = updates.shape[1:]
        if self._matrix_rate is None:
            rate = group["lr"]
            size = rate * _UPDATE_RMS * max(rows, columns) ** 0.5
        else:
            rate = group["lr"] * self._matrix_rate
            size = rate * max(rows / columns, 1) ** 0.5
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
        torch._foreach_add_(parameters, list(updates.reshape(nesterov.shape)), alpha=-size)

    def _step_with_adam(self, parameters: list[Any], group: dict[str, Any]) -> None:
        adam(
            params=parameters,
            grads=[p.grad for p in parameters],
            exp_avgs=self._states(parameters, "exp_avg"),
            exp_avg_sqs=self._states(parameters, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self._states(parameters, "step"),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "eps", "weight_decay", "fused")},
            decoupled_weight_decay=True,
            amsgrad=False,
            maximize=False,
        )

    def _states(self, parameters: list[Any], key: str) -> list[Tensor]:
        for p in parameters:
            if key not in self.state[p]:
                self.state[p][key] = p.new_zeros(() if key == "step" else p.shape)
        return [self.state[p][key] for p in parameters]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in (B, M, N) near 1, by Newton–Schulz iteration."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return orthogonalize(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    # All at once takes fewer multiplications for a wide matrix, but needs all the bits of fp32,
    # and a GPU may be set to round them to TF32.
    if x.is_cpu and 2 * columns > 3 * rows:
        return _iterations(x @ x.mT, _ITERATIONS) @ x
    for _ in range(_ITERATIONS):
        x = _iterations(x @ x.mT, 1) @ x
    return x


def _iterations(gram: Tensor, count: int) -> Tensor:
    """Return the matrix by which `count` iterations multiply X, from X Xᵀ alone."""
    a, b, c = _QUINTIC
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor if count == 1 else _iterations(factor @ gram @ factor, count - 1) @ factor
