"""Matting samples: a foreground, its alpha and a background, augmented as in RVM."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mattekd.dataset import geometry, photometric
from mattekd.dataset.easing import motion
from mattekd.dataset.images import Channels, decoder, image_size
from mattekd.dataset.index import Clips
from mattekd.dataset.sampling import SPEEDS, Crop, Rng, Sample, frame_offsets


@dataclass(frozen=True)
class Chances:
    """How likely each optional step of the augmentation is."""

    foreground_motion: float = 0
    background_motion: float = 0
    camera_motion: float = 0
    mirror: float = 0
    noise: float = 0
    colour: float = 0
    grey: float = 0
    sharpness: float = 0
    blur: float = 0
    pause: float = 0


VIDEO_CHANCES = Chances(
    foreground_motion=0.3,
    background_motion=0.15,
    camera_motion=0.15,
    mirror=0.5,
    noise=0.1,
    colour=0.3,
    grey=0.02,
    sharpness=0.1,
    blur=0.02,
    pause=0.03,
)
STILL_CHANCES = Chances(
    foreground_motion=0.95,
    background_motion=0.15,
    camera_motion=0.15,
    mirror=0.5,
    noise=0.05,
    colour=0.3,
    grey=0.03,
    sharpness=0.05,
    blur=0.02,
    pause=0.03,
)


class MattingSet:
    """Samples of `fgr`, `pha` and `bgr`, from clips (VideoMatte) or stills (ImageMatte)."""

    def __init__(
        self,
        foregrounds: tuple[Clips, Clips],
        backgrounds: list[Clips],
        *,
        stills: bool,
        training: bool,
        size: int,
        frames: int,
    ) -> None:
        """Take the paired `fgr` and `pha`, and one `Clips` for each equally likely background."""
        self.size, self._frames, self._training = size, frames, training
        (self._fgr, self._pha), self._backgrounds = foregrounds, backgrounds
        if stills:
            self._chances = STILL_CHANCES
            count = max(len(self._fgr), sum(map(len, backgrounds)))
            starts = [(index % len(self._fgr), 0) for index in range(count)]
        else:
            self._chances = VIDEO_CHANCES if training else Chances()
            lengths = enumerate(self._fgr.lengths)
            starts = [(clip, first) for clip, n in lengths for first in range(0, n, frames)]
        self._starts = np.array(starts)

    def __len__(self) -> int:
        return len(self._starts)

    def describe(self, index: int) -> str:
        clip, first = self._starts[index]
        return str(self._fgr.frames(clip, [first])[0])

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        clip, first = self._starts[index]
        numbers = first + self._offsets(rng)
        kind = self._backgrounds[rng.integers(len(self._backgrounds))]
        scene = int(rng.integers(len(kind)))
        scene_numbers = rng.integers(kind.lengths[scene]) + self._offsets(rng)

        chances = self._chances
        camera = self._motion(rng, chances.camera_motion)
        person = [*self._motion(rng, chances.foreground_motion), *camera]
        backdrop = [*self._motion(rng, chances.background_motion), *camera]
        layers: dict[Channels, list[Path]] = {
            "RGB": self._fgr.frames(clip, numbers),
            "L": self._pha.frames(clip, numbers),
        }
        fgr, pha = self._place(rng, layers, person, (0.5, 1), crop)
        (bgr,) = self._place(
            rng, {"RGB": kind.frames(scene, scene_numbers)}, backdrop, (1, 1.5), crop
        )
        self._change_pixels(rng, fgr, pha, bgr, zoom=max(crop) / self.size)
        return {"fgr": fgr, "pha": pha, "bgr": bgr}

    def _offsets(self, rng: Rng) -> np.ndarray:
        if self._training:
            return frame_offsets(rng, self._frames, SPEEDS)
        return np.arange(self._frames)

    def _motion(self, rng: Rng, chance: float) -> list[np.ndarray]:
        """Return one track of poses (T, 5), or none."""
        if rng.random() >= chance:
            return []
        return [motion(rng, lambda: geometry.draw_pose(rng, 10, (0.9, 1.1), 5), self._frames)]

    def _place(
        self,
        rng: Rng,
        layers: dict[Channels, list[Path]],
        tracks: list[np.ndarray],
        scale: tuple[float, float],
        crop: Crop,
    ) -> list[np.ndarray]:
        """Move all layers along the tracks, then pose, crop and mirror them, in one warp."""
        size = image_size(layers["RGB"][0])
        matrices = np.eye(3)
        for track in tracks:
            matrices = np.stack([geometry.affine(pose, size) for pose in track]) @ matrices
        still = geometry.affine(geometry.draw_pose(rng, 10, scale, 5), size)
        flip = geometry.mirror(rng, self._chances.mirror)
        matrices = flip @ geometry.centred_crop(size, (0.9, 1.1), crop) @ still @ matrices
        return [
            geometry.warp_clip(
                paths, decoder(channels, size), size, matrices, crop, detail=self.size
            )
            for channels, paths in layers.items()
        ]

    def _change_pixels(
        self, rng: Rng, fgr: np.ndarray, pha: np.ndarray, bgr: np.ndarray, zoom: float
    ) -> None:
        chances = self._chances
        if rng.random() < chances.noise:
            photometric.add_noise(rng, (fgr, bgr), zoom)
        for clip in (fgr, bgr):
            if rng.random() < chances.colour:
                photometric.move_colour(rng, clip)
        if rng.random() < chances.grey:
            photometric.to_grey(fgr)
            photometric.to_grey(bgr)
        if rng.random() < chances.sharpness:
            photometric.sharpen(rng, (fgr, pha, bgr), zoom)
        for clips in ((fgr, pha), (bgr,), (fgr, pha, bgr)):
            if rng.random() < chances.blur / 3:
                photometric.move_blur(rng, clips, zoom)
        if rng.random() < chances.pause:
            photometric.pause(rng, (fgr, pha, bgr))
