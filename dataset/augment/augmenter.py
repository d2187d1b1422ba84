"""RVM's augmentation of a person and a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mattekd.dataset.augment import geometry, photometric
from mattekd.dataset.augment.easing import motion
from mattekd.dataset.sampling import SPEEDS, Crop, Rng, frame_offsets
from mattekd.media.frames import Frame, Source
from mattekd.media.index import Clips

PERSON_SCALE, SCENE_SCALE, PICTURE_SCALE = (0.5, 1), (1, 1.5), (0.8, 1.25)
Tracks = list[np.ndarray]
"""Motions to apply in turn, each the poses (T, 5) of a clip."""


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
STILL_CHANCES = replace(
    VIDEO_CHANCES, foreground_motion=0.95, noise=0.05, grey=0.03, sharpness=0.05
)


def draw_track(rng: Rng, frames: int) -> np.ndarray:
    """Draw the poses (T, 5) of one motion."""
    return motion(rng, lambda: geometry.draw_pose(rng, 10, (0.9, 1.1), 5), frames)


@dataclass(frozen=True)
class Augmenter:
    chances: Chances
    size: int
    frames: int
    varies_speed: bool = True

    def lasting(self, frames: int | None) -> "Augmenter":
        return self if frames is None else replace(self, frames=frames)

    def offsets(self, rng: Rng) -> np.ndarray:
        """Draw each frame's distance from a clip's start."""
        if self.varies_speed:
            return frame_offsets(rng, self.frames, SPEEDS)
        return np.arange(self.frames)

    def draw_scene(self, rng: Rng, backgrounds: Sequence[Clips]) -> list[Frame]:
        """Draw the frames of a background, from one of several equally likely kinds."""
        kind = backgrounds[int(rng.integers(len(backgrounds)))]
        scene = int(rng.integers(len(kind)))
        return kind.frames(scene, rng.integers(kind.lengths[scene]) + self.offsets(rng))

    def tracks(self, rng: Rng) -> tuple[Tracks, Tracks]:
        """Draw how the person and the scene move."""
        camera = self._motion(rng, self.chances.camera_motion)
        person = [*self._motion(rng, self.chances.foreground_motion), *camera]
        return person, [*self._motion(rng, self.chances.background_motion), *camera]

    def place(
        self,
        rng: Rng,
        layers: Sequence[Source],
        tracks: Tracks,
        scale: tuple[float, float],
        crop: Crop,
        roam: bool = False,
    ) -> list[np.ndarray]:
        """Move all layers along the tracks, then pose, crop and mirror them, in one warp.

        With `roam`, the crop lies anywhere along the picture's long side, and not at its centre.
        """
        size = layers[0].size
        matrices = np.eye(3)
        if roam:
            matrices = geometry.shift(*rng.uniform(-0.5, 0.5) * (np.array(size) - min(size)))
        for track in tracks:
            matrices = np.stack([geometry.affine(pose, size) for pose in track]) @ matrices
        still = geometry.affine(geometry.draw_pose(rng, 10, scale, 5), size)
        flip = geometry.mirror(rng, self.chances.mirror)
        matrices = flip @ geometry.centred_crop(size, (0.9, 1.1), crop) @ still @ matrices
        return [geometry.warp_clip(layer, matrices, crop, detail=self.size) for layer in layers]

    def change_pixels(
        self, rng: Rng, fgr: np.ndarray, pha: np.ndarray | None, bgr: np.ndarray
    ) -> None:
        chances, zoom = self.chances, max(fgr.shape[1:3]) / self.size
        person = (fgr,) if pha is None else (fgr, pha)
        if rng.random() < chances.noise:
            photometric.add_noise(rng, (fgr, bgr), zoom)
        for clip in (fgr, bgr):
            if rng.random() < chances.colour:
                photometric.move_colour(rng, clip)
        if rng.random() < chances.grey:
            photometric.to_grey(fgr)
            photometric.to_grey(bgr)
        if rng.random() < chances.sharpness:
            photometric.sharpen(rng, (*person, bgr), zoom)
        for clips in (person, (bgr,), (*person, bgr)):
            if rng.random() < chances.blur / 3:
                photometric.move_blur(rng, clips, zoom)
        if rng.random() < chances.pause:
            photometric.pause(rng, (*person, bgr))

    def _motion(self, rng: Rng, chance: float) -> Tracks:
        if rng.random() >= chance:
            return []
        return [draw_track(rng, self.frames)]
