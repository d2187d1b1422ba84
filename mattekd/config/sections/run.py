from typing import Annotated, Literal

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import Count, Positive, UserPath, Whole


class RunSettings(Section):
    """Starting and stopping"""

    seed: Annotated[int, Field(ge=0)] | None = None
    """The seed of the first weights and of every sample. By default one is drawn and recorded."""
    epoch_start: Whole = 0
    """The number of the first epoch."""
    epoch_end: Count = 16
    """Training ends when the epoch of this number would begin."""
    max_steps: Count | None = None
    """End the run after this many iterations, counting those before a resume."""
    max_minutes: Positive | None = None
    """Save a checkpoint and stop this many minutes after the command started."""
    resume: Literal["auto"] | UserPath | None = None
    """Carry on exactly from this checkpoint's folder. `auto` takes the newest checkpoint in
    --checkpoint-dir, and starts afresh if there is none."""
    accept_changes: bool = False
    """Resume although a teacher, a plugin's code or the starting weights are no longer those that
    the run was made from. A finished run is kept as it is, whatever has changed."""
    max_skipped_steps: Count = 10
    """End with an error when a pass skips this many steps in a row for non-finite gradients, or
    when a teacher fails on all samples of as many steps."""
    dry_run: bool = False
    """Try each pass, report the memory and time that it takes, and write nothing."""
    distributed_addr: str = "localhost"
    """The host of rank 0, unless a launcher names one."""
    distributed_port: Annotated[int, Field(ge=1, le=65535)] = 12388
    """The port on which rank 0 waits for the other ranks, unless a launcher names one."""
    distributed_timeout: Positive = 600.0
    """End with an error when a rank has made no progress for this many seconds. --compile adds an
    hour to it."""
