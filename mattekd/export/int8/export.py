"""Calibrating, writing and checking an 8-bit ONNX file."""

import logging
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from mattekd.errors import MattekdError
from mattekd.export.int8.footage import Clip, read_footage
from mattekd.export.int8.graph import quantize
from mattekd.export.int8.rounding import round_weights
from mattekd.inference.in_torch import TorchPredictor, to_floats
from mattekd.inference.predictors import ExportPredictor
from mattekd.inference.runners import OnnxModel
from mattekd.media.footage import Excerpt
from mattekd.media.images import Size
from mattekd.model.network import Network
from mattekd.storage import atomic

log = logging.getLogger(__name__)

_ALLOWED = 0.05


def export_int8(
    network: Network,
    serialize: Callable[[Network], bytes],
    footage: Excerpt,
    target: Path,
    size: Size | None,
    ratio: float | None,
) -> float:
    """Return the mean difference of the alpha, on clips that the calibration did not see."""
    calibrating, checking = read_footage(footage, size)
    log.info("Calibrating on %d frames.", sum(map(len, calibrating)))
    rounded, layers, observed = round_weights(network, calibrating, ratio)
    content = serialize(rounded)
    session = OnnxModel(target, threads=1, content=content)
    first = session.first_states()
    feeds = (
        session.feed(to_floats([frame]).numpy(), states or first, None)
        for frame, states in observed
    )
    content = quantize(content, layers, feeds)

    ours = ExportPredictor(OnnxModel(target, threads=torch.get_num_threads(), content=content))
    theirs = TorchPredictor(network)
    error = statistics.fmean(
        statistics.fmean(_differences(ours, theirs, clip, ratio)) for clip in checking
    )
    if not error <= _ALLOWED:
        raise MattekdError(
            f"In 8 bits the alpha differs from PyTorch's by {1000 * error:.0f} MAD on the footage, "
            f"where {1000 * _ALLOWED:.0f} is allowed, so it was not written. Try fp16."
        )
    with atomic.staged(target) as partial:
        partial.write_bytes(content)
    return error


def _differences(
    ours: ExportPredictor, theirs: TorchPredictor, clip: Clip, ratio: float | None
) -> Iterator[float]:
    ours.reset()
    theirs.reset()
    for frame in clip:
        src = to_floats([frame])
        yield (ours(src, None)[1] - theirs(src, ratio)[1]).abs().mean().item()
