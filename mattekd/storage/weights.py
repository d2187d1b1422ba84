"""Plain state dicts, and the adapters beside them. Reading one never runs code."""

import io
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from mattekd.errors import MattekdError, listing
from mattekd.storage import atomic
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.deepspeed_checkpoint import is_deepspeed_checkpoint, read_deepspeed_checkpoint
from mattekd.storage.digests import digest_of_weights
from mattekd.storage.runs import newest_weights
from mattekd.storage.tensor_files import read_tensor_file

TEACHER = "the teacher"
"""How the names of teachers begin in a run's `made_from`."""
_FITTED_TO_A_TEACHER = ("distiller.", "kept.")
_ADAPTERS_VERSION = 2
_WRAPPING_KEYS = ("module", "model", "state_dict", "model_state_dict")
# DistributedDataParallel and Lightning put theirs in front, and torch.compile at any depth.
_WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a `.pth` or `.safetensors` file, or a checkpoint of ours or of DeepSpeed's."""
    if is_deepspeed_checkpoint(path):
        weights = _unwrap(read_deepspeed_checkpoint(path), path)
    elif path.is_dir():
        file, checkpoint, _ = newest_weights(path)
        if checkpoint is None:
            return read_weights(file)
        if not checkpoint.has_network:
            passes = checkpoint.state.get("settings", {}).get("passes")
            names = listing(passes) if isinstance(passes, list) else passes
            raise MattekdError(f"{path} is from a run of --passes {names}, and holds no network.")
        weights = checkpoint.weights
    else:
        weights = _unwrap(read_tensor_file(path), path)
    if spoilt := [key for key, value in weights.items() if not value.isfinite().all()]:
        raise MattekdError(f"{path} holds NaN or infinite values, in {listing(spoilt, limit=4)}.")
    return weights


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Write a state dict in the format that the suffix names."""
    if path.suffix.lower() == ".safetensors":
        atomic.write_file(path, safetensors.torch.save(dict(weights)))
    else:
        buffer = io.BytesIO()
        torch.save(dict(weights), buffer)
        atomic.write_file(path, buffer.getvalue())


def load_strictly(module: nn.Module, weights: Mapping[str, Tensor], complaint: str) -> None:
    """Load a state dict, or raise `complaint` followed by the keys that do not fit."""
    failure = ""
    try:  # Before the shapes are compared, since a quantiser resizes its buffers as it loads.
        module.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        failure = str(error)
    own = module.state_dict()
    misfits = {
        "Missing": [key for key in own if key not in weights],
        "Unexpected": [key for key in weights if key not in own],
        "Of another shape": [
            f"{key} {tuple(value.shape)} for {tuple(own[key].shape)}"
            for key, value in weights.items()
            if key in own and value.shape != own[key].shape
        ],
    }
    if failure or any(misfits.values()):
        details = " ".join(f"{kind}: {listing(keys)}." for kind, keys in misfits.items() if keys)
        raise MattekdError(f"{complaint}. {details or failure}")


def adapters_path(weights_path: Path) -> Path:
    return weights_path.with_suffix(".adapters.safetensors")


def write_with_adapters(path: Path, checkpoint: Checkpoint) -> None:
    """Write a weights file, and its adapters, which say whose they are. Remove stale ones."""
    write_weights(path, checkpoint.weights)
    if checkpoint.adapters:
        owners = {"weights": digest_of_weights(checkpoint.weights)}
        owners["teachers"] = json.dumps(_teachers_in(checkpoint.state))
        write_beside(adapters_path(path), checkpoint.adapters, owners)
    else:
        adapters_path(path).unlink(missing_ok=True)


def write_beside(
    path: Path, tensors: Mapping[str, Tensor], owners: Mapping[str, str] | None = None
) -> None:
    """Write what was trained beside the network."""
    version = _ADAPTERS_VERSION if owners else 1
    metadata = {"format": "mattekd adapters", "version": str(version), **(owners or {})}
    atomic.write_file(path, safetensors.torch.save(dict(tensors), metadata))


def read_part(path: Path, part: str) -> dict[str, Tensor]:
    """Return one module's state from a file of `write_beside`, or from an engine checkpoint."""
    tensors = read_adapters(path) if path.is_dir() else _read_beside(path)[0]
    return {k.partition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{part}.")}


def read_adapters(path: Path, teachers: Collection[str] | None = None) -> dict[str, Tensor]:
    """Return the adapters that were saved with these weights, if any.

    Given the checksums of `teachers`, leave out what was fitted to another teacher.
    """
    if is_deepspeed_checkpoint(path):
        return {}
    checkpoint = None
    if path.is_dir():
        path, checkpoint, _ = newest_weights(path)
    if checkpoint is not None:
        adapters, taught_by = checkpoint.adapters, _teachers_in(checkpoint.state)
    elif adapters_path(path).exists():
        adapters, metadata = _read_beside(adapters_path(path))
        taught_by = json.loads(metadata.get("teachers", "[]"))
        if "weights" in metadata and metadata["weights"] != digest_of_weights(read_weights(path)):
            return {}
    else:
        return {}
    if teachers is not None and taught_by and not set(taught_by) & set(teachers):
        return {key: v for key, v in adapters.items() if not key.startswith(_FITTED_TO_A_TEACHER)}
    return adapters


def has_unnamed_adapters(path: Path) -> bool:
    """Return whether adapters of version 1, which any weights would take, lie beside a file."""
    return adapters_path(path).exists() and "weights" not in _read_beside(adapters_path(path))[1]


def _teachers_in(state: Mapping[str, Any]) -> list[str]:
    inputs = state.get("made_from", {})
    return [each["checksum"] for name, each in inputs.items() if name.startswith(TEACHER)]


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _read_beside(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    adapters, metadata = read_weights(path), dict[str, str]()
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    version = metadata.get("version", "")
    if not version.isdigit() or int(version) > _ADAPTERS_VERSION:
        raise MattekdError(f"{path} is not a file of adapters or fusion that this release reads.")
    return adapters, metadata


def _unwrap(content: object, path: Path) -> dict[str, Tensor]:
    """Find the state dict in what other trainers save, and drop their wrappers' prefixes."""
    for key in _WRAPPING_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not (
        isinstance(content, Mapping)
        and content
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items())
    ):
        raise MattekdError(f"{path} does not hold a state dict: a mapping of names to tensors.")
    return {without_wrappers(key): value for key, value in content.items()}
