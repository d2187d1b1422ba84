"""Matting samples: a foreground, its alpha and a background, augmented as in RVM."""

import cv2
import numpy as np

from mattekd.dataset.augment.augmenter import (
    PERSON_SCALE,
    PICTURE_SCALE,
    SCENE_SCALE,
    STILL_CHANCES,
    VIDEO_CHANCES,
    Augmenter,
    Chances,
)
from mattekd.dataset.sampling import Crop, Rng, Sample, Starts
from mattekd.dataset.sources.foregrounds import Foregrounds
from mattekd.dataset.sources.identity import clips_id
from mattekd.media.frames import Source, open_frames
from mattekd.media.index import Clips
from mattekd.storage.digests import digest_of_text

_MISTAKES, _MISTAKE_CHANCE = ("lost", "kept"), 0.3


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
        with_mistakes: bool = False,
    ) -> None:
        """Take one `Clips` for each equally likely kind of background.

        Mistakes are blobs, often empty: `lost` moves with the person, and `kept` with the scene.
        """
        self._with_mistakes = with_mistakes
        self.size, self.people, self.backgrounds = size, people, backgrounds
        self._still = Augmenter(STILL_CHANCES, size, frames, training)
        self._moving = Augmenter(VIDEO_CHANCES if training else Chances(), size, frames, training)
        self._starts = Starts(people.colour.lengths[people.clips], frames)
        self._length = len(self._starts)
        if people.clean and people.colour.lengths.max() == 1:
            self._length = max(self._length, sum(map(len, backgrounds)))

    def __len__(self) -> int:
        return self._length

    def describe(self, index: int) -> str:
        clip, first = self._locate(index)
        return str(self.people.colour.frames(clip, [first])[0])

    def fingerprint(self) -> str:
        layers = filter(None, (self.people.colour, self.people.alpha))
        people = [clips_id(layer, self.people.clips) for layer in layers]
        return digest_of_text(people, *map(clips_id, self.backgrounds))

    def load(self, index: int, rng: Rng, crop: Crop, frames: int | None = None) -> Sample:
        clip, first = self._locate(index)
        augmenter = self._still if self.people.colour.lengths[clip] == 1 else self._moving
        augmenter = augmenter.lasting(frames)
        layers = self.people.open(clip, first + augmenter.offsets(rng))
        if not self.people.clean:
            layers += self._blobs(rng, layers[0], 2)
            person, _ = augmenter.tracks(rng)
            img, pha, *blobs = augmenter.place(rng, layers, person, PICTURE_SCALE, crop)
            augmenter.change_pixels(rng, img, pha, np.zeros_like(img))
            return {"img": img, "pha": pha, **dict(zip(_MISTAKES, blobs, strict=False))}
        scene = open_frames(augmenter.draw_scene(rng, self.backgrounds), "RGB")
        person, backdrop = augmenter.tracks(rng)
        layers += self._blobs(rng, layers[0], 1)
        fgr, pha, *lost = augmenter.place(rng, layers, person, PERSON_SCALE, crop)
        behind = [scene, *self._blobs(rng, scene, 1)]
        bgr, *kept = augmenter.place(rng, behind, backdrop, SCENE_SCALE, crop)
        augmenter.change_pixels(rng, fgr, pha, bgr)
        return {
            "fgr": fgr,
            "pha": pha,
            "bgr": bgr,
            **dict(zip(_MISTAKES, lost + kept, strict=False)),
        }

    def _locate(self, index: int) -> tuple[int, int]:
        place, first = self._starts[index % len(self._starts)]
        return self.people.clips[place], first

    def _blobs(self, rng: Rng, layer: Source, count: int) -> list[Source]:
        return [_blob(rng, layer) for _ in range(count * self._with_mistakes)]


def _blob(rng: Rng, layer: Source) -> Source:
    canvas = np.zeros((128, 128), np.uint8)
    if rng.random() < _MISTAKE_CHANCE:
        centre, axes = rng.integers(20, 108, 2).tolist(), rng.integers(5, 24, 2).tolist()
        cv2.ellipse(canvas, centre, axes, rng.uniform(0, 180), 0, 360, rng.uniform(130, 400), -1)
    blurred = cv2.GaussianBlur(canvas, (0, 0), rng.uniform(0.5, 2))
    return Source([layer.frames[0]] * len(layer.frames), layer.size, lambda *_: blurred)
