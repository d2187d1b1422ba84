"""The `train` command: parse, join the job, run."""

import time
from collections.abc import Sequence

from mattekd.errors import MattekdError
from mattekd.exiting import ending_at_once, one_line_failures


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
    from mattekd.registry import load_plugin
    from mattekd.training.distributed.cluster import Cluster
    from mattekd.training.distributed.failures import explain
    from mattekd.training.distributed.stopping import Stopper
    from mattekd.training.stages import run_stages

    rank = launch.rank if launch.world_size > 1 else None
    try:
        with ending_at_once():
            cluster = Cluster(launch, first.distributed_timeout)
    except MattekdError as error:
        abort(str(error), rank)
    deadline = None if first.max_minutes is None else started + 60 * first.max_minutes
    stopper = Stopper(cluster, launchers, deadline)
    try:
        with stopper.catching_signals():
            with cluster.together("loading --plugin"):
                for plugin in plugins_in(argv):
                    load_plugin(plugin)
            run_stages(stages, cluster, stopper)
            cluster.close()
    except Exception as error:
        abort(explain(error, cluster.watchdog), rank)
