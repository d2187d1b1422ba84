"""`mattekd evaluate`."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, get_args

from mattekd.config.sections import Section
from mattekd.config.values import File, Folder, UserPath, Whole, argument
from mattekd.errors import MattekdError
from mattekd.inference.options import Device, Ratio
from mattekd.memory import reuse_freed_memory, uncollected

log = logging.getLogger(__name__)

_Metric = Literal["pha_mad", "pha_mse", "pha_grad", "pha_conn", "pha_dtssd", "fgr_mad", "fgr_mse"]


class Options(Section):
    """Score saved predictions, or networks, against true mattes."""

    pred_dir: Folder | None = None
    """Score the predictions in this folder. They are laid out and named like the true mattes, with
    or without the pha/ folders."""
    checkpoint: Annotated[
        tuple[UserPath, ...], argument(nargs="+", action="extend", metavar="MODEL")
    ] = ()
    """Run these networks on the test set's pictures, and score them. Each is a weights file, a
    training checkpoint or an exported file."""
    true_dir: Folder
    """Read the true mattes from this test set: clips such as <subset>/<clip>/pha/, with com/ beside
    it for --checkpoint, or a published set as it was downloaded."""
    input_type: Literal["auto", "frames", "photos"] = "auto"
    """Take each folder of pictures as the frames of one clip, or as unrelated photographs. With
    auto, the set's layout and the pictures decide."""
    metrics: Annotated[tuple[_Metric, ...], argument(nargs="+", metavar="NAME")] = get_args(_Metric)
    """Compute only these metrics."""
    json: File | None = None
    """Write each metric's mean to this JSON file."""
    csv: File | None = None
    """Write a row of scores for each clip or photograph to this CSV file."""
    worst: File | None = None
    """Draw the six worst-scored frames, each with its error, in this picture."""
    num_workers: Whole | None = None
    """Score this many clips of --pred-dir at once. The default is one for each core."""
    downsample_ratio: Ratio = None
    device: Device = None


def run(options: Options) -> None:
    if bool(options.pred_dir) == bool(options.checkpoint):
        raise MattekdError("Give either --pred-dir or --checkpoint.")
    with uncollected():
        from mattekd.evaluation import benchmark, reports
        from mattekd.inference.loading import load_predictor

    reuse_freed_memory()
    metrics, models = list(dict.fromkeys(options.metrics)), options.checkpoint
    _check_outputs(options)
    predictors = {str(path): load_predictor(path, options.device) for path in models}
    truth = benchmark.open_truth(options.true_dir, metrics, bool(models), options.input_type)
    results = {
        name: benchmark.score_model(predictor, truth, metrics, options.downsample_ratio)
        for name, predictor in predictors.items()
    }
    if folder := options.pred_dir:
        results[str(folder)] = benchmark.score_folder(folder, truth, metrics, options.num_workers)
    log.info("%s", reports.table(results))
    for path, write in (
        (options.json, reports.write_json),
        (options.csv, reports.write_csv),
        (options.worst, reports.write_worst),
    ):
        if path is not None:
            write(path, results)


def _check_outputs(options: Options) -> None:
    from mattekd.evaluation.folders import files_in
    from mattekd.storage.atomic import picture_format
    from mattekd.storage.outputs import check_outputs

    outputs = {"--json": options.json, "--csv": options.csv, "--worst": options.worst}
    inputs: dict[str, Iterable[Path] | None] = {"--checkpoint": options.checkpoint}
    if any(path and path.exists() for path in outputs.values()):
        inputs["--true-dir"] = files_in(options.true_dir)
        inputs["--pred-dir"] = files_in(options.pred_dir) if options.pred_dir else None
    check_outputs(outputs, inputs)
    if options.worst:
        picture_format(options.worst)
