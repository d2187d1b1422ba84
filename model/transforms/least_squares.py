"""The least-squares problems of pruning: what to keep, and how to make up for the rest."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_PLACES = 60_000
_RIDGE = 1e-3
"""The pull towards the teacher's own weights, as a share of the inputs' mean variance."""


def choose_channels(covariance: Tensor, weight: Tensor, count: int, parts: int) -> Tensor:
    """Take, again and again, the channel that explains most of what the reader still misses.

    Each of so many equal parts of the channels gives an equal number.
    """
    columns = weight.transpose(0, 1).flatten(1).double()
    left = covariance + 1e-6 * covariance.diagonal().mean() * torch.eye(len(covariance)) + 1e-12
    read = columns @ columns.T @ left
    kept = torch.zeros(parts, len(left) // parts, dtype=torch.bool)
    for _ in range(count):
        closed = kept | (kept.sum(1, keepdim=True) == count // parts)
        gains = (left * read).sum(0) / left.diagonal().clamp(min=1e-18)
        best = int(gains.masked_fill(closed.flatten(), -torch.inf).argmax())
        kept.view(-1)[best] = True
        explained = left[best] / left[best, best].clamp(min=1e-18)
        read, left = read - read[:, best].outer(explained), left - left[:, best].outer(explained)
    return kept.flatten().nonzero()[:, 0]


def factorise(power: Tensor, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the matrices down to `rank` channels and up again that change a reader's output least.

    `power` is the mean of x·xᵀ over its inputs x. This follows Zhang et al., 2016.
    """
    energies, axes = torch.linalg.eigh(power)
    roots = energies.clamp(min=1e-7 * energies.max() + 1e-12).sqrt()
    # The input is upsampled, so its neighbouring pixels are much alike.
    line = torch.tensor([[1, 0.9, 0.7], [0.9, 1, 0.9], [0.7, 0.9, 1]], dtype=torch.double)
    white = torch.einsum("oik,ij->ojk", weight.flatten(2).double(), axes * roots)
    read = torch.einsum("oia,ab,ojb->ij", white, line.kron(line), white)
    best, size = torch.linalg.eigh(read)[1][:, -rank:], roots.square().mean().sqrt()
    return (size * best.T @ (axes / roots).T).float(), (axes * roots @ best / size).float()


def refit(
    target: Tensor, norm: nn.BatchNorm2d | None, layer: nn.Conv2d, inputs: tuple[Tensor]
) -> None:
    """Add to a convolution the least change that its error on these inputs calls for."""
    (x,) = inputs
    output = layer.forward(x)
    if output.shape[2:] == (1, 1):  # One value a clip is too little to fit to.
        return
    error = F.adaptive_avg_pool2d(target, (output.shape[2], output.shape[3])) - output
    step = output[:, 0].numel() // MOST_PLACES | 1
    geometry: Any = layer.kernel_size, layer.dilation, layer.padding, layer.stride
    patches = torch.cat([F.unfold(frame, *geometry)[0, :, ::step].T for frame in x.split(1)])
    errors = error.flatten(2)[:, :, ::step].mT.flatten(0, 1)
    centre = patches.mean(0)
    patches -= centre
    gram = (patches.T @ patches).double()
    # With few places for each unknown, the teacher's weights are the better guess.
    ridge = _RIDGE * max(1, 100 * len(gram) / len(patches))
    gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-9)
    change = torch.linalg.solve(gram, (patches.T @ errors).double()).float()
    layer.weight += change.T.reshape(layer.weight.shape)
    offset = errors.mean(0) - centre @ change
    if layer.bias is not None:
        layer.bias += offset
    elif norm is not None and norm.running_mean is not None:
        norm.running_mean -= offset
