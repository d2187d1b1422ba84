"""`mattekd taps`."""

import logging
from typing import Annotated

from mattekd.config.sections import Section
from mattekd.config.values import argument

log = logging.getLogger(__name__)


class Options(Section):
    """List a network's taps: the outputs that distillation can read."""

    network: Annotated[str, argument("network", metavar="NETWORK")]
    """Give a --model-variant, a weights file, or the name of a DINOv2."""
    pattern: Annotated[str, argument("pattern", nargs="?", metavar="PATTERN")] = "**"
    """Only taps whose names match this pattern are listed. * stands for one part of a dotted name,
    and ** for any number of parts."""
    resolution: int = 512
    """Shapes are given for a square frame with sides of this length."""


def run(options: Options) -> None:
    from mattekd.distill.listing import list_taps

    log.info("%s", list_taps(options.network, options.pattern, options.resolution))
