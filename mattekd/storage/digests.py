"""Checksums by content."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

_LENGTH = 32


def digest_of_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_LENGTH]


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]


def digest_of_weights(weights: Mapping[str, Tensor]) -> str:
    """It is the same in any kind of file, and with or without the keys that describe a network."""
    digest = hashlib.sha256()
    for key, value in sorted(weights.items()):
        if isinstance(value, Tensor) and value.is_floating_point():
            digest.update(key.encode())
            digest.update(value.detach().to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()[:_LENGTH]
