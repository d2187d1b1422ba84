"""Writing a `.bits` file, and matting tensors with one."""

from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mattekd.inference.bits.format import encode, fold
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.export.agreement import check_agreement
from mattekd.inference.predictors import Predictor, load_for_use
from mattekd.media.images import Size
from mattekd.paths import user_path
from mattekd.storage import atomic
from mattekd.storage.outputs import check_outputs


class BitsPredictor(Predictor):
    def __init__(self, path: Path) -> None:
        self._path, self._model = path, BitsModel(path)

    def __copy__(self) -> "BitsPredictor":
        """The library keeps the states, so a copy needs a model of its own."""
        return BitsPredictor(self._path)

    def default_ratio(self, size: Size) -> float:
        return self._model.default_ratio(size)

    def reset(self) -> None:
        self._model.reset()

    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        self._model.set_threads(torch.get_num_threads())
        frames = [self._model.matte_floats(frame, ratio) for frame in src.numpy()]
        results = torch.from_numpy(np.stack(frames) if len(frames) > 1 else frames[0][None])
        return results[:, :3], results[:, 3:]


def export_bits(checkpoint: str | PathLike[str], output: str | PathLike[str]) -> float:
    """Write a packed binary network, once it has matched PyTorch. Return the error found."""
    source, target = user_path(checkpoint), user_path(output)
    is_export = target.suffix.lower() == ".bits"
    check_outputs({"--output": target}, {"--checkpoint": source}, writes_weights=is_export)
    network = load_for_use(source)
    content = encode(fold(network), network.frame_size, network.variant)
    with atomic.staged(target) as partial:
        partial.write_bytes(content)
        return check_agreement(network, BitsPredictor(partial))
