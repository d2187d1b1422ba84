"""Matting samples: a foreground, its alpha and a background, augmented as in RVM."""

import numpy as np

from mattekd.dataset.augmenter import (
    PERSON_SCALE,
    PICTURE_SCALE,
    SCENE_SCALE,
    STILL_CHANCES,
    VIDEO_CHANCES,
    Augmenter,
    Chances,
)
from mattekd.dataset.foregrounds import Foregrounds
from mattekd.dataset.frames import open_frames
from mattekd.dataset.index import Clips
from mattekd.dataset.sampling import Crop, Rng, Sample


class MattingSet:
    """Samples of `fgr`, `pha` and `bgr`; or, with no clean foreground, of `img` and `pha`."""

    def __init__(
        self,
        people: Foregrounds,
        backgrounds: list[Clips],
        *,
        training: bool,
        size: int,
        frames: int,
    ) -> None:
        """Take one `Clips` for each equally likely kind of background."""
        self.size, self.people, self.backgrounds = size, people, backgrounds
        self._still = Augmenter(STILL_CHANCES, size, frames, training)
        self._moving = Augmenter(VIDEO_CHANCES if training else Chances(), size, frames, training)
        lengths = people.colour.lengths
        starts = [(clip, t) for clip in people.clips for t in range(0, lengths[clip], frames)]
        self._starts = np.array(starts)
        self._length = len(starts)
        if people.clean and lengths.max() == 1:
            self._length = max(len(starts), sum(map(len, backgrounds)))

    def __len__(self) -> int:
        return self._length

    def describe(self, index: int) -> str:
        clip, first = self._starts[index % len(self._starts)]
        return str(self.people.colour.frames(clip, [first])[0])

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        clip, first = self._starts[index % len(self._starts)]
        augmenter = self._still if self.people.colour.lengths[clip] == 1 else self._moving
        layers = self.people.open(clip, first + augmenter.offsets(rng))
        if not self.people.clean:
            img, pha = augmenter.place(rng, layers, augmenter.tracks(rng)[0], PICTURE_SCALE, crop)
            augmenter.change_pixels(rng, img, pha, np.zeros_like(img))
            return {"img": img, "pha": pha}
        scene = open_frames(augmenter.draw_scene(rng, self.backgrounds), "RGB")
        person, backdrop = augmenter.tracks(rng)
        fgr, pha = augmenter.place(rng, layers, person, PERSON_SCALE, crop)
        (bgr,) = augmenter.place(rng, [scene], backdrop, SCENE_SCALE, crop)
        augmenter.change_pixels(rng, fgr, pha, bgr)
        return {"fgr": fgr, "pha": pha, "bgr": bgr}
