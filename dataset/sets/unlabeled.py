"""Pictures and videos with no labels."""

from collections.abc import Sequence

import numpy as np

from mattekd.dataset.augment.augmenter import (
    PERSON_SCALE,
    SCENE_SCALE,
    STILL_CHANCES,
    VIDEO_CHANCES,
    Augmenter,
)
from mattekd.dataset.sampling import Crop, Rng, Sample, Starts, back_and_forth
from mattekd.dataset.sources.identity import clips_id
from mattekd.dataset.sources.pieces import trained_on
from mattekd.dataset.sources.split import Held
from mattekd.media.footage import Footage
from mattekd.media.frames import Frame, open_frames
from mattekd.media.index import Clips
from mattekd.storage.digests import digest_of_text

_PASTE_CHANCE = 0.5


class UnlabeledSet:
    """Samples of `img`; and, to cut its people out and paste them, `scene` and the flag `paste`."""

    def __init__(
        self,
        footage: Footage,
        held: Sequence[Held],
        backgrounds: list[Clips] | None,
        size: int,
        frames: int,
    ) -> None:
        """With an empty list, scenes come from the footage itself. With None, there are none."""
        self.size, self.footage, self.backgrounds = size, footage, backgrounds
        self.held = held
        # As an array, since every forked worker would copy a list of objects.
        self._runs = np.array(
            [(clip, run.start, len(run)) for clip, run in trained_on(footage, held)]
        )
        self._starts = Starts(self._runs[:, 2], frames)
        self._moving = Augmenter(VIDEO_CHANCES, size, frames)
        self._still = Augmenter(STILL_CHANCES, size, frames)

    def __len__(self) -> int:
        return len(self._starts)

    def describe(self, index: int) -> str:
        return str(self.frames(index, np.zeros(1, dtype=int))[0])

    def fingerprint(self) -> str:
        return digest_of_text(
            *map(clips_id, (self.footage, *(self.backgrounds or ()))), self._runs.tolist()
        )

    def frames(self, index: int, offsets: np.ndarray) -> list[Frame]:
        """Return a sample's frames, which never leave its run."""
        run, first = self._starts[index]
        clip, start, length = self._runs[run]
        return self.footage.frames(clip, start + back_and_forth(first + offsets, length))

    def load(self, index: int, rng: Rng, crop: Crop, frames: int | None = None) -> Sample:
        clip = self.frames(index, self._moving.lasting(frames).offsets(rng))
        moves = self._runs[self._starts[index][0], 2] > 1
        augmenter = (self._moving if moves else self._still).lasting(frames)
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
        return self.frames(int(rng.integers(len(self))), augmenter.offsets(rng))
