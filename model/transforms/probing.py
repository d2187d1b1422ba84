"""Watching what a network's convolutions read and write, at a bounded number of places."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.blocks.layers import DilatedDepthwise, FloatConv2d
from mattekd.model.network import MattingNetwork

AT_ONCE = 4
"""Clips in one call of a network. More would only take memory."""
_MOST_PLACES = 60_000
_PLAIN = (nn.Conv2d, FloatConv2d, DilatedDepthwise)


def convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    return {path: each for path, each in network.named_modules() if isinstance(each, nn.Conv2d)}


def output_sizes(network: MattingNetwork, frame: Tensor, ratio: float) -> dict[str, Any]:
    """Of the convolutions that `patches` can follow: the plain ones that run once for a frame."""
    sizes = defaultdict[str, list[Any]](list)
    plain = [
        path
        for path, layer in convolutions(network).items()
        if type(layer) in _PLAIN and layer.padding_mode == "zeros" and type(layer.padding) is tuple
    ]
    with watching(network, plain, lambda path, _, output: sizes[path].append(output.shape[2:])):
        network.predict(frame, downsample_ratio=ratio)
    return {path: each[0] for path, each in sizes.items() if len(each) == 1}


def sampled(layer: nn.Conv2d, maps: Tensor, frames: int) -> Tensor:
    """Turn (N, C, H, W, …) into (N, C, places, …), for fitting `layer` to so many frames in all."""
    height, width = maps.shape[2:4]
    most = _MOST_PLACES // (1 if layer.groups == 1 else 16)  # A group has few weights.
    places = torch.arange(0, height * width, frames * height * width // most | 1)
    return maps[:, :, places // width, places % width]


def patches(layer: nn.Conv2d, x: Tensor, frames: int) -> Tensor:
    """Return what a convolution reads for its sampled outputs, as (groups, inputs, places)."""
    geometry = zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)
    rows, columns = map(int, layer.padding)
    windows = F.pad(x, (columns, columns, rows, rows)) if rows or columns else x
    for dim, (size, gap, stride) in enumerate(geometry, start=2):
        windows = windows.unfold(dim, (size - 1) * gap + 1, stride)[..., ::gap]
    read = sampled(layer, windows, frames).permute(1, 3, 4, 0, 2)
    return read.reshape(layer.groups, layer.weight[0].numel(), -1)


@contextmanager
def watching(
    network: nn.Module, paths: Iterable[str], watch: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    def hook(path: str, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        watch(path, inputs[0], output)

    with ExitStack() as hooks:
        for path in paths:
            layer = network.get_submodule(path)
            hooks.enter_context(layer.register_forward_hook(partial(hook, path)))
        yield
