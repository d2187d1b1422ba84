"""`mattekd infer`: files in, matted files out."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import cv2
from tqdm import tqdm

from mattekd.errors import MattekdError, blaming, listing
from mattekd.inference.backdrops import GREEN, Backdrop
from mattekd.inference.band import Matte, composite
from mattekd.inference.destinations import (
    Destination,
    default_output,
    destination,
    outputs_for_each,
)
from mattekd.inference.loading import load_predictor
from mattekd.inference.options import InferOptions
from mattekd.inference.pipeline import behind, in_background, in_chunks
from mattekd.inference.predictors import DeferredMattes, Predictor
from mattekd.inference.sources import find_sources
from mattekd.media.images import MOST_PIXELS
from mattekd.media.readers import Reader, TimedFrame
from mattekd.media.writers import CONTAINERS
from mattekd.memory import release_freed_memory
from mattekd.paths import user_path
from mattekd.ratios import require_enough_pixels
from mattekd.storage.outputs import check_outputs

log = logging.getLogger(__name__)

File = str | PathLike[str]
Matted = tuple[TimedFrame, Matte]
Corrector = Callable[[Iterable[Matted]], Iterator[Matted]]

_FRAMES_BETWEEN_RELEASES = 100


def matte_video(checkpoint: File, input_source: File, **flags: Any) -> list[Path]:
    """Matte a video, a picture or a folder of either, and return the paths written.

    The arguments are the flags of `mattekd infer`, which docs/inference.md describes.
    """
    options = InferOptions(
        checkpoint=user_path(checkpoint), input_source=user_path(input_source), **flags
    )
    weights, outputs, background = options.checkpoint, options.outputs, options.background
    if background is not None and outputs and "composition" not in outputs:
        raise MattekdError("--background needs --output-composition.")
    if math.prod(options.input_resize or ()) > MOST_PIXELS:
        raise MattekdError(
            f"--input-resize may ask for at most {MOST_PIXELS // 10**6} million pixels."
        )
    clips, failed = _plan(options)
    corrections = options.keyframes or {}
    if corrections and len(clips) > 1:
        raise MattekdError("--keyframe corrects one clip, not a folder of several.")

    backdrop_files = [] if background is None else Backdrop(background, clips[0].source).files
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
            "--fusion-checkpoint": options.fusion_checkpoint,
        },
    )
    for clip in clips:
        for each in clip.destinations:
            each.check_namesakes(clip.source, is_named=each.path in outputs.values())
    with blaming("--checkpoint: "):
        predictor = load_predictor(weights, options.device, options.variant, options.precision)
    if "foreground" in outputs and not predictor.has_foreground:
        raise MattekdError(f"--output-foreground: {weights} was exported with --outputs alpha.")
    corrector: Corrector = iter
    if corrections or options.fusion_checkpoint:
        from mattekd.inference.keyframes import corrector_for  # It loads torch.

        corrector = corrector_for(predictor, clips[0].source, options)
    written = []
    total = sum(clip.source.length for clip in clips)
    with tqdm(total=total, unit="frame", disable=not options.progress) as bar:
        for clip in clips:
            try:
                _matte_clip(clip, predictor, corrector, options, bar)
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


# So that help() and editors show each argument with its default.
matte_video.__signature__ = inspect.signature(InferOptions).replace(  # type: ignore[attr-defined]
    return_annotation=list[Path]
)


class _Clip(NamedTuple):
    source: Reader
    destinations: list[Destination]


def _plan(options: InferOptions) -> tuple[list[_Clip], list[Path]]:
    """Return what to matte, and those files of a folder that cannot be read."""
    root, outputs, output_type = options.input_source, options.outputs, options.output_type
    size, rate = options.input_resize, options.rate
    folders = outputs or {"composition": default_output(root, as_folder=True)}
    with blaming("--input-source: "):
        sources, failed = find_sources(root, size, rate, options.input_type, folders.values())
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
        return [_alone(first, outputs, output_type)], failed
    videos = [source.path for source in sources if source.related and source.path != root]
    own = outputs_for_each(root, videos, folders, output_type)
    clips = []
    for source in sources:
        if source.related and source.path != root:
            paths, form = own[source.path], output_type
        else:
            place, form = source.path.relative_to(root), "png_sequence"
            paths = {layer: folder / place for layer, folder in folders.items()}
        clips.append(_Clip(source, [destination(*o, source, form) for o in paths.items()]))
    return clips, failed


def _alone(source: Reader, outputs: Mapping[str, Path], output_type: str | None) -> _Clip:
    if not outputs:
        path, related = source.path, source.related
        as_folder = output_type == "png_sequence" or (path.is_dir() and not related)
        outputs = {"composition": default_output(path, as_folder, ".mp4" if related else ".png")}
    return _Clip(source, [destination(*o, source, output_type) for o in outputs.items()])


def _matte_clip(
    clip: _Clip, predictor: Predictor, corrector: Corrector, options: InferOptions, bar: tqdm
) -> None:
    """Decode, run the network, refine and encode, each on a thread of its own."""
    source, ratio, mbps = clip.source, options.downsample_ratio, options.output_video_mbps
    backdrop, chunk = _backdrop(options.background, clip), options.seq_chunk
    predictor.reset()
    with ExitStack() as cleanup:
        writers = {d.layer: d.open(source, mbps, cleanup) for d in clip.destinations}
        chunks = in_background(in_chunks(source.frames(), chunk if source.related else 1))
        begun = in_background(_begin(predictor, chunks, ratio, source))
        cleanup.enter_context(closing(chunks))
        cleanup.enter_context(closing(begun))
        matted = (pair for frames, finish in begun for pair in zip(frames, finish(), strict=True))
        with behind() as later:
            for number, result in enumerate(corrector(matted), 1):
                for layer, writer in writers.items():
                    later(writer.write, _render(layer, result, backdrop))
                bar.update()
                if number % _FRAMES_BETWEEN_RELEASES == 0:
                    release_freed_memory()
        for writer in writers.values():
            writer.finish()


def _begin(
    predictor: Predictor, chunks: Iterable[list[TimedFrame]], ratio: float | None, source: Reader
) -> Iterator[tuple[list[TimedFrame], DeferredMattes]]:
    for frames in chunks:
        size = frames[0].pixels.shape[1], frames[0].pixels.shape[0]
        try:
            require_enough_pixels(size, ratio or predictor.default_ratio(size))
        except MattekdError as error:
            source.leave_out(frames[0].name, error)
            continue
        if not source.related:
            predictor.reset()
        yield frames, predictor.begin([frame.pixels for frame in frames], ratio)


def _render(output: str, matted: Matted, backdrop: Backdrop | None) -> TimedFrame:
    frame, (fgr, pha) = matted
    if output != "composition":
        pixels = pha[..., None] if output == "alpha" else fgr
    elif backdrop is None:  # A pixel that is written as hidden must not keep the scene.
        pixels = cv2.merge([cv2.copyTo(fgr, pha), pha])
    else:
        pixels = composite((fgr, pha), backdrop.at(frame.time, (fgr.shape[1], fgr.shape[0])))
    return frame._replace(pixels=pixels, alpha=pha[..., None])


def _backdrop(background: str | None, clip: _Clip) -> Backdrop | None:
    """Return None for real alpha, which is the default wherever the format has it."""
    if background is not None:
        return Backdrop(background, clip.source)
    opaque = any(d.layer == "composition" and not d.holds_alpha for d in clip.destinations)
    return Backdrop(GREEN, clip.source) if opaque else None


def _files_written(clips: list[_Clip]) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for clip in clips:
        for each in clip.destinations:
            files.setdefault(f"--output-{each.layer}", []).extend(each.files(clip.source))
    return files
