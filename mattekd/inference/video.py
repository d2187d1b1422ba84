"""`mattekd infer`: files in, matted files out."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from mattekd.errors import MattekdError, blaming, listing
from mattekd.inference.backdrops import GREEN, Backdrop
from mattekd.inference.destinations import (
    Destination,
    default_output,
    destination,
    outputs_for_each,
)
from mattekd.inference.keyframes import Corrector, Matted, check_keyframes
from mattekd.inference.loading import load_predictor
from mattekd.inference.pipeline import (
    behind,
    in_background,
    in_chunks,
    sharing_threads,
)
from mattekd.inference.predictors import (
    DeferredMatte,
    Predictor,
    TorchPredictor,
    to_bytes,
    to_floats,
)
from mattekd.inference.sources import find_sources
from mattekd.media.images import MOST_PIXELS, Size
from mattekd.media.readers import Reader, TimedFrame
from mattekd.media.writers import CONTAINERS, Writer
from mattekd.memory import release_freed_memory
from mattekd.model.keyframes.fusion import load_fusion
from mattekd.paths import user_path
from mattekd.ratios import require_enough_pixels
from mattekd.storage.outputs import check_outputs

log = logging.getLogger(__name__)

File = str | PathLike[str]

_INPUT_TYPES = ("auto", "frames", "photos", "videos")
_LONGEST_CHUNK = 1024
_CHUNKS_BETWEEN_RELEASES = 25


def matte_video(
    checkpoint: File,
    input_source: File,
    *,
    output_composition: File | None = None,
    output_alpha: File | None = None,
    output_foreground: File | None = None,
    output_type: str | None = None,
    output_video_mbps: float | None = None,
    background: File | None = None,
    downsample_ratio: float | None = None,
    input_resize: tuple[int, int] | None = None,
    input_type: str = "auto",
    frame_rate: float | str = 30,
    seq_chunk: int = 1,
    device: str | None = None,
    variant: str | None = None,
    keyframes: Mapping[int, File] | None = None,
    keyframe_reach: int = 30,
    fusion_checkpoint: File | None = None,
    num_workers: int = 0,
    progress: bool = True,
    precision: str = "fp32",
) -> list[Path]:
    """Matte a video, a picture or a folder of either, and return the paths written.

    docs/inference.md describes the arguments. `num_workers` is RobustVideoMatting's, and has no
    effect, since decoding always has a thread of its own.
    """
    _check(output_type, input_type, downsample_ratio, seq_chunk, output_video_mbps, input_resize)
    root, weights = user_path(input_source), user_path(checkpoint)
    named = {
        "composition": output_composition,
        "alpha": output_alpha,
        "foreground": output_foreground,
    }
    outputs = {layer: user_path(path) for layer, path in named.items() if path is not None}
    if background is not None and outputs and "composition" not in outputs:
        raise MattekdError("--background needs --output-composition.")
    size = input_resize and (input_resize[0], input_resize[1])
    planner = _Planner(size, _rate(frame_rate), input_type, output_type)
    clips, failed = planner.plan(root, outputs)
    corrections = {number: user_path(path) for number, path in (keyframes or {}).items()}
    if corrections and len(clips) > 1:
        raise MattekdError("--keyframe corrects one clip, not a folder of several.")

    fusion = None if fusion_checkpoint is None else user_path(fusion_checkpoint)
    backdrop_files = [] if background is None else Backdrop(str(background), clips[0].source).files
    planned = {file for files in _files_written(clips).values() for file in files}
    for source, destinations in clips:
        destinations[:] = [each.with_left_over(source, planned) for each in destinations]
    check_outputs(
        _files_written(clips),
        {
            "--input-source": [*failed, *(file for clip in clips for file in clip.source.files())],
            "--checkpoint": weights,
            "--background": backdrop_files,
            "--keyframe": corrections.values(),
            "--fusion-checkpoint": fusion,
        },
    )
    for clip in clips:
        for each in clip.destinations:
            each.check_namesakes(clip.source, is_named=each.path in outputs.values())
    with blaming("--checkpoint: "):
        predictor = load_predictor(weights, device, variant, precision)
    if "foreground" in outputs and not predictor.has_foreground:
        raise MattekdError(f"--output-foreground: {weights} was exported with --outputs alpha.")
    corrector = _corrector(
        predictor, clips[0].source, corrections, keyframe_reach, downsample_ratio, fusion
    )

    pipeline = _Pipeline(predictor, corrector, downsample_ratio, seq_chunk, output_video_mbps)
    written = []
    with tqdm(total=sum(c.source.length for c in clips), unit="frame", disable=not progress) as bar:
        for clip in clips:
            try:
                pipeline.run(clip, _backdrop(background, clip), bar)
            except MattekdError as error:
                if len(clips) == 1 and not failed:
                    raise
                log.warning("%s is left out. %s", clip.source.path, error)
                failed.append(clip.source.path)
            else:
                written += [each.path for each in clip.destinations]
                failed += clip.source.left_out
    if failed:
        raise MattekdError(f"All was matted but {listing(failed)}.")
    return list(dict.fromkeys(written))


class _Clip(NamedTuple):
    source: Reader
    destinations: list[Destination]


@dataclass(frozen=True)
class _Planner:
    size: Size | None
    rate: Fraction
    input_type: str
    output_type: str | None

    def plan(self, root: Path, outputs: Mapping[str, Path]) -> tuple[list[_Clip], list[Path]]:
        """Return what to matte, and those files of a folder that cannot be read."""
        folders = outputs or {"composition": default_output(root, as_folder=True)}
        with blaming("--input-source: "):
            sources, failed = find_sources(
                root, self.size, self.rate, self.input_type, folders.values()
            )
        if root.is_dir():
            log.info(
                "Matting %d clip(s) and %d photograph(s). --input-type overrules which is which.",
                sum(source.related for source in sources),
                sum(source.length for source in sources if not source.related),
            )
        first, *others = sorted(sources, key=lambda source: source.path != root)
        wants_video = any(path.suffix.lower() in CONTAINERS for path in outputs.values())
        if first.path == root and (not others or (first.related and wants_video)):
            if others:
                files = [file for source in others for file in source.files()]
                log.warning("A video takes one clip, so not %s.", listing(files, limit=3))
            return [self._alone(first, outputs)], failed
        videos = [source.path for source in sources if source.related and source.path != root]
        own = outputs_for_each(root, videos, folders, self.output_type)
        clips = []
        for source in sources:
            if source.related and source.path != root:
                paths, form = own[source.path], self.output_type
            else:
                place, form = source.path.relative_to(root), "png_sequence"
                paths = {layer: folder / place for layer, folder in folders.items()}
            clips.append(_Clip(source, [destination(*o, source, form) for o in paths.items()]))
        return clips, failed

    def _alone(self, source: Reader, outputs: Mapping[str, Path]) -> _Clip:
        if not outputs:
            path, related = source.path, source.related
            as_folder = self.output_type == "png_sequence" or (path.is_dir() and not related)
            outputs = {
                "composition": default_output(path, as_folder, ".mp4" if related else ".png")
            }
        return _Clip(source, [destination(*o, source, self.output_type) for o in outputs.items()])


@dataclass(frozen=True)
class _Pipeline:
    """Decoding, the network, its refiner and encoding, each on a thread of its own."""

    predictor: Predictor
    corrector: Corrector | None
    ratio: float | None
    chunk: int
    mbps: float | None

    def run(self, clip: _Clip, backdrop: Backdrop | None, bar: tqdm) -> None:
        source = clip.source
        self.predictor.reset()
        with ExitStack() as cleanup:
            writers = {d.layer: d.open(source, self.mbps, cleanup) for d in clip.destinations}
            if _refining_is_half_the_work(self.predictor, source, self.ratio):
                cleanup.enter_context(sharing_threads(2))
            chunks = in_background(in_chunks(source.frames(), self.chunk if source.related else 1))
            begun = in_background(_begin(self.predictor, chunks, self.ratio, source))
            cleanup.enter_context(closing(chunks))
            cleanup.enter_context(closing(begun))
            matted = ((frames, *finish()) for frames, finish in begun)
            results = self.corrector(matted) if self.corrector else matted
            with behind() as later:
                for number, result in enumerate(results, 1):
                    for layer, writer in writers.items():
                        later(_write, writer, _render(layer, result, backdrop))
                    bar.update(len(result[0]))
                    if number % _CHUNKS_BETWEEN_RELEASES == 0:
                        release_freed_memory()
            for writer in writers.values():
                writer.finish()


def _corrector(
    predictor: Predictor,
    source: Reader,
    keyframes: Mapping[int, Path],
    reach: int,
    ratio: float | None,
    fusion_checkpoint: Path | None,
) -> Corrector | None:
    if not keyframes:
        if fusion_checkpoint is not None:
            raise MattekdError("--fusion-checkpoint needs a --keyframe.")
        return None
    if not isinstance(predictor, TorchPredictor):
        raise MattekdError("--keyframe reads the network's features: give weights, not an export.")
    if reach < 0:
        raise MattekdError("--keyframe-reach must be at least 0.")
    check_keyframes(keyframes, source)
    fusion = None
    if fusion_checkpoint is not None:
        with blaming("--fusion-checkpoint: "):
            fusion = load_fusion(fusion_checkpoint).to(predictor.device)
    return Corrector(predictor.network, keyframes, reach, ratio, fusion)


def _refining_is_half_the_work(predictor: Predictor, source: Reader, ratio: float | None) -> bool:
    if not (
        isinstance(predictor, TorchPredictor)
        and predictor.device.type == "cpu"
        and source.length > 1
    ):
        return False
    return (ratio or predictor.default_ratio(source.size)) <= 1 / 3


def _begin(
    predictor: Predictor, chunks: Iterable[list[TimedFrame]], ratio: float | None, source: Reader
) -> Iterator[tuple[list[TimedFrame], DeferredMatte]]:
    for frames in chunks:
        size = frames[0].pixels.shape[1], frames[0].pixels.shape[0]
        try:
            require_enough_pixels(size, ratio or predictor.default_ratio(size))
        except MattekdError as error:
            source.leave_out(frames[0].name, error)
            continue
        if not source.related:
            predictor.reset()
        src = to_floats([frame.pixels for frame in frames], predictor.device)
        yield frames, predictor.begin(src, ratio)


@torch.inference_mode()
def _render(output: str, matted: Matted, backdrop: Backdrop | None) -> list[TimedFrame]:
    frames, fgr, pha = matted
    if output != "composition":
        clip = pha if output == "alpha" else fgr
    elif backdrop is None:
        levels = (255 * pha).round()  # A pixel that is written as hidden must not keep the scene.
        clip = torch.cat([fgr * (levels > 0), levels / 255], dim=1)
    else:
        scenes = [backdrop.at(f.time, (fgr.shape[3], fgr.shape[2])) for f in frames]
        clip = to_floats(scenes, fgr.device).lerp(fgr, pha)
    results = zip(frames, to_bytes(clip), to_bytes(pha), strict=True)
    return [frame._replace(pixels=pixels, alpha=alpha) for frame, pixels, alpha in results]


def _write(writer: Writer, frames: list[TimedFrame]) -> None:
    for frame in frames:
        writer.write(frame)


def _backdrop(background: File | None, clip: _Clip) -> Backdrop | None:
    """Return None for real alpha, which is the default wherever the format has it."""
    if background is not None:
        return Backdrop(str(background), clip.source)
    opaque = any(d.layer == "composition" and not d.holds_alpha for d in clip.destinations)
    return Backdrop(GREEN, clip.source) if opaque else None


def _files_written(clips: list[_Clip]) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for clip in clips:
        for each in clip.destinations:
            files.setdefault(f"--output-{each.layer}", []).extend(each.files(clip.source))
    return files


def _rate(frame_rate: float | str) -> Fraction:
    try:
        rate = Fraction(str(frame_rate))
    except (ValueError, ZeroDivisionError):
        rate = Fraction(0)
    if not 0 < rate <= 1000:
        raise MattekdError(f"--frame-rate must be a rate like 25 or 24000/1001, not {frame_rate}.")
    return rate.limit_denominator(1001)


def _check(
    output_type: str | None,
    input_type: str,
    ratio: float | None,
    chunk: int,
    mbps: float | None,
    size: tuple[int, int] | None,
) -> None:
    for holds, message in (
        (output_type in (None, "video", "png_sequence"), "--output-type is video or png_sequence"),
        (input_type in _INPUT_TYPES, "--input-type is auto, frames, photos or videos"),
        (ratio is None or 0 < ratio <= 1, "--downsample-ratio must be above 0 and at most 1"),
        (1 <= chunk <= _LONGEST_CHUNK, f"--seq-chunk must be from 1 to {_LONGEST_CHUNK}"),
        (mbps is None or 0.001 <= mbps <= 2000, "--output-video-mbps must be from 0.001 to 2000"),
        (
            size is None or (len(size) == 2 and min(size) > 0),
            "--input-resize is a width and a height",
        ),
        (
            size is None or math.prod(size) <= MOST_PIXELS,
            f"--input-resize may ask for at most {MOST_PIXELS // 10**6} million pixels",
        ),
    ):
        if not holds:
            raise MattekdError(f"{message}.")
