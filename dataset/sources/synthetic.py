"""A small generated data set in the standard layout: waving figures with soft edges and hair."""

import json
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from mattekd.dataset.sampling import Rng, seeded

_SUPERSAMPLING = 4


def generate(root: Path, size: int = 96, clips: int = 32, frames: int = 8, seed: int = 0) -> None:
    """Write all seven sets under `root`. Validation has a quarter as many clips as training."""
    rng = seeded(seed, "synthetic")
    for split, count in (("train", clips), ("valid", max(clips // 4, 1))):
        for clip in range(count):
            fgr, pha = _figure(rng, size, frames)
            still_fgr, still_pha = _figure(rng, size, 1)
            for name, video, still in (("fgr", fgr, still_fgr), ("pha", pha, still_pha)):
                _save_clip(root / f"VideoMatte240K_JPEG_SD/{split}/{name}/{clip:04d}", video)
                _save(root / f"ImageMatte/{split}/{name}/{clip:04d}.png", still[0])
            _save(root / f"Backgrounds/{split}/{clip:04d}.jpg", _scene(rng, size, 1)[0])
            _save_clip(root / f"BackgroundVideos/{split}/{clip:04d}", _scene(rng, size, frames))
    _write_segmentation_stills(rng, root, size, clips)
    _write_segmentation_videos(rng, root / "YouTubeVIS/train", size, max(clips // 2, 1), frames)


def example_clip(size: tuple[int, int], frames: int, seed: int = 0) -> np.ndarray:
    """Return a figure on a scene, (T, H, W, 3), stretched to a width and a height."""
    clip, _ = _composite(seeded(seed, "example"), 96, frames)
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_CUBIC) for frame in clip])


def _write_segmentation_stills(rng: Rng, root: Path, size: int, count: int) -> None:
    annotations = []
    for index in range(count):
        name = f"{index:04d}"
        (image,), (mask,) = _composite(rng, size, 1)
        _save(root / f"SuperviselyPersonDataset/img/{name}.jpg", image)
        _save(root / f"SuperviselyPersonDataset/seg/{name}.png", mask * np.uint8(255))
        (image,), (mask,) = _composite(rng, size, 1)
        _save(root / f"coco/train2017/{name}.jpg", image)
        id_map = mask[..., None] * np.array([1, 2, 0], dtype=np.uint8)
        _save(root / f"coco/annotations/panoptic_train2017/{name}.png", id_map)
        segments = [{"id": 1 + 256 * 2, "category_id": 1}]
        annotations.append({"file_name": f"{name}.png", "segments_info": segments})
    content = {"annotations": annotations, "categories": [{"id": 1, "name": "person"}]}
    (root / "coco/annotations/panoptic_train2017.json").write_text(json.dumps(content))


def _write_segmentation_videos(rng: Rng, folder: Path, size: int, count: int, frames: int) -> None:
    videos, annotations = [], []
    for index in range(count):
        images, masks = _composite(rng, size, frames)
        names = _save_clip(folder / f"JPEGImages/{index:04d}", images)
        videos.append({"id": index, "file_names": [f"{index:04d}/{name}" for name in names]})
        runs = [rle.encode(np.asfortranarray(mask, dtype=np.uint8)) for mask in masks]
        encoded = [{"size": run["size"], "counts": run["counts"].decode()} for run in runs]
        annotations.append({"video_id": index, "category_id": 26, "segmentations": encoded})
    categories = [{"id": 26, "name": "person"}]
    content = {"videos": videos, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(content))


def _composite(rng: Rng, size: int, frames: int) -> tuple[np.ndarray, np.ndarray]:
    fgr, pha = _figure(rng, size, frames)
    alpha = pha[..., None] / 255
    return (fgr * alpha + _scene(rng, size, frames) * (1 - alpha)).astype(np.uint8), pha > 127


def _figure(rng: Rng, size: int, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the foreground (T, H, W, 3) and alpha (T, H, W) of a figure in warm colours."""
    side = size * _SUPERSAMPLING
    skin, shirt, trousers, hair = rng.uniform((150, 30, 10), (255, 190, 110), (4, 3))
    start, drift = rng.uniform(0.4, 0.6), rng.uniform(-0.015, 0.015)
    phases, strands = rng.uniform(0, 2 * np.pi, 4), rng.uniform(-2, 2, 24)
    pictures = []
    for t in range(frames):
        neck = np.array([start + drift * t, 0.36])
        head, hips = neck - (0, 0.12), neck + np.array((0, 0.26))
        swing = np.sin(phases + 0.4 * t)
        # Start, angle from straight down, length, thickness, colour and opacity.
        strokes = [
            *((head, np.pi + a + 0.1 * swing[0], 0.21, 0.012, 0.7 * hair, 0.6) for a in strands),
            (hips, 0.4 + 0.25 * swing[0], 0.3, 0.13, trousers, 1),
            (hips, -0.4 + 0.25 * swing[1], 0.3, 0.13, trousers, 1),
            (neck, 1.2 + 0.6 * swing[2], 0.3, 0.1, skin, 1),
            (neck, -1.2 + 0.6 * swing[3], 0.3, 0.1, skin, 1),
            (neck + np.array((0, 0.08)), 0, 0.16, 0.28, shirt, 1),
            (head, 0, 0.02, 0.24, skin, 1),
        ]
        canvas = np.full((side, side, 4), (*shirt, 0), dtype=np.uint8)
        for origin, angle, length, thickness, colour, opacity in strokes:
            end = origin + length * np.array([np.sin(angle), np.cos(angle)])
            a, b = ((point * side).astype(int).tolist() for point in (origin, end))
            cv2.line(canvas, a, b, (*colour, 255 * opacity), max(round(thickness * side), 1))
        soft = cv2.GaussianBlur(canvas, (0, 0), _SUPERSAMPLING / 2)
        pictures.append(cv2.resize(soft, (size, size), interpolation=cv2.INTER_AREA))
    clip = np.stack(pictures)
    return clip[..., :3], clip[..., 3]


def _scene(rng: Rng, size: int, frames: int) -> np.ndarray:
    """Return a pan (T, H, W, 3) over blocks and clouds in cool colours."""
    width, low, high = size + 2 * frames, (0, 40, 70), (150, 220, 255)
    clouds = rng.uniform(low, high, (4, 4, 3)).astype(np.uint8)
    scene = cv2.resize(clouds, (width, size), interpolation=cv2.INTER_CUBIC)
    for _ in range(6):
        corner = rng.integers(0, (width, size))
        opposite = corner + rng.integers(size // 8, size // 2, 2)
        cv2.rectangle(
            scene, corner.tolist(), opposite.tolist(), rng.uniform(low, high).tolist(), -1
        )
    return np.stack([scene[:, 2 * t : 2 * t + size] for t in range(frames)])


def _save_clip(folder: Path, clip: np.ndarray) -> list[str]:
    names = [f"{t:05d}.jpg" for t in range(len(clip))]
    for name, frame in zip(names, clip, strict=True):
        _save(folder / name, frame)
    return names


def _save(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=95)
