"""The `train` command: parse, join the job, run."""

import time
from collections.abc import Mapping, Sequence

import psutil

from mattekd.config.flags import parse_flags, plugins_in
from mattekd.config.settings import Settings
from mattekd.console import abort, show_messages
from mattekd.errors import MattekdError
from mattekd.exiting import one_line_failures
from mattekd.training.distributed.launch import Launch, find_launchers, read_launch


@one_line_failures()
def main(argv: Sequence[str] | None = None) -> None:
    """Train as the flags say. On any error, exit with one message and status 1."""
    started, launchers = time.time(), find_launchers()
    try:
        stages = parse_flags(argv)
        launch = read_launch(next(iter(stages.values())))
    except MattekdError as error:
        abort(str(error))
    show_messages(launch.rank)
    _train(stages, plugins_in(argv), launch, launchers, started)


def _train(
    stages: Mapping[str | None, Settings],
    plugins: Sequence[str],
    launch: Launch,
    launchers: list[psutil.Process],
    started: float,
) -> None:
    # Imported late, so that --help and a wrong flag are answered before torch has loaded.
    from mattekd.registry import load_plugin
    from mattekd.training.distributed.cluster import Cluster
    from mattekd.training.distributed.failures import explain
    from mattekd.training.distributed.stopping import Stopper
    from mattekd.training.stages import run_stages

    first = next(iter(stages.values()))
    rank = launch.rank if launch.world_size > 1 else None
    try:
        cluster = Cluster(launch, first.distributed_timeout)
    except MattekdError as error:
        abort(str(error), rank)
    deadline = None if first.max_minutes is None else started + 60 * first.max_minutes
    stopper = Stopper(cluster, launchers, deadline)
    try:
        with stopper.catching_signals():
            with cluster.together("loading --plugin"):
                for plugin in plugins:
                    load_plugin(plugin)
            run_stages(stages, cluster, stopper)
            cluster.close()
    except Exception as error:
        abort(explain(error, cluster.watchdog), rank)
