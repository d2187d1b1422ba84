"""The time that networks take for a frame, on one thread, measured so that they compare."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch

from mattekd.console import silenced
from mattekd.dataset.sources import synthetic
from mattekd.export.bits import encode
from mattekd.export.folding import fold
from mattekd.export.onnx import serialize_onnx
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.in_torch import sharing_threads
from mattekd.inference.predictors import ExportPredictor, Predictor
from mattekd.inference.runners import OnnxModel
from mattekd.media.images import Size
from mattekd.model.network import Network

ROUNDS = 9

Case = tuple[Predictor, float | None]
"""A predictor and its ratio. None is the predictor's default."""


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch and OpenCV to one thread."""
    before = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with sharing_threads(torch.get_num_threads()):
            yield
    finally:
        cv2.setNumThreads(before)


def onnx_predictor(network: Network) -> ExportPredictor:
    """Return a network in eval mode as ONNX Runtime runs its export, on one thread."""
    content = serialize_onnx(network)
    return ExportPredictor(OnnxModel(Path(network.variant), threads=1, content=content))


def bits_predictor(network: Network) -> Predictor:
    """Return a binary network as the 1-bit kernels run it. It need not have been trained.

    Its file is gone once it is open, so the predictor cannot be copied.
    """
    with TemporaryDirectory(prefix="mattekd-") as folder, silenced():
        (file := Path(folder, "network.bits")).write_bytes(
            encode(fold(network), None, network.variant)
        )
        return ExportPredictor(BitsModel(file))


def frame_times(
    cases: Sequence[Case], size: Size, rounds: int = ROUNDS, picture: np.ndarray | None = None
) -> list[float]:
    """Return each case's milliseconds from an 8-bit frame to 8-bit results.

    They depend on how much of the `picture` is edge, and only those of one call compare.

    A machine's speed can double within seconds, so every round runs every case, and a case's
    time is its median share of a round, times the median round. Exports must have been opened
    with one thread, since only this thread's time counts. Cases may share a predictor.
    """
    src = synthetic.example_clip(size, 1)[0] if picture is None else cv2.resize(picture, size)
    with one_thread():
        table = [[_time(case, src) for case in cases] for _ in range(rounds)]
    typical = statistics.median(map(sum, table))
    shares = ([each / sum(row) for each in row] for row in table)
    return [typical * statistics.median(column) for column in zip(*shares, strict=True)]


def _time(case: Case, src: np.ndarray) -> float:
    predictor, ratio = case
    predictor.reset()
    predictor.matte(src, ratio)  # The first frame has no states, and meets cold caches.
    start = time.thread_time()
    predictor.matte(src, ratio)
    elapsed = time.thread_time() - start
    predictor.reset()
    return 1000 * elapsed
