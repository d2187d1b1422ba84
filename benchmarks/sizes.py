"""Error against file size, of exports and of Google Meet's segmenter. It needs matplotlib."""

import argparse
import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
import onnxruntime
from matplotlib.figure import Figure

from mattekd.evaluation.folders import Layers, find_truth
from mattekd.evaluation.scoring import ClipScorer
from mattekd.export.timing import frame_times
from mattekd.inference.band import Matte
from mattekd.inference.loading import load_predictor
from mattekd.inference.predictors import DeferredMattes, Predictor
from mattekd.inference.runners import matte_resized
from mattekd.media.footage import Footage, Piece
from mattekd.media.readers import resized
from mattekd.ratios import scaled
from mattekd.storage.digests import digest_of_file, digest_of_text

SIZE, MOST_FRAMES = (512, 288), 16
Scores = dict[str, dict[str, float]]
"""By metric and set."""


class Meet(Predictor):
    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file, options)

    def reset(self) -> None:
        """It has no states."""

    def begin(self, frames: Sequence[np.ndarray], ratio: float | None) -> DeferredMattes:
        return lambda: [matte_resized(self._matte, frame, (256, 144)) for frame in frames]

    def _matte(self, frame: np.ndarray) -> Matte:
        feed = {self._session.get_inputs()[0].name: frame[None] / np.float32(255)}
        room, person = self._session.run(None, feed)[0][0].transpose(2, 0, 1)  # They are logits.
        return frame, cv2.convertScaleAbs(1 + np.tanh((person - room) / 2), alpha=127.5)


def fitted(picture: np.ndarray) -> np.ndarray:
    size = picture.shape[1], picture.shape[0]
    return np.atleast_3d(resized(picture, scaled(size, max(SIZE) / max(size))))


def true_clips(folder: Path) -> Iterator[list[Layers]]:
    truth = find_truth(folder, ["img"], "auto")
    for clip in truth.clips:
        frames = (layers for _, layers in truth.read(clip, ["img"]))
        yield [{role: fitted(each[role]) for role in ("img", "pha")} for each in frames]


def footage_clips(folder: Path, teacher: Predictor | None) -> Iterator[list[Layers]]:
    """The true matte is the teacher's or, with none, empty."""
    footage = Footage(folder)
    for clip, length in enumerate(footage.lengths):
        piece = Piece(clip, range(min(length, MOST_FRAMES)))
        frames = [fitted(frame) for frame in footage.read(piece, footage.size(clip))]
        mattes = alphas(teacher, frames) if teacher else [0 * frame[..., :1] for frame in frames]
        yield [{"img": img, "pha": pha} for img, pha in zip(frames, mattes, strict=True)]


def alphas(predictor: Predictor, frames: list[np.ndarray]) -> list[np.ndarray]:
    predictor.reset()
    return [predictor.matte(frame, None)[1][..., None] for frame in frames]


def score(predictor: Predictor, sets: dict[str, list[list[Layers]]]) -> Scores:
    """Each clip or photograph counts once."""
    scores: Scores = {"pha_mad": {}, "pha_dtssd": {}}
    for name, clips in sets.items():
        scorers = [ClipScorer(name, list(scores), len(clip) == 1) for clip in clips]
        for scorer, clip in zip(scorers, clips, strict=True):
            for true, pha in zip(clip, alphas(predictor, [x["img"] for x in clip]), strict=True):
                scorer.add("", true, {"pha": pha})
        for metric in scorers[0].scores:
            scores[metric][name] = fmean(fmean(each.scores[metric]) for each in scorers)
    return scores


def draw(points: dict[str, tuple[float, float, float]], file: Path) -> None:
    """A point has its megabytes, its error and its milliseconds."""
    figure = Figure((6.4, 3.9), layout="constrained")
    axes = figure.subplots()
    for name, (megabytes, error, milliseconds) in points.items():
        axes.plot(megabytes, error, "o", label=f"{name}: {milliseconds:.3g} ms")
    axes.set(xscale="log", xlabel="file size (MB)", ylim=0, ylabel="mean MAD against true mattes")
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8, 16], map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=3, loc="outside lower center", fontsize="small")
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="NAME=FILE", help="The teacher comes first.")
    parser.add_argument("--meet", type=Path, required=True, help="Its segmenter, as ONNX.")
    parser.add_argument("--test", type=Path, nargs="+", required=True, help="With true mattes.")
    parser.add_argument("--footage", type=Path, required=True, help="Scored against the teacher.")
    parser.add_argument("--empty", type=Path, required=True, help="Pictures that show nobody.")
    parser.add_argument("--output", type=Path, required=True, help="Scores there are kept.")
    given = parser.parse_args()
    files = {name: Path(file) for name, file in (each.split("=", 1) for each in given.models)}
    predictors = {name: load_predictor(file, threads=1) for name, file in files.items()}
    files["Meet"], predictors["Meet"] = given.meet, Meet(given.meet)

    @cache
    def sets() -> dict[str, list[list[Layers]]]:
        found = {folder.name: true_clips(folder) for folder in given.test}
        found[given.footage.name] = footage_clips(given.footage, next(iter(predictors.values())))
        found[given.empty.name] = footage_clips(given.empty, None)
        return {name: list(clips) for name, clips in found.items()}

    folders = [str(each.resolve()) for each in (*given.test, given.footage, given.empty)]
    digests = {name: digest_of_file(file) for name, file in files.items()}
    setting = digest_of_text(folders, next(iter(digests.values())))
    given.output.mkdir(parents=True, exist_ok=True)
    times, points = frame_times([(each, None) for each in predictors.values()], SIZE), {}
    for (name, predictor), milliseconds in zip(predictors.items(), times, strict=True):
        if not (kept := given.output / f"{setting}-{digests[name]}.json").exists():
            kept.write_text(json.dumps(score(predictor, sets())))
        scores, megabytes = json.loads(kept.read_text()), files[name].stat().st_size / 1e6
        print(f"{name}: {megabytes:.3f} MB, {milliseconds:.1f} ms")
        for metric, by_set in scores.items():
            print(f"  {metric}:", ", ".join(f"{key} {x:.2f}" for key, x in by_set.items()))
        error = fmean(scores["pha_mad"][folder.name] for folder in given.test)
        points[name] = megabytes, error, milliseconds
    draw(points, given.output / "error-against-size.svg")


if __name__ == "__main__":
    main()
