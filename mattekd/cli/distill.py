"""`mattekd distill`."""

import logging
import time

from mattekd.workflows.footage.options import DistillOptions as Options

log = logging.getLogger(__name__)


def run(options: Options) -> None:
    started = time.time()
    from mattekd.evaluation.comparison import summary
    from mattekd.workflows.footage.run import distill

    if (report := distill(options, started)) is None:
        log.info("Run the same command again to carry on.")
    else:
        log.info("\n%s\n\nOpen %s in a browser.", summary(report), options.output / "report.html")
