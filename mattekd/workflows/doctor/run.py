"""Running the checks on all ranks, and keeping the report."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from mattekd.config.settings import Settings
from mattekd.console import abort, show_messages
from mattekd.errors import MattekdError
from mattekd.storage import atomic
from mattekd.storage.outputs import MARK, check_ours, check_outputs
from mattekd.training.compiling import SECONDS_TO_COMPILE
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.failures import explain
from mattekd.training.distributed.launch import read_launch
from mattekd.workflows.doctor.machines import check_collectives, check_devices
from mattekd.workflows.doctor.trials import Trials

log = logging.getLogger(__name__)


class _Report:
    """Rank 0 rewrites the file after each line, so that it shows where a job that hung had got."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path, self._writes, self._lines = path, rank == 0, list[str]()
        if self._writes:
            check_outputs({"--output": [path]}, {})
            check_ours("--output", [path])
        self.add(f"{MARK} doctor")

    def add(self, line: str) -> None:
        log.info("%s", line)
        self._lines.append(f"{line}\n")
        if self._writes:
            atomic.write_file(self._path, "".join(self._lines).encode(errors="backslashreplace"))

    def run(self, title: str, check: Callable[[], Iterator[str]]) -> None:
        self.add(f"\n{title}")
        for line in check():
            self.add(f"  {line}")


def examine(output: Path, timeout: float, compiles: bool) -> None:
    """Stop at the first fault, with status 1 on every rank."""
    launch = read_launch(Settings())
    show_messages(launch.rank)
    report = _Report(output, launch.rank)
    try:
        cluster = Cluster(launch, timeout + compiles * SECONDS_TO_COMPILE)
    except MattekdError as error:
        report.add(f"\nFAULT: {error}")
        raise
    try:
        with ExitStack() as cleanup:
            report.run("Devices", partial(check_devices, cluster))
            report.run("Collectives", partial(check_collectives, cluster))
            trials = Trials(cluster, _node_folder(cluster, output.parent, cleanup))
            report.run("One step in each precision", trials.check_precisions)
            report.run("Distilling, saving and resuming", trials.check_resuming)
            report.run("Speed", trials.check_speed)
            if compiles:
                report.run("Speed with --compile", partial(trials.check_speed, compiles=True))
            cluster.close()
    except Exception as error:
        message = explain(error, cluster.watchdog)
        report.add(f"\nFAULT: {message}")
        abort(f"{message} The report is in {output}, on the node of rank 0.", launch.rank)
    report.add("\nAll checks passed.")
    log.info("Wrote %s.", output)


def _node_folder(cluster: Cluster, parent: Path, cleanup: ExitStack) -> Path:
    """Not under /tmp, so that the checkpoint goes to a disk that the user's runs would use."""
    own = None
    with cluster.together("making a folder"):
        if cluster.leads_node:
            parent.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix="doctor-", dir=parent)
            own = cleanup.enter_context(folder)
    folders = cluster.gather(own)
    node = next(ranks for ranks in cluster.nodes if cluster.rank in ranks)
    return Path(next(filter(None, (folders[rank] for rank in node))))
