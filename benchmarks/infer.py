"""Time `mattekd infer` on a 1080p clip against its network alone, and its memory at two lengths."""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain, count, islice
from pathlib import Path

import torch

from mattekd.inference import matte_video
from mattekd.inference.predictors import load_predictor, to_floats
from mattekd.inference.sources import open_source
from mattekd.media.writers import VideoWriter
from mattekd.memory import peak_memory, reuse_freed_memory

CPU = torch.device("cpu")


def write_clip(video: Path, path: Path, length: int) -> None:
    source = open_source(video, (1920, 1080), Fraction(30))
    with ExitStack() as cleanup:
        writer = VideoWriter(path, source, None, False, cleanup)
        looped = chain.from_iterable(source.frames() for _ in count())
        for number, frame in enumerate(islice(looped, length)):
            writer.write(frame._replace(time=number / source.rate))
        writer.finish()


def measure(checkpoint: Path, clip: Path, with_files: bool) -> tuple[float, float]:
    """Return the seconds a frame, and the process's peak MiB."""
    reuse_freed_memory()
    source = open_source(clip, None, Fraction(30))
    if with_files:
        start = time.perf_counter()
        matte_video(checkpoint, clip, output_composition=clip.with_stem("out"), progress=False)
    else:
        predictor, src = (
            load_predictor(checkpoint, "cpu"),
            to_floats([next(source.frames()).pixels], CPU),
        )
        predictor(src, None)
        start = time.perf_counter()
        for _ in range(source.length):
            predictor(src, None)
    return (time.perf_counter() - start) / source.length, peak_memory(CPU)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--video", type=Path, required=True)
    parser.add_argument("--frames", type=int, default=50, help="And ten times as many.")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        clips = {n: Path(folder, f"{n}.mp4") for n in (arguments.frames, 10 * arguments.frames)}
        for length, clip in clips.items():
            pool.apply(write_clip, (arguments.video, clip, length))
        for length, clip in clips.items():
            network = arguments.checkpoint, clips[arguments.frames], False
            before, _ = pool.apply(measure, network)
            whole, memory = pool.apply(measure, (arguments.checkpoint, clip, True))
            alone = (before + pool.apply(measure, network)[0]) / 2
            print(
                f"{length} frames: {1000 * whole:.0f} ms each, the network {1000 * alone:.0f}: "
                f"{alone / whole:.0%} of its speed, in {memory:.0f} MiB"
            )


if __name__ == "__main__":
    main()
