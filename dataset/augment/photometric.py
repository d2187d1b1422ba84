"""Augmentation of pixel values. Each function changes a clip (T, H, W, C) uint8 in place.

`zoom` is the clip's scale against the square that the augmentation is defined on, so that grain,
blur and sharpening look as if they had been applied before the clip was cropped.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from mattekd.dataset.augment.easing import motion
from mattekd.dataset.sampling import Rng

_LUMA = np.array([0.299, 0.587, 0.114])
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
_IDENTITY = np.pad([[1.0]], 1)


def _brightness(frame: np.ndarray, factor: float) -> None:
    cv2.addWeighted(frame, factor, frame, 0, 0, dst=frame)


def _contrast(frame: np.ndarray, factor: float) -> None:
    grey = float(_LUMA @ cv2.mean(frame)[:3])
    cv2.addWeighted(frame, factor, frame, 0, (1 - factor) * grey, dst=frame)


def _saturation(frame: np.ndarray, factor: float) -> None:
    frame[:] = cv2.transform(frame, factor * np.eye(3) + (1 - factor) * _LUMA)


def _hue(frame: np.ndarray, turns: float) -> None:
    # In float: an 8-bit hue is too coarse for the small shifts of matting.
    hsv = cv2.cvtColor(frame.astype(np.float32), cv2.COLOR_RGB2HSV)
    hue = hsv[..., 0] + np.float32(360 * (turns % 1))
    hsv[..., 0] = np.where(hue >= 360, hue - 360, hue)
    cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), dst=frame)


_COLOUR_STEPS = (_brightness, _contrast, _saturation, _hue)
_UNCHANGED = np.array([1, 1, 1, 0])


def adjust_colour(clip: np.ndarray, settings: np.ndarray, order: Sequence[int] = range(4)) -> None:
    """Apply brightness, contrast, saturation and hue, given as (4,) or for each frame (T, 4)."""
    for frame, setting in zip(clip, np.broadcast_to(settings, (len(clip), 4)), strict=True):
        for step in order:
            _COLOUR_STEPS[step](frame, float(setting[step]))


def jitter_colour(rng: Rng, clip: np.ndarray, amounts: Sequence[float]) -> None:
    """Apply one uniformly drawn setting to all frames, with its steps in a random order."""
    setting = _UNCHANGED + rng.uniform(-1, 1, 4) * amounts
    adjust_colour(clip, setting, rng.permutation(4).tolist())


def move_colour(rng: Rng, clip: np.ndarray) -> None:
    def draw() -> np.ndarray:
        return rng.normal(_UNCHANGED, (0.1, 0.1, 0.1, 0.01))

    adjust_colour(clip, motion(rng, draw, len(clip), reach=rng.uniform(0, 0.2)))


def to_grey(clip: np.ndarray) -> None:
    for frame in clip:
        _saturation(frame, 0)


def add_noise(rng: Rng, clips: Sequence[np.ndarray], zoom: float) -> None:
    grain = rng.uniform(1, 4)
    sigma = 255 * rng.uniform(0, 0.2 / grain)
    channels = 1 if rng.random() < 0.5 else 3
    for frame in (frame for clip in clips for frame in clip):
        height, width = frame.shape[:2]
        cells = (max(round(side / (grain * zoom)), 1) for side in (height, width))
        noise = sigma * rng.standard_normal((*cells, channels), dtype=np.float32)
        frame[:] = (frame + np.atleast_3d(cv2.resize(noise, (width, height))) + 0.5).clip(0, 255)


def sharpen(rng: Rng, clips: Sequence[np.ndarray], zoom: float) -> None:
    # What sharpening adds is a second derivative, which goes with the square of the scale.
    kernel = _IDENTITY + (rng.uniform(0, 8) - 1) * zoom**2 * (_IDENTITY - _SMOOTHING)
    for frame in (frame for clip in clips for frame in clip):
        frame[:] = np.atleast_3d(cv2.filter2D(frame, -1, kernel))


def move_blur(rng: Rng, clips: Sequence[np.ndarray], zoom: float) -> None:
    sigmas = zoom * motion(rng, lambda: rng.uniform(0, 10, 1), len(clips[0]))[:, 0]
    for clip in clips:
        for frame, sigma in zip(clip, sigmas, strict=True):
            if (width := int(2 * sigma) | 1) > 1:
                frame[:] = np.atleast_3d(cv2.GaussianBlur(frame, (width, width), sigma))


def pause(rng: Rng, clips: Sequence[np.ndarray]) -> None:
    frames = len(clips[0])
    if frames > 1:
        held = rng.integers(frames - 1)
        end = rng.integers(held + 1, frames)
        for clip in clips:
            clip[held + 1 : end + 1] = clip[held]
