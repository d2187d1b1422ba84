"""`mattekd doctor`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import File


class Options(Section):
    """Check that this machine, or all that a launcher starts it on, can train."""

    output: File = Path("doctor.txt")
    """Write the report to this file."""
    compile: bool = False
    """Also time the training with --compile. Compiling takes several minutes."""
    distributed_timeout: Annotated[float, Field(gt=0, le=86400)] = 120
    """Fail when a rank has made no progress for this many seconds."""


def run(options: Options) -> None:
    from mattekd.workflows.doctor.run import examine

    examine(options.output, options.distributed_timeout, options.compile)
