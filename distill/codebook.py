"""A codebook of concepts, trained by modularity as in CAUSE (Kim et al., 2023)."""

import io
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.errors import MattekdError, first_line
from mattekd.storage import atomic

_SHARPNESS = 0.1
_CHUNK_ELEMENTS = 1 << 24


class Codebook(nn.Module):
    """K vectors, on which tokens that resemble each other come to fall together."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.empty(size, channels).uniform_(-1 / size, 1 / size))

    def forward(self, maps: Tensor, cell: int, seed: int) -> tuple[Tensor, Tensor]:
        """Return the modularity of maps (N, D, H, W), and each token's concept (N, H, W)."""
        with torch.autocast(maps.device.type, enabled=False):
            tokens = F.normalize(maps.float(), dim=1)
            vectors = F.normalize(self.vectors.float(), dim=1)
            concepts = torch.einsum("ndhw,kd->nhwk", tokens, vectors.detach()).argmax(-1)
            return modularity(one_in_each_cell(tokens, cell, seed), vectors), concepts


def one_in_each_cell(maps: Tensor, cell: int, seed: int) -> Tensor:
    """Keep a random token of each cell × cell square: (N, D, H, W) to (N, P, D)."""
    height, width = maps.shape[-2:]
    rng = np.random.default_rng(seed)
    tops, lefts = np.mgrid[:height:cell, :width:cell]
    rows = rng.integers(tops, np.minimum(tops + cell, height))
    columns = rng.integers(lefts, np.minimum(lefts + cell, width))
    chosen = torch.from_numpy(rows * width + columns).flatten()
    return maps.flatten(2)[..., chosen.to(maps.device, non_blocking=True)].transpose(1, 2)


def modularity(tokens: Tensor, vectors: Tensor) -> Tensor:
    """Take unit tokens (N, P, D) and unit vectors (K, D), and return the mean over N."""
    affinity = (tokens @ tokens.mT).clamp(min=0)
    affinity.diagonal(dim1=1, dim2=2).zero_()
    degree = affinity.sum(2, keepdim=True)
    total = degree.sum(1, keepdim=True).clamp(min=1e-12)
    surplus = (affinity - degree * degree.mT / total) / total

    closeness = (tokens @ vectors.T).clamp(min=0)
    best = _best_shared_concept(closeness.detach())
    own = closeness.gather(2, best)  # own[i, j] is token i's closeness to the pair's concept.
    return (surplus * torch.tanh(own * own.mT / _SHARPNESS)).sum((1, 2)).mean()


def _best_shared_concept(closeness: Tensor) -> Tensor:
    """Return argmax over k of C[i, k]·C[j, k], a few rows i at a time: all would not fit."""
    rows = max(_CHUNK_ELEMENTS // closeness.numel(), 1)
    chunks = closeness.split(rows, dim=1)
    return torch.cat([(c[:, :, None] * closeness[:, None]).argmax(-1) for c in chunks], dim=1)


def colour_concepts(concepts: Tensor) -> Tensor:
    """Give each concept in (..., H, W) a fixed colour: (..., 3, H, W)."""
    steps = (0.8191725, 0.6710436, 0.5497005)  # Their multiples spread evenly over a cube.
    return torch.stack([(concepts * step + 0.5) % 1 for step in steps], dim=-3)


def write_codebook(path: Path, vectors: Tensor) -> None:
    buffer = io.BytesIO()
    np.save(buffer, vectors.numpy())
    atomic.write_file(path, buffer.getvalue())


def read_codebook(path: Path) -> Tensor:
    try:
        with path.open("rb") as file:
            vectors = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    except Exception as error:  # A damaged header raises nearly anything.
        raise MattekdError(f"{path} is damaged, or is not a .npy file of numbers.") from error
    if (
        not (vectors.ndim == 2 and vectors.size and vectors.dtype.kind == "f")
        or not np.isfinite(vectors).all()
    ):
        raise MattekdError(f"{path} is not a codebook: K × D finite floats.")
    return torch.from_numpy(vectors.astype(np.float32))
