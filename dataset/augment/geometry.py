"""Geometric augmentation: the steps are 3x3 matrices, and their product is one warp a frame.

Coordinates are pixels from an image's centre, so a matrix serves an image at any decoded size.
"""

import cv2
import numpy as np

from mattekd.dataset.sampling import Crop, Rng
from mattekd.media.frames import Source
from mattekd.media.images import Size


def draw_pose(rng: Rng, degrees: float, scale: tuple[float, float], shear: float) -> np.ndarray:
    """Draw an angle, a shift across and down (±10 % of the size), a scale and a shear."""
    low, high = (-degrees, -0.1, -0.1, scale[0], -shear), (degrees, 0.1, 0.1, scale[1], shear)
    return rng.uniform(low, high)


def affine(pose: np.ndarray, size: Size) -> np.ndarray:
    """Return the matrix of a pose. The shear is horizontal."""
    degrees, across, down, scale, shear = pose
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    slant = np.array([[1, -np.tan(np.radians(shear)), 0], [0, 1, 0], [0, 0, 1]])
    return shift(across * size[0], down * size[1]) @ _scale(scale, scale) @ turn @ slant


def mirror(rng: Rng, chance: float = 0.5) -> np.ndarray:
    return _scale(-1 if rng.random() < chance else 1, 1)


def centred_crop(size: Size, aspect: tuple[float, float], crop: Crop) -> np.ndarray:
    """Stretch the largest centred box with an aspect in this range over the crop's square."""
    width, height = min(size[0], size[1] * aspect[1]), min(size[1], size[0] / aspect[0])
    return _scale(max(crop) / width, max(crop) / height)


def random_crop(
    rng: Rng, size: Size, area: tuple[float, float], aspect: tuple[float, float], crop: Crop
) -> np.ndarray:
    """Stretch a random box over the crop's square, as torchvision's RandomResizedCrop does."""
    for _ in range(10):
        pixels = size[0] * size[1] * rng.uniform(*area)
        ratio = np.exp(rng.uniform(*np.log(aspect)))
        box = np.sqrt([pixels * ratio, pixels / ratio])
        if (box <= size).all():
            return _scale(*(max(crop) / box)) @ shift(*rng.uniform(-0.5, 0.5, 2) * (size - box))
    return centred_crop(size, aspect, crop)


def warp_clip(
    source: Source,
    matrices: np.ndarray,
    crop: Crop,
    *,
    detail: int | None,
    border: int = cv2.BORDER_CONSTANT,
) -> np.ndarray:
    """Warp frames of one size by matrices (T, 3, 3) or (3, 3) into a clip (T, H, W, C).

    An image is first area-filtered to the size at which it appears, and to a short side of at most
    `detail`. None marks a mask, which is resampled by nearest neighbour. Repeated frames are
    decoded, and if they can be, warped once.
    """
    frames, size, decode = source
    matrices = np.broadcast_to(matrices, (len(frames), 3, 3))
    scale = 1.0
    if detail is not None:
        magnification = np.sqrt(np.abs(np.linalg.det(matrices))).mean()
        scale = min(magnification, detail / min(size), 1)
    filtered = (max(round(size[0] * scale), 1), max(round(size[1] * scale), 1))
    from_pixels = _scale(*np.divide(size, filtered)) @ shift(*(1 - np.array(filtered)) / 2)
    to_pixels = shift((crop.width - 1) / 2, (crop.height - 1) / 2)
    interpolation = cv2.INTER_NEAREST if detail is None else cv2.INTER_LINEAR

    clip: list[np.ndarray] = []
    for t, frame in enumerate(frames):
        repeated = t > 0 and frame == frames[t - 1]
        if repeated and (matrices[t] == matrices[t - 1]).all():
            clip.append(clip[-1])
            continue
        if not repeated:
            image = cv2.resize(decode(frame, scale), filtered, interpolation=cv2.INTER_AREA)
        matrix = (to_pixels @ matrices[t] @ from_pixels)[:2]
        warped = cv2.warpAffine(image, matrix, crop[::-1], flags=interpolation, borderMode=border)
        clip.append(np.atleast_3d(warped))
    return np.stack(clip)


def _scale(x: float, y: float) -> np.ndarray:
    return np.diag([x, y, 1.0])


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])
