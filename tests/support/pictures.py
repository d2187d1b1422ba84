"""Tiny clips and photographs, and a way to save them as numbered pictures."""

import cv2
import numpy as np
from PIL import Image

FRAMES = 11
COLOUR = np.broadcast_to(
    np.arange(FRAMES)[:, None, None, None] * 20 + np.array([30, 20, 10]), (FRAMES, 32, 48, 3)
).astype(np.uint8)
ALPHA = np.zeros((FRAMES, 32, 48, 1), np.uint8)
for _t in range(FRAMES):
    ALPHA[_t, 8:, 2 * _t : 2 * _t + 20] = 255
RGBA = np.concatenate([COLOUR, ALPHA], axis=3)


def scene(seed, width=96):
    coarse = np.random.default_rng(seed).integers(256, size=(6, width // 8, 3), dtype=np.uint8)
    return cv2.resize(coarse, (width, 48), interpolation=cv2.INTER_CUBIC)


def pan(seed, count=8):
    return [scene(seed)[:, shift : shift + 64] for shift in range(count)]


def photographs(count=8):
    return [scene(seed, 64) for seed in range(count)]


def save(pattern, clip, convert=lambda image: image, **options):
    for number, frame in enumerate(clip):
        path = pattern.parent / pattern.name.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(Image.fromarray(frame.squeeze())).save(path, **options)
