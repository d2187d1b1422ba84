"""Time `MattingStream` on camera-sized frames, and compare its alpha with that of every pixel."""

import argparse
import statistics
import time
from fractions import Fraction
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from mattekd.inference import MattingStream
from mattekd.inference.band import planes_to_bytes, to_planes
from mattekd.inference.runners import OnnxModel
from mattekd.inference.sources import open_source

SIZES = (512, 288), (1280, 720), (1920, 1080), (3840, 2160)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", type=Path, required=True, help="An ONNX file.")
    parser.add_argument("--video", type=Path, required=True, help="One that shows a person.")
    parser.add_argument("--frames", type=int, default=30)
    given = parser.parse_args()
    cv2.setNumThreads(1)
    streams = {size: MattingStream(given.student, threads=1) for size in SIZES}
    dense = {size: OnnxModel(given.student, threads=1) for size in SIZES}
    rows: dict[tuple[int, int], list[tuple[float, float, float]]] = {size: [] for size in SIZES}
    for timed in islice(open_source(given.video, None, Fraction(30)).frames(), given.frames):
        for size in SIZES:  # In turns, since the machine's speed changes.
            frame = cv2.resize(timed.pixels, size, interpolation=cv2.INTER_CUBIC)
            start = time.thread_time()
            _, whole = map(planes_to_bytes, dense[size].matte_floats(to_planes(frame), None))
            middle = time.thread_time()
            _, alpha = streams[size].matte(frame)
            times = 1000 * (time.thread_time() - middle), 1000 * (middle - start)
            rows[size].append((*times, np.mean(cv2.absdiff(alpha, whole)) / 0.255))
    print("| frame | ms | times the first | ms for every pixel | MAD between the two |")
    first = statistics.median(row[0] for row in rows[SIZES[0]])
    for (width, height), own in rows.items():
        band, every, mad = map(statistics.median, zip(*own, strict=True))
        print(f"| {width} × {height} | {band:.1f} | {band / first:.2f} | {every:.1f} | {mad:.2f} |")


if __name__ == "__main__":
    main()
