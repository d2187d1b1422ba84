"""Writing a `.bits` file, and matting with one."""

from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from mattekd.inference.bits.format import encode, fold, read_bits
from mattekd.inference.bits.native import load_kernels
from mattekd.inference.bits.network import Network, Refiner, as_tensor
from mattekd.inference.export.agreement import check_agreement
from mattekd.inference.predictors import Predictor, load_for_use
from mattekd.model.blocks.ops import rescale
from mattekd.model.blocks.refiners import FastGuidedFilter
from mattekd.model.network import foreground_and_alpha
from mattekd.paths import user_path
from mattekd.storage import atomic
from mattekd.storage.outputs import check_outputs


class BitsPredictor(Predictor):
    def __init__(self, path: Path, instruction_set: str | None = None) -> None:
        self._layers, self._kernels = read_bits(path), load_kernels(instruction_set)
        self._network: Network | None = None

    def reset(self) -> None:
        if self._network is not None:
            self._network.reset()

    @torch.inference_mode()
    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        ratio = ratio or self.default_ratio((src.shape[3], src.shape[2]))
        results = torch.empty(len(src), 4, *src.shape[2:])
        for frame, result in zip(src.split(1), results.split(1), strict=True):
            base = frame if ratio == 1 else rescale(frame, ratio)
            network = self._network_for(base.shape[2:])
            network.planes[:] = base[0].numpy()
            network.run()
            if ratio == 1:
                result[0] = torch.from_numpy(network.result)
            else:
                maps = as_tensor(network.output).contiguous(), as_tensor(network.hidden)
                torch.cat(
                    foreground_and_alpha(self._refiner(frame, base, *maps), frame), 1, out=result
                )
        return results[:, :3], results[:, 3:]

    def _network_for(self, size: torch.Size) -> Network:
        if self._network is None or self._network.planes.shape[1:] != size:
            self._network = Network(self._layers, self._kernels, size)
            self._refiner: torch.nn.Module = FastGuidedFilter()
            if "refiner.box" in self._layers:
                self._refiner = Refiner(self._layers, self._kernels, self._network.hidden)
        return self._network


def export_bits(checkpoint: str | PathLike[str], output: str | PathLike[str]) -> float:
    """Write a packed `bimobilenet`, once it has matched PyTorch. Return the error found."""
    source, target = user_path(checkpoint), user_path(output)
    is_export = target.suffix.lower() == ".bits"
    check_outputs({"--output": target}, {"--checkpoint": source}, writes_weights=is_export)
    network = load_for_use(source)
    content = encode(fold(network))
    with atomic.staged(target) as partial:
        partial.write_bytes(content)
        return check_agreement(network, BitsPredictor(partial))
