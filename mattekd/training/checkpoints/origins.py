"""The earlier stages that a stage started from, and whether they have changed since."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mattekd.storage.checkpoint import checkpoints_in, checksum_of, read_manifest
from mattekd.storage.runs import result_without_checkpoint
from mattekd.training.checkpoints.resume import Resumed

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    checksum: str
    saved_at: float


def origins_in(earlier: Mapping[str, Path]) -> dict[str, Origin]:
    """Take each stage's --checkpoint-dir, and return its result under its key in `layout`."""
    origins = {}
    for stage, folder in earlier.items():
        name = f"the result of stage {stage}"
        if left := result_without_checkpoint(folder):
            origins[name] = Origin(left.checksum, left.state["saved_at"])
        elif saved := checkpoints_in(folder):
            state = read_manifest(saved[-1])["state"]
            origins[name] = Origin(checksum_of(saved[-1]), state["saved_at"])
    return origins


def is_outdated(resumed: Resumed, origins: Mapping[str, Origin]) -> bool:
    recorded = resumed.state.layout
    for name, origin in origins.items():
        # Where no checksum was recorded, the order of the saves decides.
        is_newer = origin.saved_at > resumed.state.saved_at
        if recorded[name] != origin.checksum if name in recorded else is_newer:
            log.warning(
                "Since %s was saved, %s has changed, so this stage starts again.",
                *(resumed.folder, name),
            )
            return True
    return False
