"""`mattekd infer`."""

import logging

from mattekd.errors import listing
from mattekd.inference.options import InferOptions as Options

log = logging.getLogger(__name__)


def run(options: Options) -> None:
    from mattekd.inference import matte_video
    from mattekd.memory import reuse_freed_memory

    reuse_freed_memory()
    log.info("Wrote %s.", listing(matte_video(**vars(options))))
