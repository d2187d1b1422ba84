"""`mattekd compose`."""

import logging
from typing import Annotated

from mattekd.config.sections import Section
from mattekd.config.values import Folder, Size, UserPath, argument

log = logging.getLogger(__name__)


class Options(Section):
    """Make a test set for `evaluate` by putting foregrounds on backgrounds."""

    foregrounds: Folder
    """Take the people from this folder. It holds fgr/ and pha/, or files with an alpha channel. If
    it has a test/ or valid/ folder, only that is used."""
    backgrounds: Annotated[list[UserPath], argument(nargs="+", metavar="FOLDER")]
    """Make one subset of the test set from each of these folders of pictures or videos."""
    output: Folder
    """Write the test set to this folder, which must be new or empty."""
    clips: int = 20
    """Make this many clips for each folder of backgrounds."""
    frames: int = 100
    """Give each clip this many frames."""
    seed: int = 0
    """Make the random choices from this seed. The same seed gives the same set."""
    size: Size = (512, 288)
    """Give the frames this width and height, each 16 to 4096."""


def run(options: Options) -> None:
    from mattekd.evaluation.testset import compose

    compose(**vars(options))
    log.info("Wrote %s. compose.json there says how.", options.output)
