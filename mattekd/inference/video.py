"""`mattekd infer`: files in, matted files out."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from fractions import Fraction
from os import PathLike
from pathlib import Path

import torch
from tqdm import tqdm

from mattekd.errors import MattekdError, blaming
from mattekd.inference.backdrops import GREEN, Backdrop
from mattekd.inference.keyframes import Corrector, Matted, check_keyframes
from mattekd.inference.loading import load_predictor
from mattekd.inference.pipeline import (
    behind,
    in_background,
    in_chunks,
    release_freed_memory,
    sharing_threads,
)
from mattekd.inference.predictors import (
    Predictor,
    Rest,
    TorchPredictor,
    default_ratio,
    to_bytes,
    to_floats,
)
from mattekd.inference.sinks import CONTAINERS, PICTURES, FolderSink, PictureSink, Sink, VideoSink
from mattekd.inference.sources import Frame, Source, open_source
from mattekd.model.keyframes.fusion import load_fusion

File = str | PathLike[str]

_SMALLEST_SIDE = 16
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
    progress: bool = True,
) -> list[Path]:
    """Matte a video, a folder or a picture, and return the paths written. See docs/inference.md."""
    _check(output_type, input_type, downsample_ratio, seq_chunk, output_video_mbps, input_resize)
    size = input_resize and (input_resize[0], input_resize[1])
    with blaming("--input-source: "):
        source = open_source(Path(input_source).expanduser(), size, _rate(frame_rate), input_type)
    named = {
        "composition": output_composition,
        "alpha": output_alpha,
        "foreground": output_foreground,
    }
    outputs = {name: Path(path).expanduser() for name, path in named.items() if path is not None}
    outputs = outputs or {"composition": _default_output(source, output_type)}
    inputs = [source.path, Path(checkpoint), *([Path(background)] if background else [])]
    corrections = {number: Path(path).expanduser() for number, path in (keyframes or {}).items()}
    inputs += corrections.values()
    _refuse_overwriting([path.expanduser() for path in inputs], outputs.values())
    backdrop = _backdrop(background, outputs.get("composition"), source)
    with blaming("--checkpoint: "):
        predictor = load_predictor(Path(checkpoint).expanduser(), device, variant)
    corrector = _corrector(
        predictor, source, corrections, keyframe_reach, downsample_ratio, fusion_checkpoint
    )

    with ExitStack() as cleanup:
        sinks = {
            name: _sink(name, path, source, output_type, output_video_mbps, cleanup)
            for name, path in outputs.items()
        }
        if _refining_is_half_the_work(predictor, source, downsample_ratio):
            cleanup.enter_context(sharing_threads(2))
        chunks = in_background(in_chunks(source.frames(), seq_chunk if source.related else 1))
        begun = in_background(_begin(predictor, chunks, downsample_ratio, source.related))
        cleanup.enter_context(closing(chunks))
        cleanup.enter_context(closing(begun))
        matted = ((frames, *rest()) for frames, rest in begun)
        bar = cleanup.enter_context(tqdm(total=source.length, unit="frame", disable=not progress))
        with behind() as later:
            for number, result in enumerate(corrector(matted) if corrector else matted, 1):
                for name, sink in sinks.items():
                    later(_write, sink, _render(name, result, backdrop))
                bar.update(len(result[0]))
                if number % _CHUNKS_BETWEEN_RELEASES == 0:
                    release_freed_memory()
        for sink in sinks.values():
            sink.finish()
    return list(outputs.values())


def _corrector(
    predictor: Predictor,
    source: Source,
    keyframes: Mapping[int, Path],
    reach: int,
    ratio: float | None,
    fusion_checkpoint: File | None,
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
            fusion = load_fusion(Path(fusion_checkpoint).expanduser()).to(predictor.device)
    return Corrector(predictor.network, keyframes, reach, ratio, fusion)


def _refining_is_half_the_work(predictor: Predictor, source: Source, ratio: float | None) -> bool:
    if not (
        isinstance(predictor, TorchPredictor)
        and predictor.device.type == "cpu"
        and source.length > 1
    ):
        return False
    return (ratio or default_ratio(source.size)) <= 1 / 3


def _begin(
    predictor: Predictor, chunks: Iterable[list[Frame]], ratio: float | None, related: bool
) -> Iterator[tuple[list[Frame], Rest]]:
    for frames in chunks:
        height, width = frames[0].pixels.shape[:2]
        if min(height, width) * (ratio or default_ratio((width, height))) < _SMALLEST_SIDE:
            raise MattekdError(
                f"Frame {frames[0].name} is {width}×{height}, which at this --downsample-ratio "
                f"leaves the network less than {_SMALLEST_SIDE} pixels."
            )
        if not related:
            predictor.reset()
        src = to_floats([frame.pixels for frame in frames], predictor.device)
        yield frames, predictor.begin(src, ratio)


@torch.inference_mode()
def _render(output: str, matted: Matted, backdrop: Backdrop | None) -> list[Frame]:
    frames, fgr, pha = matted
    if output != "composition":
        clip = pha if output == "alpha" else fgr
    elif backdrop is None:
        clip = torch.cat([fgr * (pha > 0), pha], dim=1)  # Or hidden pixels would keep the scene.
    else:
        scenes = [backdrop.at(f.time, (fgr.shape[3], fgr.shape[2])) for f in frames]
        clip = to_floats(scenes, fgr.device).lerp(fgr, pha)
    return [f._replace(pixels=pixels) for f, pixels in zip(frames, to_bytes(clip), strict=True)]


def _write(sink: Sink, frames: list[Frame]) -> None:
    for frame in frames:
        sink.write(frame)


def _sink(
    name: str, path: Path, source: Source, kind: str | None, mbps: float | None, cleanup: ExitStack
) -> Sink:
    suffix, flag = path.suffix.lower(), f"--output-{name}"
    if suffix in CONTAINERS and kind != "png_sequence":
        if not source.related:
            raise MattekdError(f"{flag}: photographs make no video. Name a picture or a folder.")
        return VideoSink(path, source, mbps, name != "alpha", cleanup)
    if suffix in PICTURES and kind != "video":
        if source.length > 1:
            raise MattekdError(f"{flag}: {path} is one picture. Name a folder or a video.")
        return PictureSink(path, cleanup)
    looks_like_file = suffix[1:].isalnum() and not suffix[1:].isdigit() and not path.is_dir()
    if kind == "video" or suffix in CONTAINERS or (kind is None and looks_like_file):
        raise MattekdError(
            f"{flag}: {path} does not fit. A video ends in {', '.join(CONTAINERS)}, and "
            "--output-type png_sequence takes a folder."
        )
    return FolderSink(path, cleanup)


def _backdrop(background: File | None, output: Path | None, source: Source) -> Backdrop | None:
    """Return None for real alpha, which is the default wherever the format has it."""
    if output is None:
        if background is not None:
            raise MattekdError("--background needs --output-composition.")
        return None
    if background is not None:
        return Backdrop(str(background), source.rate)
    suffix = output.suffix.lower()
    has_alpha = (
        CONTAINERS[suffix][2] is not None if suffix in CONTAINERS else PICTURES.get(suffix, True)
    )
    return None if has_alpha else Backdrop(GREEN, source.rate)


def _default_output(source: Source, kind: str | None) -> Path:
    path = source.path.resolve()
    name = f"{path.name if path.is_dir() else path.stem}_matted"
    if kind == "png_sequence" or (not source.related and path.is_dir()):
        return Path(name.replace(".", "_"))
    return Path(f"{name}{'.mp4' if source.related else '.png'}")


def _refuse_overwriting(inputs: list[Path], outputs: Iterable[Path]) -> None:
    taken = [path.resolve() for path in inputs]
    for path in outputs:
        if path.resolve() in taken:
            raise MattekdError(f"{path} is an input or another output, and would be overwritten.")
        taken.append(path.resolve())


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
        (input_type in ("auto", "frames", "photos"), "--input-type is auto, frames or photos"),
        (ratio is None or 0 < ratio <= 1, "--downsample-ratio must be above 0 and at most 1"),
        (chunk >= 1, "--seq-chunk must be at least 1"),
        (mbps is None or 0 < mbps < math.inf, "--output-video-mbps must be above 0"),
        (
            size is None or (len(size) == 2 and min(size) > 0),
            "--input-resize is a width and a height",
        ),
    ):
        if not holds:
            raise MattekdError(f"{message}.")
