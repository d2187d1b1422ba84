"""Matting samples: a foreground, its alpha and a background, augmented as in RVM."""

import numpy as np

from mattekd.dataset.augmenter import (
    PERSON_SCALE,
    SCENE_SCALE,
    STILL_CHANCES,
    VIDEO_CHANCES,
    Augmenter,
    Chances,
)
from mattekd.dataset.frames import open_frames
from mattekd.dataset.index import Clips
from mattekd.dataset.sampling import Crop, Rng, Sample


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
        self.size = size
        (self._fgr, self._pha), self._backgrounds = foregrounds, backgrounds
        if stills:
            chances = STILL_CHANCES
            count = max(len(self._fgr), sum(map(len, backgrounds)))
            starts = [(index % len(self._fgr), 0) for index in range(count)]
        else:
            chances = VIDEO_CHANCES if training else Chances()
            lengths = enumerate(self._fgr.lengths)
            starts = [(clip, first) for clip, n in lengths for first in range(0, n, frames)]
        self._starts = np.array(starts)
        self._augmenter = Augmenter(chances, size, frames, varies_speed=training)

    def __len__(self) -> int:
        return len(self._starts)

    def describe(self, index: int) -> str:
        clip, first = self._starts[index]
        return str(self._fgr.frames(clip, [first])[0])

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        clip, first = self._starts[index]
        augmenter = self._augmenter
        numbers = first + augmenter.offsets(rng)
        scene = open_frames(augmenter.draw_scene(rng, self._backgrounds), "RGB")
        colour = open_frames(self._fgr.frames(clip, numbers), "RGB")
        alpha = open_frames(self._pha.frames(clip, numbers), "L", colour.size)

        person, backdrop = augmenter.tracks(rng)
        fgr, pha = augmenter.place(rng, [colour, alpha], person, PERSON_SCALE, crop)
        (bgr,) = augmenter.place(rng, [scene], backdrop, SCENE_SCALE, crop)
        augmenter.change_pixels(rng, fgr, pha, bgr)
        return {"fgr": fgr, "pha": pha, "bgr": bgr}
