"""The engine checkpoint: a whole training state, free of ranks, ZeRO stage and precision.

docs/checkpoints.md describes the format.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from mattekd.errors import MattekdError, first_line
from mattekd.storage import atomic
from mattekd.storage.outputs import CHECKPOINT_MANIFEST as _MANIFEST

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
_FORMAT = "mattekd checkpoint"
_NAME = re.compile(r"step-(\d+)")
_TENSOR_FILES = ("weights.safetensors", "adapters.safetensors", "optimizer.safetensors")


class DamagedCheckpointError(MattekdError):
    """A checkpoint's files are missing, or are not the ones that were written."""


@dataclass(frozen=True)
class Checkpoint:
    """What one `step-N` folder holds."""

    weights: dict[str, Tensor]
    """The student's fp32 state dict."""
    adapters: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    state: dict[str, Any]
    """The trainer's position, settings and loss scale, as JSON."""

    @property
    def has_network(self) -> bool:
        """False for a run that trained something else, with no network or one that never ran."""
        counters = [value for key, value in self.weights.items() if key.endswith("batches_tracked")]
        beside = self.optimizer and not any("/network." in key for key in self.optimizer)
        return bool(self.weights) and not (beside and counters and not any(counters))

    def encode(self) -> dict[str, bytes]:
        """Return the folder's files by name."""
        tensors = (self.weights, self.adapters, self.optimizer)
        files = dict(zip(_TENSOR_FILES, map(safetensors.torch.save, tensors), strict=True))
        digests = {name: _digest(content) for name, content in files.items()}
        return {**files, _MANIFEST: _manifest(digests, self.state)}

    @classmethod
    def decode(cls, files: Mapping[str, bytes]) -> "Checkpoint":
        weights, adapters, optimizer = (safetensors.torch.load(files[n]) for n in _TENSOR_FILES)
        return cls(weights, adapters, optimizer, json.loads(files[_MANIFEST])["state"])


def step_of(folder: Path) -> int | None:
    """Return N for a folder named `step-N`."""
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def checkpoints_in(directory: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    folders = (folder for folder in directory.glob("step-*") if step_of(folder) is not None)
    return sorted(folders, key=lambda folder: step_of(folder) or 0)


def write_checkpoint(directory: Path, step: int, checkpoint: Checkpoint) -> Path:
    folder = directory / f"step-{step:08d}"
    atomic.write_folder(folder, checkpoint.encode())
    return folder


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the checkpoint.json of a checkpoint that is known to be whole."""
    return json.loads((folder / _MANIFEST).read_bytes())


def checksum_of(folder: Path) -> str:
    """Return that of a whole checkpoint's weights and adapters."""
    digests = read_manifest(folder)["sha256"]
    return "".join(digests[name][:16] for name in _TENSOR_FILES[:2])


def update_state(folder: Path, state: dict[str, Any]) -> None:
    """Replace some keys of the part of a checkpoint that is not tensors."""
    manifest = read_manifest(folder)
    atomic.write_file(folder / _MANIFEST, _manifest(manifest["sha256"], manifest["state"] | state))


def read_checkpoint(folder: Path) -> Checkpoint:
    """Read one `step-N` folder, and check every byte of it."""
    try:
        files = {_MANIFEST: (folder / _MANIFEST).read_bytes()}
        manifest = json.loads(files[_MANIFEST])
        if manifest["version"] > FORMAT_VERSION:
            raise MattekdError(
                f"{folder} has checkpoint format {manifest['version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade mattekd."
            )
        content = {key: manifest[key] for key in ("sha256", "state")}
        if _json_digest(content) != manifest["manifest_sha256"]:
            raise ValueError(f"{_MANIFEST} does not match its checksum")
        for name in _TENSOR_FILES:
            files[name] = (folder / name).read_bytes()
            if _digest(files[name]) != manifest["sha256"][name]:
                raise ValueError(f"{name} does not match its checksum")
    except PermissionError as error:
        raise MattekdError(f"Cannot read {error.filename}: {first_line(error)}.") from error
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{folder} is damaged: {_cause(error)}.") from error
    return Checkpoint.decode(files)


def newest_checkpoint(path: Path) -> tuple[Path, Checkpoint] | None:
    """Read the checkpoint at `path`, or the newest whole one inside it. None if there is none."""
    if (step_of(path) is not None and path.is_dir()) or (path / _MANIFEST).exists():
        return path, read_checkpoint(path)
    folders = checkpoints_in(path)
    while folders:
        folder = folders.pop()
        try:
            return folder, read_checkpoint(folder)
        except DamagedCheckpointError as error:
            if not folders:
                raise DamagedCheckpointError(f"{error} No whole checkpoint is left.") from error
            log.warning("%s Trying the one before it.", error)
    return None


def _manifest(digests: dict[str, str], state: dict[str, Any]) -> bytes:
    content = {"sha256": digests, "state": state}
    header = {
        "format": _FORMAT,
        "version": FORMAT_VERSION,
        "manifest_sha256": _json_digest(content),
    }
    return json.dumps(header | content, indent=2).encode()


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{Path(error.filename or '').name}: {first_line(error)}"
    if isinstance(
        error, json.JSONDecodeError | UnicodeError | KeyError | TypeError | RecursionError
    ):
        return f"{_MANIFEST} is not readable"
    return str(error)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _json_digest(value: object) -> str:
    return _digest(json.dumps(value, sort_keys=True).encode())
