"""A teacher: a trained network that never changes."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from mattekd.distill.teachers.onnx import PictureTeacher
from mattekd.distill.teachers.opaque import resize_clips
from mattekd.distill.teachers.plugged import PluggedTeacher
from mattekd.model.parts import Call, Prediction, Tappable


class Teacher(nn.Module):
    """Frozen, always in eval mode, and without gradients."""

    def __init__(self, network: Tappable, size: Sequence[int] | None = None) -> None:
        """`size` is the longer side at which it sees the frames, or their width and height."""
        super().__init__()
        self.network = network.requires_grad_(False)
        self._size = None if isinstance(network, PictureTeacher) else size  # That one has it.
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, src: Tensor, call: Call, compiled: bool = True) -> Prediction:
        """The images have the size of `src`. The features have the teacher's own."""
        run = self.network.run if compiled else partial(type(self.network).run, self.network)
        if not self._size:
            return run(src, call)
        size, scale = src.shape[-2:], self._size[0] / max(src.shape[-2:])
        if len(self._size) == 2:
            src, scale = resize_clips(src, *self._size[::-1]), 1
        elif scale > 1 or isinstance(self.network, PluggedTeacher):  # Others have a refiner.
            src, scale = resize_clips(src, *(round(side * scale) for side in size)), 1
        rec, *images = run(src, call._replace(downsample_ratio=scale))
        return Prediction(rec, *(x if x is None else resize_clips(x, *size) for x in images[:3]))
