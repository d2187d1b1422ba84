"""Rounding a layer's weights so that their errors cancel in its output (Frantar et al., 2023).

The inputs take turns, and the weights that are still floats make up for each one's error. Since a
layer's inputs are much alike, that leaves far less error than taking the nearest level.
"""

import torch
from torch import Tensor

from mattekd.model.quantize import grid

_DAMPING = 0.05
"""A share of the inputs' mean variance. With less, the errors cancel only on the given inputs."""
_BLOCK = 64


def round_together(weight: Tensor, gram: Tensor, levels: int) -> Tensor:
    """Round (groups, outputs, inputs), given the inputs' products (groups, inputs, inputs)."""
    order = gram.diagonal(dim1=1, dim2=2).mean(0).argsort(descending=True)
    weight, gram = weight[..., order], damped(gram[:, order][..., order], _DAMPING)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram.double()))
    shares = torch.linalg.cholesky(inverse, upper=True)
    shares = (shares / shares.diagonal(dim1=1, dim2=2)[..., None]).float()
    nearest, step = grid(weight.flatten(0, 1), levels)
    step = step.view(*weight.shape[:2], 1).clamp(min=1e-30)
    # In steps, with the inputs first. A row holds weights until its turn, and then their errors.
    left, top = (weight / step).mT.contiguous(), (levels - 1) / 2
    codes = nearest.view(weight.shape).mT.contiguous()
    # A channel's largest weight keeps its level, since whoever reads them finds the grid from it.
    free = torch.arange(len(order))[:, None] != left.abs().argmax(1, keepdim=True)
    for start in range(0, len(order), _BLOCK):
        end = min(start + _BLOCK, len(order))
        for n in range(start, end):
            wanted = (left[:, n] + top).round().clamp(0, levels - 1) - top
            codes[:, n] = wanted.where(free[:, n], codes[:, n])
            left[:, n] -= codes[:, n]
            left[:, n + 1 : end] -= shares[:, n, n + 1 : end, None] * left[:, n, None]
        left[:, end:] -= shares[:, start:end, end:].mT @ left[:, start:end]
    read = codes.mT @ gram
    step = (read * weight).sum(2) / (read * codes.mT).sum(2).clamp(min=1e-30)
    rounded = (codes.mT * step[..., None])[..., order.argsort()]
    # The layer finds its grid anew, and in a few channels not the same.
    return torch.mul(*grid(rounded.flatten(0, 1), levels)).view(weight.shape)


def damped(gram: Tensor, share: float) -> Tensor:
    variance = gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    return gram + (share * variance + 1e-9) * torch.eye(gram.shape[1])
