"""`mattekd evaluate`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import DEVICE_HELP, MODEL_HELP, RATIO_HELP, AddCommand
from mattekd.errors import MattekdError, suggestion

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    evaluate = add("evaluate", "Score predictions or models as the papers do.", _run)
    flag, scored = evaluate.add_argument, evaluate.add_mutually_exclusive_group(required=True)
    scored.add_argument("--pred-dir", type=Path, help="<subset>/<clip>/{pha,fgr}/<frame>")
    scored.add_argument("--checkpoint", type=Path, nargs="+", action="extend", help=MODEL_HELP)
    flag("--true-dir", type=Path, required=True, help="The same, and com/ for --checkpoint.")
    flag("--metrics", nargs="+", metavar="NAME", help="By default all seven.")
    flag("--json", type=Path, help="Write each metric's mean.")
    flag("--csv", type=Path, help="Write each clip's means.")
    flag("--worst", type=Path, metavar="PNG", help="Draw the worst frames.")
    flag("--downsample-ratio", type=float, help=RATIO_HELP)
    flag("--device", help=DEVICE_HELP)


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.evaluation import benchmark, reports
    from mattekd.inference.loading import load_predictor
    from mattekd.memory import reuse_freed_memory

    reuse_freed_memory()
    metrics, ratio = (
        dict.fromkeys(arguments.metrics or benchmark.METRICS),
        arguments.downsample_ratio,
    )
    for name in metrics.keys() - benchmark.METRICS:
        known = ", ".join(benchmark.METRICS)
        raise MattekdError(
            f"--metrics: '{name}' is none of {known}.{suggestion(name, benchmark.METRICS)}"
        )
    if ratio is not None and not 0 < ratio <= 1:
        raise MattekdError("--downsample-ratio must be above 0 and at most 1.")
    predictors = {
        str(path): load_predictor(path, arguments.device) for path in arguments.checkpoint or ()
    }
    results = {
        name: benchmark.score_model(predictor, arguments.true_dir, list(metrics), ratio)
        for name, predictor in predictors.items()
    }
    if arguments.pred_dir:
        results[str(arguments.pred_dir)] = benchmark.score_folder(
            arguments.pred_dir, arguments.true_dir, list(metrics)
        )
    log.info("%s", reports.table(results))
    for path, write in (
        (arguments.json, reports.write_json),
        (arguments.csv, reports.write_csv),
        (arguments.worst, reports.write_worst),
    ):
        if path is not None:
            write(path, results)
