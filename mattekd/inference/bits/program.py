"""A list of kernel calls on buffers of fixed sizes, built once and run for every frame."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mattekd.inference.bits import native

Layer = Mapping[str, np.ndarray]
"""A convolution with all that is folded into it. format.py lists its arrays."""

ACTIVATIONS = {"prelu": 0, "sigmoid": 1, "tanh": 2}
_LANES, _BLOCK = 8, 16


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Packed(NamedTuple):
    """The signs of some maps, each of which begins at a whole byte."""

    signs: native.Signs
    widths: list[int]


class Program:
    """Maps are arrays (H, W, C) of float32, from `new_map` or slices of those."""

    def __init__(self, kernels: ctypes.CDLL) -> None:
        self._kernels, self._steps = kernels, list[Callable[[], object]]()
        self._kept: list[np.ndarray] = []

    def run(self, threads: int) -> None:
        self._kernels.set_threads(threads)
        for step in self._steps:
            step()

    def add(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def call(self, kernel: str, *arguments: np.ndarray | c_void_p) -> None:
        """Add a kernel that takes maps, or plain pointers."""
        passed = (byref(_map(a)) if isinstance(a, np.ndarray) else a for a in arguments)
        self.add(partial(getattr(self._kernels, kernel), *passed))

    def new_map(self, size: Sequence[int], channels: int, stride: int | None = None) -> np.ndarray:
        """A `stride` that is no multiple of eight suits only a map that no kernel writes."""
        shape = (*size[:2], stride or _round_up(channels, _LANES))
        return self._aligned(shape, np.float32)[..., :channels]

    def halve(self, source: np.ndarray) -> np.ndarray:
        half = self.new_map([-(-side // 2) for side in source.shape[:2]], source.shape[2])
        self.call("halve", source, half)
        return half

    def pack(self, maps: Sequence[np.ndarray], *layers: Layer) -> list[Packed]:
        """Take the signs of the joined maps for one layer or two, at the size of the last map."""
        widths, (height, width) = [m.shape[2] for m in maps], maps[-1].shape[:2]
        starts = np.cumsum([0, *(_round_up(n, 8) // 8 for n in widths)]).tolist()
        stride = _round_up(starts[-1], self._kernels.granule())
        buffers = (self._aligned((height + 2, width + 2, stride), np.uint8) for _ in layers)
        signs = [native.Signs(bits.ctypes.data, height, width, stride) for bits in buffers]
        thresholds = [self._keep(_spread(each["threshold"], widths, np.inf)) for each in layers]
        for source, start in zip(maps, starts, strict=False):
            targets = (native.Packing * len(layers))(
                *(
                    native.Packing(s, start, t[8 * start :].ctypes.data)
                    for s, t in zip(signs, thresholds, strict=True)
                )
            )
            self.add(partial(self._kernels.pack, byref(_map(source)), targets, len(layers)))
        return [Packed(each, widths) for each in signs]

    def convolve(
        self,
        source: Packed | np.ndarray,
        layer: Layer,
        step: int = 1,
        halves: bool = False,
        **options: Any,
    ) -> np.ndarray:
        """Add a binary or a float convolution. `_describe` has the options.

        With `halves`, each half of the output begins at a multiple of eight: see `halves_of`.
        """
        outputs = len(layer["scale"])
        widths = [outputs // 2] * 2 if halves else [outputs]
        spread = {
            k: _spread(v, widths) for k, v in layer.items() if k not in ("threshold", "padding")
        }
        if isinstance(source, Packed):
            size, first = (source.signs.height, source.signs.width), byref(source.signs)
            kernel, arrays = self._kernels.convolve_signs, self._binary_arrays(source, spread)
        else:
            size, first = source.shape[:2], byref(_map(source))
            padding = layer.get("padding", np.zeros(source.shape[2], np.float32))
            arrays = spread | {
                "weights": spread["weights"].transpose(1, 2, 3, 0),
                "padding": padding,
            }
            kernel = self._kernels.convolve_floats
        out = options.pop("out", None)
        if out is None:
            out = self.new_map([-(-side // step) for side in size], len(spread["scale"]))
        side = layer["bits" if "bits" in layer else "weights"].shape[1]
        self.add(partial(kernel, first, byref(self._describe(out, side, step, arrays, **options))))
        return out if halves else out[..., :outputs]

    def _describe(
        self,
        out: np.ndarray,
        kernel: int,
        step: int,
        arrays: Layer,
        activation: str = "prelu",
        shortcut: np.ndarray | None = None,
        addend: np.ndarray | None = None,
        where: np.ndarray | None = None,
        gated: bool = False,
    ) -> native.Convolution:
        channels = len(arrays["scale"])
        arrays = {"slope": np.ones(channels, "f"), "after": np.zeros(channels, "f"), **arrays}
        names = ("weights", "padding", "scale", "offset", "slope", "after")
        target = _map(out)
        target.channels = channels
        return native.Convolution(
            *(target, kernel, step, ACTIVATIONS[activation]),
            *(self._keep(arrays[name]).ctypes.data for name in names),
            *(native.Map() if m is None else _map(m) for m in (shortcut, addend)),
            *(None if where is None else where.ctypes.data, gated),
        )

    def _binary_arrays(self, source: Packed, layer: Layer) -> Layer:
        inputs = sum(source.widths)
        bits = np.unpackbits(layer["bits"], axis=3, count=inputs, bitorder="little")
        outputs, side = bits.shape[:2]
        placed = np.moveaxis(_spread(np.moveaxis(bits, 3, 0), source.widths), 0, 3)
        whole = np.zeros(
            (_round_up(outputs, _BLOCK), side, side, 8 * source.signs.stride), np.uint8
        )
        whole[:outputs, ..., : placed.shape[3]] = placed
        packed = np.packbits(whole, axis=3, bitorder="little")
        arranged = np.zeros(packed.size * self._kernels.expansion(), np.uint8)
        pointers = [c_void_p(array.ctypes.data) for array in (packed, arranged)]
        self._kernels.arrange(pointers[0], len(packed), packed[0].size, pointers[1])
        # The kernel counts the d signs that differ, and the dot product of n signs is n − 2d. In
        # the padding it has counted the ones of the weights, where a zero would give half of n.
        ones = bits.sum(3).reshape(outputs, -1).T
        scale = layer["scale"].astype(float)
        return {
            **layer,
            "weights": arranged,
            "padding": (inputs / 2 - ones).astype("f"),
            "scale": (-2 * scale).astype("f"),
            "offset": (layer["offset"] + side**2 * inputs * scale).astype("f"),
        }

    def _aligned(self, shape: Sequence[int], dtype: type) -> np.ndarray:
        """Return zeros that begin on a cache line, with room for a read past their end."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._kept.append(raw := np.zeros(size + 128, np.uint8))
        start = -raw.ctypes.data % 64
        return raw[start : start + size].view(dtype).reshape(shape)

    def _keep(self, values: np.ndarray) -> np.ndarray:
        copy = self._aligned(values.shape, values.dtype.type)
        copy[:] = values
        return copy


def halves_of(output: np.ndarray, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    half, second = len(layer["scale"]) // 2, output.shape[2] // 2
    return output[..., :half], output[..., second : second + half]


def _spread(values: np.ndarray, widths: Sequence[int], filler: float = 0) -> np.ndarray:
    """Cut the first axis into these widths, and fill each piece up to a multiple of eight."""
    pieces = np.split(values, np.cumsum(widths)[:-1])
    others = [(0, 0)] * (values.ndim - 1)
    return np.concatenate(
        [np.pad(p, [(0, -len(p) % _LANES), *others], constant_values=filler) for p in pieces]
    )


def _map(array: np.ndarray) -> native.Map:
    return native.Map(array.ctypes.data, *array.shape, array.strides[1] // array.itemsize)
