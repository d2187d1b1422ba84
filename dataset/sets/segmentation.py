"""Segmentation samples: an image `img` and its person mask `seg`, augmented as in RVM."""

from collections.abc import Collection, Sequence
from pathlib import Path

import cv2
import numpy as np

from mattekd.dataset.augment import geometry, photometric
from mattekd.dataset.sampling import Crop, Rng, Sample, Starts, frame_offsets
from mattekd.dataset.sources.annotations import Coco, VideoInstances
from mattekd.dataset.sources.identity import clips_id
from mattekd.dataset.sources.layouts import subfolder
from mattekd.dataset.sources.mattes import stored_samples
from mattekd.errors import MattekdError
from mattekd.media import index
from mattekd.media.frames import Source, open_frames
from mattekd.media.images import Size, read_image
from mattekd.media.mattes import MatteReader
from mattekd.storage.digests import digest_of_text

IGNORED = 128
"""In a mask, a pixel that counts as neither foreground nor background."""


class MaskFolder:
    """A folder of images and one of masks."""

    def __init__(
        self, folder: Path, labels: Collection[int] = (), ignored: int | None = None
    ) -> None:
        """`labels` are a numbered mask's values for the foreground; by default, all but 0."""
        images, masks = subfolder(folder, "img"), subfolder(folder, "seg")
        if images is None or masks is None:
            raise MattekdError(f"{folder} needs a folder img/ and a folder seg/ or masks/.")
        self.images, self._masks = index.paired(images, masks, stills=True)
        self._labels, self._ignored = list(labels), ignored
        self._reader = None
        if not labels and ignored is None:
            # Low values are objects by number, unless a JPEG's noise made them.
            suffixes = (self._masks.file(n).suffix.lower() for n in range(len(self._masks)))
            lossy = any(suffix in (".jpg", ".jpeg") for suffix in suffixes)
            self._reader = MatteReader(stored_samples(self._masks), numbered=not lossy)

    def masks_id(self, used: np.ndarray) -> str:
        return clips_id(self._masks, used)

    def mask(self, index: int, size: Size) -> np.ndarray:
        """Return an image's mask, as 0, 255 and `IGNORED`."""
        path = self._masks.file(index)
        if self._reader is not None:
            matte = self._reader(read_image(path, "stored", size), path, still=True)
            return (matte > 127) * np.uint8(255)
        values = read_image(path, "labels", size)
        mask = (np.isin(values, self._labels) if self._labels else values > 0) * np.uint8(255)
        return np.where(values == self._ignored, np.uint8(IGNORED), mask)


MaskedStills = Coco | MaskFolder


class StillSegmentationSet:
    """The stills of several sources, each a clip of one frame."""

    def __init__(
        self, sources: Sequence[tuple[MaskedStills, np.ndarray]], size: int, training: bool = True
    ) -> None:
        """Take each source with the numbers of its images that are in use."""
        self.size, self.sources, self._training = size, sources, training

    def __len__(self) -> int:
        return sum(len(used) for _, used in self.sources)

    def describe(self, index: int) -> str:
        source, index = self._locate(index)
        return str(source.images.file(index))

    def fingerprint(self) -> str:
        return digest_of_text(
            [(clips_id(s.images, used), s.masks_id(used)) for s, used in self.sources]
        )

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        source, index = self._locate(index)
        picture = open_frames([source.images.file(index)], "RGB")
        size = picture.size
        matrix = geometry.centred_crop(size, (0.7, 1.3), crop)
        if self._training:
            pose = geometry.affine(geometry.draw_pose(rng, 20, (1, 1), 10), size)
            flip = geometry.mirror(rng)
            matrix = flip @ geometry.random_crop(rng, size, (0.5, 1), (0.7, 1.3), crop) @ pose
        mask = Source([index], size, lambda *_: source.mask(index, size))
        img = geometry.warp_clip(picture, matrix, crop, detail=min(size))
        seg = geometry.warp_clip(mask, matrix, crop, detail=None)
        if self._training:
            photometric.jitter_colour(rng, img, (0.1, 0.1, 0.1, 0.1))
        return {"img": img, "seg": seg}

    def _locate(self, index: int) -> tuple[MaskedStills, int]:
        for source, used in self.sources:
            if index < len(used):
                return source, int(used[index])
            index -= len(used)
        raise IndexError(index)


class VideoSegmentationSet:
    """One clip for each frame of each video."""

    def __init__(
        self,
        instances: VideoInstances,
        clips: np.ndarray,
        size: int,
        frames: int,
        training: bool = True,
    ) -> None:
        """`clips` are the numbers of the videos that are in use."""
        self.size, self.instances, self.clips = size, instances, clips
        self._videos, self._frames, self._training = instances.videos, frames, training
        self._starts = Starts(self._videos.lengths[clips], 1 if training else frames)

    def __len__(self) -> int:
        return len(self._starts)

    def describe(self, index: int) -> str:
        video, first = self._locate(index)
        return str(self._videos.frames(video, [first])[0])

    def fingerprint(self) -> str:
        return digest_of_text(clips_id(self._videos, self.clips), self.instances.masks_id())

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        video, first = self._locate(index)
        numbers = (first + frame_offsets(rng, self._frames, [1])) % self._videos.lengths[video]
        pictures = open_frames(self._videos.frames(video, numbers), "RGB")
        size = pictures.size
        masks = self.instances.masks(video, numbers, size)
        matrix = geometry.mirror(rng) @ geometry.random_crop(rng, size, (0.8, 1), (0.9, 1.1), crop)
        # The box lies inside the frame, so black must not bleed in at its edge.
        edge = cv2.BORDER_REPLICATE
        img = geometry.warp_clip(pictures, matrix, crop, detail=min(size), border=edge)
        seg = geometry.warp_clip(masks, matrix, crop, detail=None, border=edge)
        if self._training:
            photometric.jitter_colour(rng, img, (0.3, 0.3, 0.3, 0.15))
            if rng.random() < 0.05:
                photometric.to_grey(img)
        return {"img": img, "seg": seg}

    def _locate(self, index: int) -> tuple[int, int]:
        place, first = self._starts[index]
        return int(self.clips[place]), first
