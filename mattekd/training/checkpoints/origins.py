"""What a run started from, and whether that has changed since."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mattekd.config.settings import Settings
from mattekd.storage.checkpoint import checkpoints_in, read_manifest
from mattekd.training.checkpoints.resume import Resumed
from mattekd.training.distributed.cluster import Cluster

log = logging.getLogger(__name__)

_STARTING_FILE = "the checksum of --checkpoint"


class _Result(NamedTuple):
    checksum: str
    saved_at: float


class Origins:
    """The results of the earlier stages and the file of --checkpoint, as rank 0 sees them now."""

    def __init__(self, settings: Settings, earlier: Mapping[str, Path], cluster: Cluster) -> None:
        """`earlier` holds the --checkpoint-dir of each stage that this one builds on."""
        own = None
        with cluster.together("reading what the run starts from"):
            if cluster.rank == 0:
                own = _results(earlier), _starting_file(settings)
        found = cluster.broadcast(own)
        assert found is not None
        self._results, self._file = found

    def checksums(self) -> dict[str, str]:
        """Return what a checkpoint's `layout` has to record for `unless_outdated`."""
        return {name: result.checksum for name, result in self._results.items()} | self._file

    def unless_outdated(self, resumed: Resumed | None) -> Resumed | None:
        """Return the checkpoint, or None if an earlier stage has changed since it started."""
        if resumed is None:
            return None
        recorded = resumed.state.layout
        for name, result in self._results.items():
            # Where no checksum was recorded, the order of the saves decides.
            is_newer = result.saved_at > resumed.state.saved_at
            if recorded[name] != result.checksum if name in recorded else is_newer:
                log.warning(
                    "Since %s was saved, %s has changed, so this stage starts again.",
                    *(resumed.folder, name),
                )
                return None
        if any(recorded.get(name, now) != now for name, now in self._file.items()):
            log.warning(
                "--checkpoint has changed since this run started from it, and the run goes on "
                "from the old weights. To start from the new ones, leave --resume out."
            )
        return resumed


def _results(earlier: Mapping[str, Path]) -> dict[str, _Result]:
    results = {}
    for stage, folder in earlier.items():
        if saved := checkpoints_in(folder):
            manifest = read_manifest(saved[-1])
            files = (manifest["sha256"][f"{part}.safetensors"] for part in ("weights", "adapters"))
            checksum = "".join(digest[:16] for digest in files)
            results[f"the result of stage {stage}"] = _Result(
                checksum, manifest["state"]["saved_at"]
            )
    return results


def _starting_file(settings: Settings) -> dict[str, str]:
    path = settings.checkpoint
    if not isinstance(path, Path) or not path.is_file():
        return {}
    if path.resolve().parent == settings.checkpoint_dir.resolve():  # The run itself replaces it.
        return {}
    with path.open("rb") as file:
        return {_STARTING_FILE: hashlib.file_digest(file, "sha256").hexdigest()[:32]}
