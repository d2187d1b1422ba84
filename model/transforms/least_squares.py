"""The least-squares problems of pruning: what to keep, and how to make up for the rest."""

import torch
from torch import Tensor, nn

from mattekd.model.quantize import coarse_levels
from mattekd.model.transforms.probing import patches
from mattekd.model.transforms.rounding import damped, round_together

_RIDGE = 1e-3
"""The pull towards the teacher's own weights, as a share of the inputs' mean variance."""


def choose_channels(covariance: Tensor, weight: Tensor, count: int, parts: int) -> Tensor:
    """Take, again and again, the channel that explains most of what the reader still misses.

    They come in that order. Each of so many equal parts of the channels gives an equal number.
    """
    columns = weight.transpose(0, 1).flatten(1).double()
    left = covariance + 1e-6 * covariance.diagonal().mean() * torch.eye(len(covariance)) + 1e-12
    read = columns @ columns.T @ left
    kept = torch.zeros(parts, len(left) // parts, dtype=torch.bool)
    chosen = torch.empty(count, dtype=torch.long)
    for number in range(count):
        closed = kept | (kept.sum(1, keepdim=True) == count // parts)
        gains = (left * read).sum(0) / left.diagonal().clamp(min=1e-18)
        best = int(gains.masked_fill(closed.flatten(), -torch.inf).argmax())
        kept.view(-1)[best], chosen[number] = True, best
        explained = left[best] / left[best, best].clamp(min=1e-18)
        for each in (read, left):
            each.addr_(each[:, best].clone(), explained, alpha=-1)
    return chosen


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
    target: Tensor | None, norm: nn.BatchNorm2d | None, layer: nn.Conv2d, inputs: tuple[Tensor]
) -> None:
    """Add to a convolution the least change that its error on these inputs calls for.

    `target` is its wanted output, sampled. With none, that is the present one. If the layer is to
    have few levels, it is also rounded.
    """
    read = patches(layer, inputs[0], len(inputs[0]))
    groups, unknowns, places = read.shape
    weight = layer.weight.reshape(groups, -1, unknowns)
    if target is None:
        wanted = weight @ read
    else:
        target = target if layer.bias is None else target - layer.bias[:, None]
        wanted = target.transpose(0, 1).reshape(groups, -1, places)
    centre = read.mean(2, keepdim=True)
    if layer.bias is not None or norm is not None:
        read = read - centre
    # With few places for each unknown, the teacher's weights are the better guess.
    gram = damped(read @ read.mT, _RIDGE * max(1, 100 * unknowns / places))
    errors = read @ (wanted - weight @ read).mT
    weight = weight + torch.linalg.solve(gram.double(), errors.double()).float().mT
    if levels := coarse_levels(layer):
        weight = round_together(weight, gram, levels)
    layer.weight.copy_(weight.reshape(layer.weight.shape))
    offset = (wanted.mean(2, keepdim=True) - weight @ centre).flatten()
    if layer.bias is not None:
        layer.bias += offset
    elif norm is not None and norm.running_mean is not None:
        norm.running_mean -= offset
