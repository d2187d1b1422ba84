"""Segmentation samples: an image `img` and its person mask `seg`, augmented as in RVM."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from mattekd.dataset import geometry, photometric
from mattekd.dataset.annotations import VideoInstances
from mattekd.dataset.images import Size, decoder, image_size, read_image
from mattekd.dataset.index import Clips, paired_stills
from mattekd.dataset.sampling import Crop, Rng, Sample, frame_offsets


class MaskedStills(Protocol):
    images: Clips

    def mask(self, index: int, size: Size) -> np.ndarray:
        """Return an image's mask, as 0 and 255."""
        ...


class MaskFolder:
    """A folder of images and one of masks, as in Supervisely Person."""

    def __init__(self, images: Path, masks: Path) -> None:
        self.images, self._masks = paired_stills(images, masks)

    def mask(self, index: int, size: Size) -> np.ndarray:
        values = read_image(self._masks.frames(index, [0])[0], "L", size)
        return (values > (127 if values.max() > 1 else 0)) * np.uint8(255)


class StillSegmentationSet:
    """The stills of several sources, each a clip of one frame."""

    def __init__(self, sources: Sequence[MaskedStills], size: int) -> None:
        self.size, self._sources = size, sources

    def __len__(self) -> int:
        return sum(len(source.images) for source in self._sources)

    def describe(self, index: int) -> str:
        source, index = self._locate(index)
        return str(source.images.frames(index, [0])[0])

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        source, index = self._locate(index)
        paths = source.images.frames(index, [0])
        size = image_size(paths[0])
        pose = geometry.affine(geometry.draw_pose(rng, 20, (1, 1), 10), size)
        matrix = geometry.mirror(rng) @ geometry.random_crop(rng, size, (0.5, 1), (0.7, 1.3), crop)
        view = size, matrix @ pose, crop
        img = geometry.warp_clip(paths, decoder("RGB", size), *view, detail=min(size))
        seg = geometry.warp_clip([index], lambda i, _: source.mask(i, size), *view, detail=None)
        photometric.jitter_colour(rng, img, (0.1, 0.1, 0.1, 0.1))
        return {"img": img, "seg": seg}

    def _locate(self, index: int) -> tuple[MaskedStills, int]:
        for source in self._sources:
            if index < len(source.images):
                return source, index
            index -= len(source.images)
        raise IndexError(index)


class VideoSegmentationSet:
    """One clip for each frame of each video."""

    def __init__(self, instances: VideoInstances, size: int, frames: int) -> None:
        self.size, self._frames = size, frames
        self._instances, self._videos = instances, instances.videos

    def __len__(self) -> int:
        return int(self._videos.lengths.sum())

    def describe(self, index: int) -> str:
        video, first = self._locate(index)
        return str(self._videos.frames(video, [first])[0])

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        video, first = self._locate(index)
        numbers = (first + frame_offsets(rng, self._frames, [1])) % self._videos.lengths[video]
        paths = self._videos.frames(video, numbers)
        size = image_size(paths[0])

        def mask(number: int, _scale: float) -> np.ndarray:
            return self._instances.mask(video, number, size)

        matrix = geometry.mirror(rng) @ geometry.random_crop(rng, size, (0.8, 1), (0.9, 1.1), crop)
        # The box lies inside the frame, so black must not bleed in at its edge.
        view, edge = (size, matrix, crop), cv2.BORDER_REPLICATE
        img = geometry.warp_clip(paths, decoder("RGB", size), *view, detail=min(size), border=edge)
        seg = geometry.warp_clip(numbers.tolist(), mask, *view, detail=None, border=edge)
        photometric.jitter_colour(rng, img, (0.3, 0.3, 0.3, 0.15))
        if rng.random() < 0.05:
            photometric.to_grey(img)
        return {"img": img, "seg": seg}

    def _locate(self, index: int) -> tuple[int, int]:
        video = int(np.searchsorted(self._videos.starts, index, side="right")) - 1
        return video, index - int(self._videos.starts[video])
