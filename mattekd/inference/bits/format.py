"""The `.bits` file: folding a trained network into it, and reading it. See docs/bits.md."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from mattekd.errors import MattekdError, first_line, listing
from mattekd.inference.bits.program import Layer
from mattekd.model import MattingNetwork
from mattekd.model.blocks.binary import centre
from mattekd.model.blocks.layers import BinaryConv2d, LastReLU, Shift
from mattekd.model.blocks.ops import IMAGENET_MEAN, IMAGENET_STD
from mattekd.model.blocks.refiners import DeepGuidedFilter

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FORMAT = "mattekd bits"
_LARGEST_FILE = 256 << 20
Layers = dict[str, Layer]


@torch.no_grad()
def fold(network: MattingNetwork) -> Layers:
    """Return each convolution with its shifts, BatchNorm and activation folded into it."""
    if network.variant != "bimobilenet":
        raise MattekdError(f"Only bimobilenet packs into bits, and this is a {network.variant}.")
    if not network.is_published:
        raise MattekdError("bimobilenet packs into bits at its published widths only.")
    stem, *blocks = network.backbone.blocks()
    layers = {
        "stem": _fold_stem(list(stem.children())),
        "project": _fold([*network.project_mat.children()]),
    }
    for number, block in enumerate(blocks, 1):
        parts = dict(block.named_children())
        wide = ("move11", "binary_3x3", "bn1", "move12", "prelu1", "move13")
        layers[f"block{number}.wide"] = _fold([parts[name] for name in wide])
        branches = [_fold([parts["move21"], parts[conv], parts[bn]]) for conv, bn in block.branches]  # type: ignore[union-attr]
        joined = {key: np.concatenate([b[key] for b in branches]) for key in branches[0]}
        joined["threshold"] = branches[0]["threshold"]
        layers[f"block{number}.narrow"] = _absorb(
            joined, [parts[n] for n in ("move22", "prelu2", "move23")]
        )
    for path, unit in network.named_modules():
        if path.startswith(("aspp.", "decoder.", "refiner.")) and isinstance(unit, nn.Sequential):
            for number, modules in enumerate(_by_convolution(unit)):
                layers[f"{path.removeprefix('decoder.')}.{number}"] = _fold(modules)
    if isinstance(network.refiner, DeepGuidedFilter):
        layers["refiner.box"] = {"weights": _array(network.refiner.box_filter.weight)}
    if zeros := [
        name for name, layer in layers.items() if not layer.get("threshold", np.ones(1)).all()
    ]:
        log.warning(
            "A shift is exactly 0 in %s. Where its input is 0 too, the sign is −1 here and 0 in "
            "PyTorch.",
            listing(zeros, limit=4),
        )
    return layers


def encode(layers: Layers) -> bytes:
    arrays = {f"{name}:{key}": a for name, layer in layers.items() for key, a in layer.items()}
    about = {"format": _FORMAT, "version": str(FORMAT_VERSION), "sha256": _digest(arrays)}
    return safetensors.numpy.save(arrays, about)


def read_bits(path: Path) -> Layers:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata()
        if header["format"] != _FORMAT:
            raise ValueError
        if int(header["version"]) > FORMAT_VERSION:
            raise MattekdError(
                f"{path} has format {header['version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade mattekd."
            )
        arrays = safetensors.numpy.load(path.read_bytes())
        if _digest(arrays) != header["sha256"]:
            raise ValueError
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise MattekdError(f"{path} is damaged, or is not a .bits file.") from error
    layers: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        layers.setdefault(name.partition(":")[0], {})[name.partition(":")[2]] = array
    # The kernels trust the shapes, so they must be the network's own.
    if _shapes(layers) != _expected_shapes("refiner.box" in layers):
        raise MattekdError(f"{path} does not hold the layers of bimobilenet.")
    return dict(layers)


def _shapes(layers: Mapping[str, Layer]) -> dict[tuple[str, str], tuple]:
    return {(n, k): (a.shape, a.dtype) for n, layer in layers.items() for k, a in layer.items()}


def _expected_shapes(refines: bool) -> dict[tuple[str, str], tuple]:
    network = MattingNetwork(
        "bimobilenet", "deep_guided_filter" if refines else "fast_guided_filter"
    )
    for module in network.modules():
        if isinstance(module, Shift):
            nn.init.ones_(module.bias)
    return _shapes(fold(network))


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    parts = (name.encode() + arrays[name].tobytes() for name in sorted(arrays))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _by_convolution(unit: nn.Sequential) -> Iterator[list[nn.Module]]:
    modules = list(unit)
    # A binary convolution begins two modules earlier, with its shift.
    starts = [
        n - 2 * isinstance(m, BinaryConv2d)
        for n, m in enumerate(modules)
        if isinstance(m, nn.Conv2d)
    ]
    return (modules[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))


def _fold_stem(modules: Sequence[nn.Module]) -> Layer:
    """Fold the normalisation in too. A normalised 0 is the mean, so that pads the image."""
    layer, mean = dict(_fold(modules)), np.array(IMAGENET_MEAN, "f")
    layer["weights"] = layer["weights"] / np.array(IMAGENET_STD, "f")
    layer["offset"] = layer["offset"] - layer["scale"] * (layer["weights"] * mean).sum((1, 2, 3))
    return layer | {"padding": mean}


def _fold(modules: Sequence[nn.Module]) -> Layer:
    place, conv = next((n, m) for n, m in enumerate(modules) if isinstance(m, nn.Conv2d))
    bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
    layer = {"scale": np.ones(conv.out_channels, "f"), "offset": _array(bias)}
    if isinstance(conv, BinaryConv2d):
        centred = _array(centre(conv.weight).movedim(1, -1))
        layer["threshold"] = -_array(modules[0].get_parameter("bias")).ravel()
        layer["bits"] = np.packbits(centred > 0, axis=3, bitorder="little")
        layer["scale"] = abs(centred).mean((1, 2, 3))
    else:
        layer["weights"] = _array(conv.weight.movedim(1, -1))
    return _absorb(layer, modules[place + 1 :])


def _absorb(layer: dict[str, np.ndarray], modules: Sequence[nn.Module]) -> Layer:
    for module in modules:
        if isinstance(module, nn.BatchNorm2d):
            assert module.running_mean is not None
            assert module.running_var is not None
            gain = _array(module.weight / (module.running_var + module.eps).sqrt())
            centred = layer["offset"] - _array(module.running_mean)
            layer |= {
                "scale": layer["scale"] * gain,
                "offset": centred * gain + _array(module.bias),
            }
        elif isinstance(module, Shift) and "slope" in layer:
            layer["after"] = _array(module.bias).ravel()
        elif isinstance(module, Shift):
            layer["offset"] = layer["offset"] + _array(module.bias).ravel()
        elif isinstance(module, nn.PReLU):
            layer["slope"] = _array(module.weight)
        elif isinstance(module, nn.ReLU | LastReLU):
            layer["slope"] = np.zeros_like(layer["scale"])
    return layer


def _array(values: Tensor) -> np.ndarray:
    return values.detach().float().contiguous().numpy()
