"""Harder views than the one that the teacher has labelled (after Yang et al., 2024).

Clips are (T, H, W, 3) uint8. They are changed in place, and their matte stays true.
"""

import cv2
import numpy as np

from mattekd.dataset.augment import photometric
from mattekd.dataset.sampling import Rng

_SMALLEST_CLOTH = 12
"""Half the side of a square, in pixels."""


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


def lay_out_clothes(rng: Rng, scene: np.ndarray, img: np.ndarray, pha: np.ndarray) -> None:
    """Put patches of what a picture's people wear in the scene. A teacher takes them for people."""
    if (cloth := _cloth(img, pha)) is not None:
        (height, width), half = scene.shape[1:3], len(cloth) / 2
        scale = min(height * rng.uniform(0.25, 0.6) / len(cloth), 2)
        turn = cv2.getRotationMatrix2D((half, half), rng.uniform(0, 360), scale)
        tiled = cv2.warpAffine(cloth, turn, (width, height), borderMode=cv2.BORDER_REFLECT)
        clutter(rng, scene, tiled)


def _cloth(img: np.ndarray, pha: np.ndarray) -> np.ndarray | None:
    """Return the largest square inside the people, below where their heads are likely to be."""
    solid = (pha[..., 0] > 240).astype(np.uint8)
    _, top, width, height = cv2.boundingRect(solid)
    solid[: top + min(width, 2 * height // 3)] = 0  # One who stands is narrow, and a bust is wide.
    depth = cv2.distanceTransform(np.pad(solid, 1), cv2.DIST_C, 3)[1:-1, 1:-1]
    _, deepest, _, (x, y) = cv2.minMaxLoc(depth)
    if (half := int(deepest) - 1) < _SMALLEST_CLOTH:
        return None
    return img[y - half : y + half, x - half : x + half]
