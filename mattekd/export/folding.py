"""Folding a binary network into the layers that a `.bits` file holds."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mattekd.errors import MattekdError, listing
from mattekd.model.architectures import PACKED_VARIANTS, architecture_of
from mattekd.model.blocks.binary import centre
from mattekd.model.blocks.layers import BinaryConv2d, LastReLU, Shift
from mattekd.model.blocks.ops import IMAGENET_MEAN, IMAGENET_STD
from mattekd.model.blocks.refiners import DeepGuidedFilter
from mattekd.model.network import MattingNetwork, Network

log = logging.getLogger(__name__)

Layer = Mapping[str, np.ndarray]
"""A convolution with all that is folded into it."""
Layers = dict[str, Layer]


@torch.no_grad()
def fold(network: Network) -> Layers:
    """Return each convolution with its shifts, BatchNorm and activation folded into it."""
    if not isinstance(network, MattingNetwork) or network.variant not in PACKED_VARIANTS:
        raise MattekdError(
            f"Only {' and '.join(PACKED_VARIANTS)} pack into bits, and this is a {network.variant}."
        )
    if network.quantize or network.widths != architecture_of(network.variant).all_widths({}):
        raise MattekdError(f"{network.variant} packs at its default widths only, and not rounded.")
    stem, *blocks = network.backbone.blocks()
    layers = {
        "stem": _fold_stem(list(stem.children())),
        "project": _fold([*network.project_mat.children()]),
    }
    for number, block in enumerate(blocks, 1):
        layers |= _fold_block(f"block{number}", block)
    for path, unit in network.named_modules():
        if path.startswith(("aspp.", "decoder.", "refiner.")) and isinstance(unit, nn.Sequential):
            for number, modules in enumerate(_by_convolution(unit)):
                layers[f"{path.removeprefix('decoder.')}.{number}"] = _fold(modules)
    for name, stage in network.decoder.named_children():
        if hasattr(stage, "block"):  # The residual decoder's.
            layers |= _fold_block(f"{name}.block", stage.get_submodule("block"))
            layers[f"{name}.change"] = _fold([stage.get_submodule("gru.change")])
        if hasattr(stage, "skip"):
            layers[f"{name}.skip.0"] = _absorb(
                dict(layers[f"{name}.skip.0"]), [stage.get_submodule("prelu")]
            )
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


def _fold_block(name: str, block: nn.Module) -> Layers:
    parts = dict(block.named_children())
    wide = ("move11", "binary_3x3", "bn1", "move12", "prelu1", "move13")
    branches = [_fold([parts["move21"], parts[conv], parts[bn]]) for conv, bn in block.branches]  # type: ignore[union-attr]
    joined = {key: np.concatenate([b[key] for b in branches]) for key in branches[0]}
    joined["threshold"] = branches[0]["threshold"]
    return {
        f"{name}.wide": _fold([parts[n] for n in wide]),
        f"{name}.narrow": _absorb(joined, [parts[n] for n in ("move22", "prelu2", "move23")]),
    }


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
