"""A run's folder: its run.json, which outlives its checkpoints, and its newest weights.

docs/checkpoints.md describes the format.
"""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

from mattekd.errors import MattekdError, listing
from mattekd.storage import atomic
from mattekd.storage.checkpoint import Checkpoint, checkpoints_in, newest_checkpoint, step_of
from mattekd.storage.digests import digest_of_file

log = logging.getLogger(__name__)

RUN_FILE = "run.json"
_FORMAT, _VERSION = "mattekd run", 1


class Result(NamedTuple):
    """What a finished run left, and what it was made from."""

    file: Path
    checksum: str
    """Of its last checkpoint's weights and adapters, which later stages start from."""
    state: dict[str, Any]


def write_record(record: Path, result: Result | None) -> None:
    """With no result, it says only that a run has begun here."""
    content: dict[str, Any] = {"format": _FORMAT, "version": _VERSION}
    if result is not None:
        content |= result._asdict()
        content |= {"file": result.file.name, "file_checksum": digest_of_file(result.file)}
    atomic.write_file(record, json.dumps(content, indent=2).encode())


def read_record(record: Path) -> Result | None:
    """Return the result of a finished run, if its file is still the one that the run wrote."""
    if not record.exists():
        return None
    try:
        content = json.loads(record.read_bytes())
        if content["format"] != _FORMAT or content["version"] > _VERSION:
            raise ValueError
        if "file" not in content:
            return None
        result = Result(record.with_name(content["file"]), content["checksum"], content["state"])
        intact = result.file.is_file() and digest_of_file(result.file) == content["file_checksum"]
    except (ValueError, LookupError, TypeError):
        raise MattekdError(
            f"{record} is not a run's record that this release reads. Move it away."
        ) from None
    return result if intact else None


def result_without_checkpoint(folder: Path) -> Result | None:
    """Return a finished run's result, if its last checkpoint has been cleaned away."""
    result, saved = read_record(folder / RUN_FILE), checkpoints_in(folder)
    if result and saved and (step_of(saved[-1]) or 0) >= result.state["progress"]["step"]:
        return None
    return result


class Newest(NamedTuple):
    path: Path
    checkpoint: Checkpoint | None
    """None if `path` is a file of plain weights."""
    state: dict[str, Any]


def newest_weights(path: Path) -> Newest:
    """Find them in a `step-N`, a run's folder, or the folder of a run of stages."""
    if (found := _newest_in(path) or _latest_stage(path)) is None:
        inside = sorted(entry.name for entry in path.iterdir())
        hint = f" It holds {listing(inside)}." if inside else ""
        raise MattekdError(f"{path} holds no engine checkpoint (a folder step-N).{hint}")
    return found


def _newest_in(folder: Path) -> Newest | None:
    if (result := result_without_checkpoint(folder)) and result.file.suffix == ".pth":
        return Newest(result.file, None, result.state)
    found = newest_checkpoint(folder)
    return Newest(*found, found[1].state) if found else None


def _latest_stage(directory: Path) -> Newest | None:
    folders = (path for path in directory.iterdir() if not path.name.startswith("earlier-"))
    runs = (path for path in folders if checkpoints_in(path) or (path / RUN_FILE).is_file())
    stages = {
        found.path.parent.name: found
        for found in map(_newest_in, runs)
        if found and (found.checkpoint is None or found.checkpoint.has_network)
    }
    starts = [each.state["settings"].get("checkpoint") or "" for each in stages.values()]
    if sum(Path(start).name not in stages for start in starts) > 1:
        raise MattekdError(f"{directory} holds several runs: {listing(sorted(stages))}. Name one.")
    latest = max(stages.values(), key=lambda found: found.state["saved_at"], default=None)
    if latest is not None:
        log.info("Using %s, the stage that was trained last.", latest.path)
    return latest
