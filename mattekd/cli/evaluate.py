"""`mattekd evaluate`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import DEVICE_HELP, RATIO_HELP, AddCommand
from mattekd.errors import MattekdError, suggestion

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    about = "Score saved predictions, or networks, against true mattes."
    evaluate = add("evaluate", about, _run)
    flag, scored = evaluate.add_argument, evaluate.add_mutually_exclusive_group(required=True)
    scored.add_argument(
        "--pred-dir",
        type=Path,
        metavar="FOLDER",
        help="Score the predictions in this folder. They are laid out and named like the true "
        "mattes, with or without the pha/ folders.",
    )
    scored.add_argument(
        "--checkpoint",
        type=Path,
        nargs="+",
        action="extend",
        metavar="MODEL",
        help="Run these networks on the test set's pictures, and score them. Each is a weights "
        "file, a training checkpoint or an exported file.",
    )
    flag(
        "--true-dir",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="Read the true mattes from this test set: clips such as <subset>/<clip>/pha/, with "
        "com/ beside it for --checkpoint, or a published set as it was downloaded.",
    )
    flag(
        "--input-type",
        choices=("auto", "frames", "photos"),
        default="auto",
        help="Take each folder of pictures as the frames of one clip, or as unrelated "
        "photographs. By default the set's layout and the pictures decide.",
    )
    flag(
        "--metrics",
        nargs="+",
        metavar="NAME",
        help="Compute only these of pha_mad, pha_mse, pha_grad, pha_conn, pha_dtssd, fgr_mad and "
        "fgr_mse. By default all are computed.",
    )
    flag("--json", type=Path, metavar="FILE", help="Write each metric's mean to this JSON file.")
    flag(
        "--csv",
        type=Path,
        metavar="FILE",
        help="Write a row of scores for each clip or photograph to this CSV file.",
    )
    flag(
        "--worst",
        type=Path,
        metavar="PNG",
        help="Draw the six worst-scored frames, each with its error, in this picture.",
    )
    flag(
        "--num-workers",
        type=int,
        metavar="N",
        help="Score this many clips of --pred-dir at once. The default is one for each core.",
    )
    flag("--downsample-ratio", type=float, help=RATIO_HELP)
    flag("--device", help=DEVICE_HELP)


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.evaluation import benchmark, reports
    from mattekd.evaluation.scoring import METRICS
    from mattekd.inference.loading import load_predictor
    from mattekd.memory import reuse_freed_memory

    reuse_freed_memory()
    metrics = list(dict.fromkeys(arguments.metrics or METRICS))
    ratio, workers = arguments.downsample_ratio, arguments.num_workers
    for name in metrics:
        if name not in METRICS:
            known = ", ".join(METRICS)
            raise MattekdError(
                f"--metrics: '{name}' is none of {known}.{suggestion(name, METRICS)}"
            )
    if ratio is not None and not 0 < ratio <= 1:
        raise MattekdError("--downsample-ratio must be above 0 and at most 1.")
    if workers is not None and workers < 0:
        raise MattekdError("--num-workers must be at least 0.")
    models = arguments.checkpoint or []
    _check_outputs(arguments)
    predictors = {str(path): load_predictor(path, arguments.device) for path in models}
    truth = benchmark.open_truth(arguments.true_dir, metrics, bool(models), arguments.input_type)
    results = {
        name: benchmark.score_model(predictor, truth, metrics, ratio)
        for name, predictor in predictors.items()
    }
    if pred_dir := arguments.pred_dir:
        results[str(pred_dir)] = benchmark.score_folder(pred_dir, truth, metrics, workers)
    log.info("%s", reports.table(results))
    for path, write in (
        (arguments.json, reports.write_json),
        (arguments.csv, reports.write_csv),
        (arguments.worst, reports.write_worst),
    ):
        if path is not None:
            write(path, results)


def _check_outputs(arguments: argparse.Namespace) -> None:
    from mattekd.evaluation.folders import files_in
    from mattekd.storage.atomic import picture_format
    from mattekd.storage.outputs import check_outputs

    outputs = {"--json": arguments.json, "--csv": arguments.csv, "--worst": arguments.worst}
    inputs = {"--checkpoint": arguments.checkpoint}
    if any(path and path.exists() for path in outputs.values()):
        inputs["--true-dir"] = files_in(arguments.true_dir)
        inputs["--pred-dir"] = arguments.pred_dir and files_in(arguments.pred_dir)
    check_outputs(outputs, inputs)
    if arguments.worst:
        picture_format(arguments.worst)
