"""Whole runs in the test's own process."""

from mattekd.config.flags import parse_flags, plugins_in
from mattekd.registry import load_plugins
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.stages import run_stages


def run_here(cluster, flags, stop_at=None, report=lambda step, values: None):
    stopper = Stopper(cluster, [], None)

    def callback(step, values):
        report(step, values)
        if stop_at is not None and step + 1 >= stop_at:
            stopper.request("the test asked for it")

    load_plugins(plugins_in(flags))
    try:
        return run_stages(parse_flags(flags), cluster, stopper, callback)
    finally:
        load_plugins([])
