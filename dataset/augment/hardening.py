"""Harder views than the one that the teacher has labelled (after Yang et al., 2024).

Each function changes clips (T, H, W, 3) uint8 in place, and leaves their matte true.
"""

import cv2
import numpy as np

from mattekd.dataset.augment import photometric
from mattekd.dataset.sampling import Rng


def film_badly(rng: Rng, img: np.ndarray, fgr: np.ndarray) -> None:
    """The foreground shares the frame's light and blur, but not its noise or its compression."""
    frames = [*img, *fgr]
    if rng.random() < 0.5:
        gains = rng.uniform(0.5, 1.2) * np.exp(rng.normal(0, 0.12, 3))
        curve = np.linspace(0, 1, 256)[:, None, None] ** rng.uniform(0.5, 2) * gains
        table = (255 * curve).clip(0, 255).round().astype(np.uint8)
        for frame in frames:
            frame[:] = cv2.LUT(frame, table)
    if rng.random() < 0.15:
        photometric.to_grey(img)
        photometric.to_grey(fgr)
    if rng.random() < 0.3:
        sigma = rng.uniform(0.4, 1.3)
        for frame in frames:
            frame[:] = cv2.GaussianBlur(frame, (0, 0), sigma)
    if rng.random() < 0.4:
        photometric.add_noise(rng, [img], 0.5)
    if rng.random() < 0.4:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(15, 70))]
        for frame in img:
            frame[:] = cv2.imdecode(cv2.imencode(".jpg", frame, quality)[1], cv2.IMREAD_COLOR)


def clutter(rng: Rng, scene: np.ndarray, picture: np.ndarray) -> None:
    """Put rounded patches of a picture before the scene: things with an outline, but no people."""
    height, width = picture.shape[:2]
    mask = np.zeros((height, width), np.uint8)
    for _ in range(rng.integers(1, 4)):
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 12)))
        radii = rng.uniform(0.5, 1, (len(angles), 1)) * rng.uniform(0.12, 0.55, 2) * height
        corners = radii * np.column_stack([np.cos(angles), np.sin(angles)])
        cv2.fillPoly(mask, [(corners + rng.uniform(0, (width, height))).astype(np.int32)], 255)
    share = cv2.blur((cv2.blur(mask, (15, 15)) > 127).astype(np.float32), (3, 3))
    for frame in scene:
        frame[:] = cv2.blendLinear(picture, frame, share, 1 - share)
