"""`mattekd evaluate`: the published benchmark's scores, for folders or for models."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from mattekd.cores import usable_cores
from mattekd.errors import MattekdError, blaming, listing
from mattekd.evaluation.folders import Layers, ScoredFolder, find_predictions, find_truth
from mattekd.evaluation.scoring import BadFrame, ClipScorer, Result
from mattekd.inference.in_torch import sharing_threads
from mattekd.inference.predictors import Predictor
from mattekd.media.images import require_size
from mattekd.media.sheets import tile
from mattekd.ratios import require_enough_pixels

log = logging.getLogger(__name__)

_Predict = Callable[[Layers], Layers]
"""Takes the truth of each frame of a clip in turn, and returns the prediction."""


def open_truth(
    true_dir: Path, metrics: Sequence[str], for_models: bool, input_type: str = "auto"
) -> ScoredFolder:
    """Find the truth, and say how it will be scored."""
    roles = ["img", "fgr"] if for_models else _colour_roles(metrics)
    truth = find_truth(true_dir, roles, input_type)
    if for_models and (lacking := truth.lacking("img")):
        if len(lacking) < len(truth.series) or truth.lacking("fgr"):
            raise MattekdError(
                f"{true_dir / lacking[0]} has no com/ or image/, the input for a checkpoint."
            )
        log.warning(
            "%s has foregrounds but no whole pictures, so they are put on plain grey. That is "
            "easier than any published test: `mattekd compose` puts them on real backgrounds.",
            true_dir,
        )
    photographs = sum(map(truth.is_photograph, truth.clips))
    log.info(
        "Scoring %d clip(s) and %d photograph(s). --input-type overrules which is which.",
        *(len(truth.clips) - photographs, photographs),
    )
    if photographs and "pha_dtssd" in metrics:
        log.info("pha_dtssd is left out for photographs, which have no frame before.")
    _report_lacking_foregrounds(truth, metrics)
    return truth


def score_folder(
    pred_dir: Path, truth: ScoredFolder, metrics: Sequence[str], workers: int | None = None
) -> Result:
    has_foregrounds = len(truth.lacking("fgr")) < len(truth.series)
    roles = _colour_roles(metrics) if has_foregrounds else []
    predictions = find_predictions(pred_dir, truth, roles)
    if roles:
        _report_lacking_foregrounds(predictions, metrics)

    def begin(clip: str) -> _Predict:
        frames = predictions.read(clip, roles)

        def predict(true: Layers) -> Layers:
            pred = next(frames)[1]
            (height, width), (true_height, true_width) = (x["pha"].shape[:2] for x in (pred, true))
            require_size(f"its matte in {pred_dir}", (width, height), (true_width, true_height))
            return pred

        return predict

    threads = min((usable_cores() if workers is None else workers) or 1, len(truth.clips))
    with sharing_threads(threads):
        return _score_all(truth, roles, begin, metrics, threads)


def score_model(
    predictor: Predictor, truth: ScoredFolder, metrics: Sequence[str], ratio: float | None
) -> Result:
    def predict(true: Layers) -> Layers:
        size = true["img"].shape[1], true["img"].shape[0]
        require_enough_pixels(size, ratio or predictor.default_ratio(size))
        fgr, pha = predictor.matte(true["img"], ratio)
        return {"fgr": fgr, "pha": pha[..., None]}

    def begin(_clip: str) -> _Predict:
        predictor.reset()
        return predict

    return _score_all(truth, ["img", *_colour_roles(metrics)], begin, metrics, 1)


def _colour_roles(metrics: Sequence[str]) -> list[str]:
    return ["fgr"] if any(metric.startswith("fgr") for metric in metrics) else []


def _report_lacking_foregrounds(folder: ScoredFolder, metrics: Sequence[str]) -> None:
    if _colour_roles(metrics) and (lacking := folder.lacking("fgr")):
        where = "" if len(lacking) == len(folder.series) else f" for {listing(lacking)}"
        log.warning("%s has no fgr/%s, so those foregrounds are not scored.", folder.root, where)


def _score_all(
    truth: ScoredFolder,
    roles: Sequence[str],
    begin: Callable[[str], _Predict],
    metrics: Sequence[str],
    threads: int,
) -> Result:
    """Leave out a clip whose truth cannot be read. A bad prediction is an error."""
    result, pool, ended = Result(), ThreadPoolExecutor(threads), threading.Event()
    problems = list[str]()

    def score(clip: str) -> ClipScorer | None:
        scorer = ClipScorer(clip, metrics, truth.is_photograph(clip))
        frames, predict = truth.read(clip, roles), begin(clip)
        while not ended.is_set():
            try:
                frame, true = next(frames)
            except StopIteration:
                scorer.worst = _as_tiles(scorer.worst)
                return scorer
            except MattekdError as error:
                problems.append(f"{clip} is left out. {error}")
                break
            frame = "" if truth.is_photograph(clip) else frame
            with blaming(f"{truth.root / clip / frame}: "):
                scorer.add(frame, true, predict(true))
        return None

    try:
        scorers = tqdm(pool.map(score, truth.clips), total=len(truth.clips), disable=None)
        for scorer in filter(None, scorers):
            result.add(scorer)
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
    if not result.clips:
        raise MattekdError(f"Nothing in {truth.root} can be scored. {problems[0]}")
    for problem in problems:
        log.warning("%s", problem)
    if not result.means():
        raise MattekdError(f"None of --metrics {' '.join(metrics)} applies to these files.")
    return result


def _as_tiles(frame: BadFrame) -> BadFrame:
    """Shrink what is kept, since finished clips may wait in great number for a long one."""
    true, pred = ({role: tile(p) for role, p in each.items()} for each in (frame.true, frame.pred))
    return frame._replace(true=true, pred=pred)
