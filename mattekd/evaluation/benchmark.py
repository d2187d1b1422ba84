"""`mattekd evaluate`: the published benchmark's scores, for folders or for models."""

import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mattekd import evaluation
from mattekd.dataset.sources import index
from mattekd.errors import MattekdError
from mattekd.inference.pipeline import sharing_threads
from mattekd.inference.predictors import Predictor, to_bytes, to_floats
from mattekd.media.images import read_image
from mattekd.media.mattes import MatteReader

METRICS = ("pha_mad", "pha_mse", "pha_grad", "pha_conn", "pha_dtssd", "fgr_mad", "fgr_mse")
WORST_FRAMES = 6
_TILE_HEIGHT = 180

Layers = dict[str, np.ndarray]
"""One frame's `pha`, and its `fgr` and `com` where they are needed and there."""


class BadFrame(NamedTuple):
    mad: float
    name: str
    pictures: list[np.ndarray]
    """The input if there is one, the truth and the prediction."""


@dataclass
class Result:
    """The scores of one set of predictions."""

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


def known_mean(values: Iterable[float]) -> float:
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan


def find_clips(root: Path) -> dict[str, dict[str, dict[str, Path]]]:
    """Return files by clip, layer and frame name. A clip is any folder that has a `pha/`."""
    if not root.is_dir():
        raise MattekdError(f"{root} is not a folder.")
    clips: dict[str, dict[str, dict[str, Path]]] = {}
    for name, (file,) in index.list_clips(root, stills=True).items():
        *parents, layer, frame = ["", *name.split("/")] if "/" in name else ["", "", name]
        if layer.lower() in ("pha", "fgr", "com") and index.is_image(file):
            layers = clips.setdefault("/".join(parents[1:]) or ".", {})
            layers.setdefault(layer.lower(), {})[frame] = root / file
    if not (found := {name: layers for name, layers in clips.items() if "pha" in layers}):
        raise MattekdError(f"{root} holds no clips like <subset>/<clip>/pha/<frame>.png.")
    return found


def score_folder(pred_dir: Path, true_dir: Path, metrics: Sequence[str]) -> Result:
    truth, predictions = find_clips(true_dir), find_clips(pred_dir)
    names = index.partners(true_dir, truth, pred_dir, predictions)

    def clip(name: str) -> Iterator[tuple[str, Layers, Layers]]:
        true, pred = truth[name], predictions[names[name]]
        wanted = [
            "pha",
            *(["fgr"] if _needs_fgr(metrics) and "fgr" in true and "fgr" in pred else []),
        ]
        for frame, *files in _aligned(
            true, *((side, layer) for side in (true, pred) for layer in wanted)
        ):
            loaded = _read(files, wanted * 2)
            yield (
                frame,
                dict(zip(wanted, loaded, strict=False)),
                dict(zip(wanted, loaded[len(wanted) :], strict=True)),
            )

    threads = min(os.cpu_count() or 1, len(truth))
    with sharing_threads(threads):
        return _score_all(truth, clip, metrics, threads)


def score_model(
    predictor: Predictor, true_dir: Path, metrics: Sequence[str], ratio: float | None
) -> Result:
    truth = find_clips(true_dir)
    if lacking := [name for name, layers in truth.items() if "com" not in layers]:
        raise MattekdError(f"{true_dir / lacking[0]} has no com/, the input for a checkpoint.")

    def clip(name: str) -> Iterator[tuple[str, Layers, Layers]]:
        wanted = ["pha", "com", *(["fgr"] if _needs_fgr(metrics) and "fgr" in truth[name] else [])]
        predictor.reset()
        for frame, *files in _aligned(truth[name], *((truth[name], layer) for layer in wanted)):
            true = dict(zip(wanted, _read(files, wanted), strict=True))
            outputs = predictor(to_floats([true["com"]], predictor.device), ratio)
            yield (
                frame,
                true,
                {k: to_bytes(v)[0] for k, v in zip(("fgr", "pha"), outputs, strict=True)},
            )

    return _score_all(truth, clip, metrics, 1)


def _needs_fgr(metrics: Sequence[str]) -> bool:
    return any(metric.startswith("fgr") for metric in metrics)


def _aligned(
    truth: dict[str, dict[str, Path]], *layers: tuple[dict[str, dict[str, Path]], str]
) -> Iterator[tuple]:
    """Yield each true frame's name with its file in each layer."""
    frames, columns = truth["pha"], []
    for clip, layer in layers:
        folders = (next(iter(files.values())).parent for files in (frames, clip[layer]))
        matched = index.partners(next(folders), frames, next(folders), clip[layer])
        columns.append([clip[layer][name] for name in matched.values()])
    return zip(frames, *columns, strict=True)


def _read(files: Sequence[Path], layers: Sequence[str]) -> list[np.ndarray]:
    pictures: list[np.ndarray] = []
    for file, layer in zip(files, layers, strict=True):
        size = (pictures[0].shape[1], pictures[0].shape[0]) if pictures else None
        pixels = read_image(file, "stored" if layer == "pha" else "RGB", size)
        reader = MatteReader([pixels], ones=not pictures)
        pictures.append(reader(pixels, file) if layer == "pha" else pixels)
    return pictures


def _score_all(
    names: Iterable[str],
    clip: Callable[[str], Iterator[tuple[str, Layers, Layers]]],
    metrics: Sequence[str],
    threads: int,
) -> Result:
    result, names = Result(), list(names)
    pool = ThreadPoolExecutor(threads)
    try:
        scored = pool.map(lambda name: _score_clip(name, clip(name), metrics), names)
        for name, (scores, worst) in zip(
            names, tqdm(scored, total=len(names), disable=None), strict=True
        ):
            result.clips[name] = scores
            result.worst = heapq.nlargest(WORST_FRAMES, [*result.worst, worst], lambda f: f.mad)
    finally:
        pool.shutdown(cancel_futures=True)
    return result


def _score_clip(
    name: str, frames: Iterable[tuple[str, Layers, Layers]], metrics: Sequence[str]
) -> tuple[dict[str, list[float]], BadFrame]:
    scores: dict[str, list[float]] = {}
    worst, before = BadFrame(-1, "", []), None
    for frame, true, pred in frames:
        mattes = _floats(pred["pha"]), _floats(true["pha"])
        if before is not None and before[0].shape != mattes[0].shape:
            raise MattekdError(f"The frames of {name} change size at {frame}.")
        for metric in metrics:
            if metric == "pha_dtssd":
                pairs = (torch.cat(pair) for pair in zip(before or mattes, mattes, strict=True))
                value = evaluation.pha_dtssd(*pairs)[-1]
            elif metric.startswith("pha"):
                value = getattr(evaluation, metric)(*mattes)
            elif "fgr" in true:
                value = getattr(evaluation, metric)(
                    _floats(pred["fgr"]), _floats(true["fgr"]), mattes[1]
                )
            else:
                continue
            scores.setdefault(metric, []).append(value.item())
        if (mad := evaluation.pha_mad(*mattes).item()) > worst.mad:
            shown = [true[layer] for layer in ("com", "pha") if layer in true] + [pred["pha"]]
            worst = BadFrame(mad, f"{name}/{frame}", [_tile(picture) for picture in shown])
        before = mattes
    return scores, worst


def _floats(picture: np.ndarray) -> Tensor:
    return torch.from_numpy(picture.astype(np.float32)).div_(255).movedim(-1, 0)[None]


def _tile(picture: np.ndarray) -> np.ndarray:
    size = max(picture.shape[1] * _TILE_HEIGHT // picture.shape[0], 1), _TILE_HEIGHT
    small = np.atleast_3d(cv2.resize(picture, size, interpolation=cv2.INTER_AREA))
    return np.broadcast_to(small, (*small.shape[:2], 3))
