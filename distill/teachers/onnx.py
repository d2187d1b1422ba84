"""ONNX files as teachers: recurrent ones, and those that take one picture to one matte."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mattekd.config.sections.distillation import DistillationSettings
from mattekd.distill.teachers.opaque import Mattes, OpaqueTeacher, resize_clips
from mattekd.errors import MattekdError, first_line, is_out_of_memory
from mattekd.inference.onnx_session import OnnxSession, open_session
from mattekd.model.blocks.ops import normalize
from mattekd.model.parts import Call

log = logging.getLogger(__name__)

_MULTIPLE = 32
"""The deepest stride of most networks, some of which fail on other sides."""


def load_onnx(path: Path, settings: DistillationSettings, device: torch.device) -> OpaqueTeacher:
    session = open_session(path, str(device), torch.get_num_threads())
    inputs = session.get_inputs()
    is_ours = "mattekd_format" in session.get_modelmeta().custom_metadata_map
    if is_ours or any(each.name == "r1i" for each in inputs):
        return RecurrentTeacher(path, device).try_out()
    shape = inputs[0].shape if len(inputs) == 1 else []
    if len(shape) != 4 or not (shape[3] == 3 or _fixed(shape[1]) in (3, None)):
        takes = ", ".join(f"{each.name} {each.shape}" for each in inputs)
        raise MattekdError(
            f"{path} takes {takes}. An ONNX teacher takes one picture (N, 3, H, W) or "
            "(N, H, W, 3), or the inputs of RobustVideoMatting's files. "
            "A --plugin can wrap any other."
        )
    return PictureTeacher(path, session, settings, device).try_out()


class RecurrentTeacher(OpaqueTeacher):
    """A file of `mattekd export`, or of RobustVideoMatting."""

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__(str(path), torch.device("cpu"))  # ONNX Runtime is fed from the host.
        self._session = OnnxSession(path, str(device), torch.get_num_threads())
        if size := self._session.fixed_size:
            raise MattekdError(
                f"{path} takes only frames of {size[0]}×{size[1]}, and training crops to many "
                "sizes. Give its weights, or export them without --size."
            )

    def matte(self, src: Tensor, call: Call) -> Mattes:
        clips = (self._matte_clip(clip, call, number) for number, clip in enumerate(src))
        fgr, pha, *rec = (torch.from_numpy(np.concatenate(x)) for x in zip(*clips, strict=True))
        return Mattes(fgr if self._session.has_foreground else None, pha, rec)

    def _matte_clip(self, clip: Tensor, call: Call, number: int) -> list[np.ndarray]:
        """Return the foreground, the alpha and the states, each as a batch of one."""
        session, images = self._session, []
        states = [x[number, None].cpu().numpy() for x in call.rec] or session.first_states()
        for frame in clip.contiguous().numpy():
            *pair, states = session.run(session.feed(frame[None], states, call.downsample_ratio))
            images.append(pair)
        return [*(np.stack(x, axis=1) for x in zip(*images, strict=True)), *states]


class PictureTeacher(OpaqueTeacher):
    """A file such as MODNet's or BiRefNet's, which does not say how its input is normalised."""

    advice_on_range = " If these are logits, add --teacher-logits."

    def __init__(
        self, path: Path, session: Any, settings: DistillationSettings, device: torch.device
    ) -> None:
        super().__init__(str(path), device)
        if settings.teacher_mean is None or settings.teacher_std is None:
            raise MattekdError(
                f"{path} mattes single pictures, and needs --teacher-mean and --teacher-std. "
                "MODNet has 0.5 and 0.5, BiRefNet has 0.485,0.456,0.406 and 0.229,0.224,0.225, "
                "and a file that takes RGB in [0, 1] has 0 and 1."
            )
        self._statistics = [(x * 3)[:3] for x in (settings.teacher_mean, settings.teacher_std)]
        self._session, (self._input,) = session, session.get_inputs()
        self._size, self._logits = settings.teacher_size, settings.teacher_logits
        shape = self._input.shape
        self._channels_last = shape[3] == 3 != shape[1]
        height, width = map(_fixed, shape[1:3] if self._channels_last else shape[2:])
        if height and width:
            if self._size not in (None, (width, height), (max(width, height),)):
                raise MattekdError(f"{path} takes only {width}×{height}. Leave --teacher-size out.")
            self._size = width, height
        self._is_first_call = True
        self._outputs: list[str] = [each.name for each in session.get_outputs()]

    def matte(self, src: Tensor, call: Call) -> Mattes:
        size = self._size_for(src.shape[-2], src.shape[-1], call.downsample_ratio)
        frames = src.flatten(0, 1)[:, None, None]  # One by one, as many files insist.
        pha = torch.stack([self._matte_picture(resize_clips(x, *size)[0]) for x in frames])
        # Of noise, which `try_out` gives first, no network's logits all lie in so narrow a range.
        if self._logits and self._is_first_call and 0 <= pha.min() <= pha.max() <= 1:
            raise MattekdError(f"{self.name} gives values from 0 to 1. Leave --teacher-logits out.")
        self._is_first_call = False
        if self._logits:  # Of two classes, the second is the person.
            pha = pha.sigmoid() if pha.shape[1] == 1 else pha.softmax(1)
        return Mattes(None, pha[:, -1:].unflatten(0, src.shape[:2]))

    def _size_for(self, height: int, width: int, ratio: float) -> list[int]:
        if self._size and len(self._size) == 2:
            return list(self._size[::-1])
        scale = self._size[0] / max(height, width) if self._size else ratio
        return [max(round(side * scale / _MULTIPLE), 1) * _MULTIPLE for side in (height, width)]

    def _matte_picture(self, picture: Tensor) -> Tensor:
        dtype = np.float16 if "float16" in self._input.type else np.float32
        values = normalize(picture, *self._statistics).movedim(1, 3 if self._channels_last else 1)
        pixels = np.ascontiguousarray(values.cpu().numpy(), dtype)
        try:
            outputs = self._session.run(self._outputs, {self._input.name: pixels})
        except Exception as error:  # ONNX Runtime's errors share no base.
            if is_out_of_memory(error):
                raise
            raise MattekdError(
                f"{self.name} fails on a picture of {picture.shape[3]}×{picture.shape[2]}, and may "
                f"need another --teacher-size: {first_line(error)}"
            ) from error
        return torch.from_numpy(self._choose(outputs)).float()

    def _choose(self, outputs: list[Any]) -> np.ndarray:
        """Of several mattes, take the largest: BiRefNet and MODNet give coarse ones first."""
        classes = dict(zip(self._outputs, map(_classes_first, outputs), strict=True))
        sizes = {name: x[0].size for name, x in classes.items() if x.ndim == 3 and len(x) <= 2}
        if not sizes:
            shapes = ", ".join(str(np.shape(x)) for x in outputs)
            raise MattekdError(f"{self.name} gives {shapes}, which is not one matte.")
        best = max(sizes, key=lambda name: (sizes[name], bool(re.search("matte|pha", name))))
        if len(sizes) > 1:
            log.info("The matte of %s is its output '%s'.", self.name, best)
        self._outputs = [best]
        return classes[best]


def _classes_first(output: np.ndarray) -> np.ndarray:
    """Turn one picture's map, or its two classes' maps in either layout, into (C, H, W)."""
    maps = np.squeeze(output)
    if maps.ndim == 2:
        return maps[None]
    return np.moveaxis(maps, 2, 0) if maps.ndim == 3 and maps.shape[2] == 2 else maps


def _fixed(side: object) -> int | None:
    """ONNX Runtime gives a side that may vary as a name, or as None."""
    return side if isinstance(side, int) and side > 0 else None
