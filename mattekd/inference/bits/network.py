"""`bimobilenet` as a program of kernels, for frames of one size."""

import ctypes
from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from mattekd.inference.bits.format import Layers
from mattekd.inference.bits.program import Program, halves_of
from mattekd.model.architectures.bimobilenet import BiMobileNet
from mattekd.model.blocks.decoder import edge_mask
from mattekd.model.blocks.refiners import DeepGuidedFilter


class Network:
    """Set `planes`, call `run`, and read `result`; or, to refine it, `output` and `hidden`."""

    def __init__(self, layers: Layers, kernels: ctypes.CDLL, size: Sequence[int]) -> None:
        self._layers, self._program = layers, Program(kernels)
        self._states: list[np.ndarray] = []
        program = self._program
        self.planes, self.result = (np.zeros((n, *size), np.float32) for n in (3, 4))
        images = [program.new_map(size, 3, stride=4)]
        program.call("interleave", ctypes.c_void_p(self.planes.ctypes.data), images[0])
        for _ in range(3):
            images.append(program.halve(images[-1]))

        *skips, deepest = self._backbone(images[0])
        maps = self._gru("decode4", self._aspp(deepest), None)
        (signs,) = program.pack(maps, layers["decode4.conv.0"])
        coarse = program.convolve(
            program.convolve(signs, layers["decode4.conv.0"]), layers["project"]
        )
        masks = [np.zeros(image.shape[:2], np.float32) for image in (*images, images[0])]
        program.add(partial(_find_edges, coarse, masks))
        for n in (3, 2, 1):
            joined = self._gated(
                f"decode{n}.conv", [*maps, skips[n - 1], images[n]], masks[n], halves=True
            )
            maps = self._gru(f"decode{n}", halves_of(joined, layers[f"decode{n}.conv.0"]), masks[n])
        self.hidden = self._last_stage([*maps, images[0]], masks[0], masks[-1])
        self.output = program.convolve(self.hidden, layers["project"])
        program.call("present", self.output, images[0], ctypes.c_void_p(self.result.ctypes.data))

    def run(self) -> None:
        self._program.run(torch.get_num_threads())

    def reset(self) -> None:
        for state in self._states:
            state[:] = 0

    def _backbone(self, image: np.ndarray) -> list[np.ndarray]:
        program, layers = self._program, self._layers
        x = program.convolve(image, layers["stem"], step=2)
        features, long_shortcuts = [x], {}
        for number in range(1, BiMobileNet.TAPPED[-1] + 1):
            wide, narrow = (layers[f"block{number}.{part}"] for part in ("wide", "narrow"))
            step, shortcut = 1, x
            if number in BiMobileNet.STRIDED:
                step, shortcut = 2, program.halve(x)
                long_shortcuts[number + 1] = shortcut
            x = program.convolve(program.pack([x], wide)[0], wide, step, shortcut=shortcut)
            (signs,) = program.pack([x], narrow)
            x = program.convolve(signs, narrow, shortcut=x, addend=long_shortcuts.get(number))
            if number in BiMobileNet.TAPPED:
                features.append(x)
        return features

    def _aspp(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        program, local, whole = self._program, *(self._layers[f"aspp.aspp{n}.0"] for n in (1, 2))
        mean, rows = program.new_map((1, 1), x.shape[2]), x.reshape(-1, x.shape[2])
        program.add(lambda: cv2.reduce(rows, 0, cv2.REDUCE_AVG, mean[0]))
        gate = program.convolve(program.pack([mean], whole)[0], whole, activation="sigmoid")
        y = program.convolve(program.pack([x], local)[0], local, halves=True)
        program.add(lambda: np.multiply(y, gate, out=y))
        return halves_of(y, local)

    def _gru(
        self, stage: str, halves: Sequence[np.ndarray], mask: np.ndarray | None
    ) -> list[np.ndarray]:
        program, (bypass, x) = self._program, halves
        self._states.append(state := program.new_map(x.shape, x.shape[2]))
        gates = self._gated(f"{stage}.gru.ih", [x, state], mask, halves=True, activation="sigmoid")
        reset, update = halves_of(gates, self._layers[f"{stage}.gru.ih.0"])
        program.call("reset_state", reset, state)
        candidate = self._gated(f"{stage}.gru.hh", [x, reset], mask, activation="tanh")
        program.call("update_state", update, candidate, state)
        return [bypass, state]

    def _gated(
        self,
        name: str,
        maps: list[np.ndarray],
        mask: np.ndarray | None,
        halves: bool = False,
        activation: str = "prelu",
    ) -> np.ndarray:
        """The 1x1 branch everywhere, and the 3x3 branch added to it where the mask is not 0."""
        program, wide = self._program, self._layers[f"{name}.0"]
        convolve = partial(program.convolve, halves=halves, activation=activation)
        if mask is None:
            return convolve(program.pack(maps, wide)[0], wide)
        narrow = self._layers[f"{name}_1x1.0"]
        for_wide, for_narrow = program.pack(maps, wide, narrow)
        out = convolve(for_narrow, narrow)
        return convolve(for_wide, wide, out=out, addend=out, where=mask, gated=True)

    def _last_stage(
        self, maps: list[np.ndarray], mask: np.ndarray, widened: np.ndarray
    ) -> np.ndarray:
        program = self._program
        wide, narrow = (
            [self._layers[f"decode0.conv{k}.{n}"] for n in (0, 1)] for k in ("", "_1x1")
        )
        for_wide, for_narrow = program.pack(maps, wide[0], narrow[0])
        scratch = program.convolve(for_narrow, narrow[0])
        out = program.convolve(scratch, narrow[1])
        program.convolve(for_wide, wide[0], out=scratch, where=widened)
        return program.convolve(scratch, wide[1], out=out, addend=out, where=mask, gated=True)


def _find_edges(coarse: np.ndarray, masks: list[np.ndarray]) -> None:
    """Fill in the mask at each size; last, the first one widened by the reach of a 3x3."""
    edges = edge_mask(torch.from_numpy(coarse[None, None, ..., 3]))[0, 0].numpy()
    for mask in masks[:-1]:
        cv2.resize(edges, mask.shape[::-1], mask)
    cv2.dilate(masks[0], np.ones((3, 3), np.uint8), masks[-1])


class Refiner(DeepGuidedFilter):
    """The deep guided filter, with its binary convolutions on the kernels."""

    def __init__(self, layers: Layers, kernels: ctypes.CDLL, hidden: np.ndarray) -> None:
        super().__init__(hidden=16, width=16, binary=True)
        del self.conv
        self.box_filter.weight.data = torch.from_numpy(layers["refiner.box"]["weights"].copy())
        self._program = program = Program(kernels)
        self._statistics = program.new_map(hidden.shape, 8)
        first, second, last = (layers[f"refiner.conv.{n}"] for n in range(3))
        x = program.convolve(program.pack([self._statistics, hidden], first)[0], first)
        self._slopes = program.convolve(
            program.convolve(program.pack([x], second)[0], second), last
        )

    def _slope(self, covariance: Tensor, variance: Tensor, hidden: Tensor) -> Tensor:
        as_tensor(self._statistics)[:] = torch.cat([covariance, variance], dim=1)
        self._program.run(torch.get_num_threads())
        return as_tensor(self._slopes)


def as_tensor(values: np.ndarray) -> Tensor:
    """View a map as (1, C, H, W)."""
    return torch.from_numpy(values).movedim(-1, 0)[None]
