"""The earlier stages that a stage started from, and whether they have changed since."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mattekd.storage.checkpoint import checkpoints_in, checksum_of, read_manifest
from mattekd.storage.runs import result_without_checkpoint
from mattekd.training.checkpoints.resume import Resumed
from mattekd.training.distributed.cluster import Cluster

log = logging.getLogger(__name__)


class _Result(NamedTuple):
    checksum: str
    saved_at: float


class Origins:
    """The results of the earlier stages, as rank 0 sees them now."""

    def __init__(self, earlier: Mapping[str, Path], cluster: Cluster) -> None:
        """`earlier` holds the --checkpoint-dir of each stage that this one builds on."""
        with cluster.together("reading what the run starts from"):
            own = _results(earlier) if cluster.rank == 0 else {}
        self._results = cluster.broadcast(own)

    def checksums(self) -> dict[str, str]:
        """Return what a checkpoint's `layout` has to record for `unless_outdated`."""
        return {name: result.checksum for name, result in self._results.items()}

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
        return resumed


def _results(earlier: Mapping[str, Path]) -> dict[str, _Result]:
    results = {}
    for stage, folder in earlier.items():
        name = f"the result of stage {stage}"
        if left := result_without_checkpoint(folder):
            results[name] = _Result(left.checksum, left.state["saved_at"])
        elif saved := checkpoints_in(folder):
            state = read_manifest(saved[-1])["state"]
            results[name] = _Result(checksum_of(saved[-1]), state["saved_at"])
    return results
