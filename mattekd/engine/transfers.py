"""Reading many small tensors from a GPU with one wait, and not one for each."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor


def copies_on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy of each, with one transfer for each device and dtype."""
    alike, copies = defaultdict(list), {}
    for name, tensor in tensors.items():
        alike[tensor.device, tensor.dtype].append(name)
    for names in alike.values():
        flat = torch.cat([tensors[name].detach().flatten() for name in names]).cpu()
        pieces = flat.split([tensors[name].numel() for name in names])
        for name, piece in zip(names, pieces, strict=True):
            copies[name] = piece.view(tensors[name].shape).clone()
    return {name: copies[name] for name in tensors}
