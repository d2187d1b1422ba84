"""`mattekd evaluate`: the published benchmark's scores, for folders or for models."""

import heapq
import itertools
import logging
import os
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mattekd import evaluation
from mattekd.errors import MattekdError, blaming, listing
from mattekd.evaluation.folders import Layers, ScoredFolder, find_predictions, find_truth
from mattekd.inference.pipeline import sharing_threads
from mattekd.inference.predictors import Predictor, to_bytes, to_floats
from mattekd.media.images import require_size
from mattekd.media.sheets import tile

log = logging.getLogger(__name__)

METRICS = ("pha_mad", "pha_mse", "pha_grad", "pha_conn", "pha_dtssd", "fgr_mad", "fgr_mse")
WORST_FRAMES = 6
_SMALLEST_SIDE = 2
_PLAIN_BACKGROUND = 128

_Frames = Iterator[tuple[str, Layers, Layers]]
"""Each frame's name, its truth and its prediction."""


class BadFrame(NamedTuple):
    mad: float
    name: str
    pictures: list[np.ndarray]
    """The input if there is one, the truth and the prediction."""


@dataclass
class Result:
    """The scores of one set of predictions. A photograph counts as a clip of one frame."""

    clips: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By clip and metric, a value for each frame. NaN where a frame has no foreground."""
    worst: list[BadFrame] = field(default_factory=list)

    def means(self, subset: str | None = None) -> dict[str, float]:
        """Average over the clips for each frame number, then over those, as the papers do."""
        clips = [c for name, c in self.clips.items() if subset in (None, name.rpartition("/")[0])]
        means = {}
        for metric in (name for name in METRICS if any(name in clip for clip in clips)):
            columns = itertools.zip_longest(*(c.get(metric, []) for c in clips), fillvalue=np.nan)
            means[metric] = known_mean(map(known_mean, columns))
        return means

    def add(self, other: "Result") -> None:
        self.clips |= other.clips
        self.worst = heapq.nlargest(WORST_FRAMES, self.worst + other.worst, lambda f: f.mad)


def known_mean(values: Iterable[float]) -> float:
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan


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
    photographs = sum(len(s.files["pha"]) for s in truth.series.values() if not s.is_clip)
    log.info(
        "Scoring %d clip(s) and %d photograph(s). --input-type overrules which is which.",
        *(sum(each.is_clip for each in truth.series.values()), photographs),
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

    def frames(name: str) -> _Frames:
        pairs = zip(truth.read(name, roles), predictions.read(name, roles), strict=True)
        for (frame, true), (_, pred) in pairs:
            (height, width), (true_height, true_width) = (x["pha"].shape[:2] for x in (pred, true))
            place = f"In {pred_dir}, {posixpath.normpath(f'{name}/{frame}')}"
            require_size(place, (width, height), (true_width, true_height))
            yield frame, true, pred

    wanted = os.cpu_count() if workers is None else workers
    threads = min(wanted or 1, len(truth.series))
    with sharing_threads(threads):
        return _score_all(truth, frames, metrics, threads)


def score_model(
    predictor: Predictor, truth: ScoredFolder, metrics: Sequence[str], ratio: float | None
) -> Result:
    roles = ["fgr"] if truth.lacking("img") else ["img", *_colour_roles(metrics)]

    def frames(name: str) -> _Frames:
        for number, (frame, true) in enumerate(truth.read(name, roles)):
            if number == 0 or not truth.series[name].is_clip:
                predictor.reset()
            if "img" not in true:
                true["img"] = on_plain_grey(true["fgr"], true["pha"])
            with blaming(f"{truth.root / name}, picture {frame}: "):
                fgr, pha = _predict(predictor, true["img"], ratio)
            yield frame, true, {"fgr": to_bytes(fgr)[0], "pha": to_bytes(pha)[0]}

    return _score_all(truth, frames, metrics, 1)


def on_plain_grey(fgr: np.ndarray, pha: np.ndarray) -> np.ndarray:
    """Return a network's input for a set that has foregrounds, but no whole pictures."""
    shown = (fgr - np.float32(_PLAIN_BACKGROUND)) * (pha / 255)
    return (_PLAIN_BACKGROUND + shown).round().astype(np.uint8)


def _predict(
    predictor: Predictor, picture: np.ndarray, ratio: float | None
) -> tuple[Tensor, Tensor]:
    height, width = picture.shape[:2]
    if min(height, width) * (ratio or predictor.default_ratio((width, height))) < _SMALLEST_SIDE:
        raise MattekdError(f"{width}×{height} is too small at this --downsample-ratio.")
    return predictor(to_floats([picture], predictor.device), ratio)


def _colour_roles(metrics: Sequence[str]) -> list[str]:
    return ["fgr"] if any(metric.startswith("fgr") for metric in metrics) else []


def _report_lacking_foregrounds(folder: ScoredFolder, metrics: Sequence[str]) -> None:
    if _colour_roles(metrics) and (lacking := folder.lacking("fgr")):
        where = "" if len(lacking) == len(folder.series) else f" for {listing(lacking)}"
        log.warning("%s has no fgr/%s, so those foregrounds are not scored.", folder.root, where)


def _score_all(
    truth: ScoredFolder, frames: Callable[[str], _Frames], metrics: Sequence[str], threads: int
) -> Result:
    result, pool, ended = Result(), ThreadPoolExecutor(threads), threading.Event()

    def score(name: str) -> Result:
        own = itertools.takewhile(lambda _: not ended.is_set(), frames(name))
        if truth.series[name].is_clip:
            return _score_clip(name, own, metrics)
        photographs, timeless = Result(), [metric for metric in metrics if metric != "pha_dtssd"]
        for frame, true, pred in own:
            path = posixpath.normpath(f"{name}/{frame}")
            photographs.add(_score_clip(path, [("", true, pred)], timeless))
        return photographs

    try:
        for scored in tqdm(pool.map(score, truth.series), total=len(truth.series), disable=None):
            result.add(scored)
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
    if not result.means():
        raise MattekdError(f"None of --metrics {' '.join(metrics)} applies to these files.")
    return result


def _score_clip(
    name: str, frames: Iterable[tuple[str, Layers, Layers]], metrics: Sequence[str]
) -> Result:
    scores: dict[str, list[float]] = {}
    worst, before = BadFrame(-1, "", []), None
    for frame, true, pred in frames:
        mattes = _floats(pred["pha"]), _floats(true["pha"])
        for metric in metrics:
            if metric == "pha_dtssd":
                pairs = (torch.cat(pair) for pair in zip(before or mattes, mattes, strict=True))
                value = evaluation.pha_dtssd(*pairs)[-1]
            elif metric.startswith("pha"):
                value = getattr(evaluation, metric)(*mattes)
            elif "fgr" in true and "fgr" in pred:
                colours = _floats(pred["fgr"]), _floats(true["fgr"])
                value = getattr(evaluation, metric)(*colours, mattes[1])
            else:
                continue
            scores.setdefault(metric, []).append(value.item())
        if (mad := evaluation.pha_mad(*mattes).item()) > worst.mad:
            shown = [true[role] for role in ("img", "pha") if role in true] + [pred["pha"]]
            worst = BadFrame(mad, posixpath.normpath(f"{name}/{frame}"), list(map(tile, shown)))
        before = mattes
    return Result({name: scores}, [worst])


def _floats(picture: np.ndarray) -> Tensor:
    return torch.from_numpy(picture.astype(np.float32)).div_(255).movedim(-1, 0)[None]
