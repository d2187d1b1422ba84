"""The `train` command: parse, join the job, run."""

import time
from collections.abc import Sequence

from mattekd.errors import MattekdError
from mattekd.exiting import one_line_failures


@one_line_failures()
def main(argv: Sequence[str] | None = None) -> None:
    """Train as the flags say. On any error, exit with one message and status 1."""
    started = time.time()
    # Imported here, so that Ctrl-C is handled while they load.
    from mattekd.config.flags import parse_flags, plugins_in
    from mattekd.console import abort, show_messages
    from mattekd.training.distributed.launch import find_launchers, read_launch

    launchers = find_launchers()
    try:
        stages = parse_flags(argv)
        first = next(iter(stages.values()))
        launch = read_launch(first)
    except MattekdError as error:
        abort(str(error))
    show_messages(launch.rank)

    # Imported only now, so that --help and a wrong flag are answered before torch has loaded.
    from mattekd.training.session import Session

    Session(stages, launch, launchers, started).run(plugins_in(argv))
