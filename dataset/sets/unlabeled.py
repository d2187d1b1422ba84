"""Pictures and videos with no labels."""

from pathlib import Path

import numpy as np

from mattekd.dataset.augment.augmenter import (
    PERSON_SCALE,
    SCENE_SCALE,
    STILL_CHANCES,
    VIDEO_CHANCES,
    Augmenter,
)
from mattekd.dataset.sampling import Crop, Rng, Sample, back_and_forth
from mattekd.dataset.sources.identity import clips_id, digest
from mattekd.errors import MattekdError
from mattekd.media.frames import Frame, open_frames
from mattekd.media.index import Clips, stills_in

_PASTE_CHANCE = 0.5


class Footage:
    """All pictures and videos under a folder, cut into pieces of `frames` frames."""

    def __init__(self, root: Path, frames: int) -> None:
        self.clips, self._frames = stills_in(root), frames
        if not len(self.clips):
            raise MattekdError(f"{root} holds no pictures or videos.")
        self._ends = np.cumsum(-(-self.clips.lengths // frames))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def frames(self, piece: int, offsets: np.ndarray) -> list[Frame]:
        clip = int(np.searchsorted(self._ends, piece, side="right"))
        first = (piece - (self._ends[clip - 1] if clip else 0)) * self._frames
        return self.clips.frames(clip, back_and_forth(first + offsets, self.clips.lengths[clip]))


class UnlabeledSet:
    """Samples of `img`; and, to cut its people out and paste them, `scene` and the flag `paste`."""

    def __init__(
        self, footage: Footage, backgrounds: list[Clips] | None, size: int, frames: int
    ) -> None:
        """With an empty list, scenes come from the footage itself. With None, there are none."""
        self.size, self.footage, self.backgrounds = size, footage, backgrounds
        self._moving = Augmenter(VIDEO_CHANCES, size, frames)
        self._still = Augmenter(STILL_CHANCES, size, frames)

    @property
    def has_backgrounds(self) -> bool:
        return bool(self.backgrounds)

    def __len__(self) -> int:
        return len(self.footage)

    def describe(self, index: int) -> str:
        return str(self.footage.frames(index, np.zeros(1, dtype=int))[0])

    def fingerprint(self) -> str:
        return digest(*map(clips_id, (self.footage.clips, *(self.backgrounds or ()))))

    def load(self, index: int, rng: Rng, crop: Crop, frames: int | None = None) -> Sample:
        clip = self.footage.frames(index, self._moving.lasting(frames).offsets(rng))
        augmenter = (self._still if isinstance(clip[0], Path) else self._moving).lasting(frames)
        paste = self.backgrounds is not None and rng.random() < _PASTE_CHANCE
        person, backdrop = augmenter.tracks(rng)
        scale = PERSON_SCALE if paste else SCENE_SCALE
        (img,) = augmenter.place(rng, [open_frames(clip, "RGB")], person, scale, crop, roam=True)
        scene = np.zeros_like(img)
        if paste:
            source = open_frames(self._scene(rng, augmenter), "RGB")
            (scene,) = augmenter.place(rng, [source], backdrop, SCENE_SCALE, crop)
        augmenter.change_pixels(rng, img, None, scene)
        if self.backgrounds is None:
            return {"img": img}
        flags = np.full((len(img), 1, 1, 1), 255 * paste, np.uint8)
        return {"img": img, "scene": scene, "paste": flags}

    def _scene(self, rng: Rng, augmenter: Augmenter) -> list[Frame]:
        if self.backgrounds:
            return augmenter.draw_scene(rng, self.backgrounds)
        return self.footage.frames(int(rng.integers(len(self))), augmenter.offsets(rng))
