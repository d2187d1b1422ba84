"""Reading all the mattes of a set in one way."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from mattekd.dataset.sampling import Starts
from mattekd.errors import MattekdError
from mattekd.media.frames import Frame, Source, open_frames
from mattekd.media.images import Size
from mattekd.media.index import Clips
from mattekd.media.mattes import MatteReader

_MOST_SAMPLES = 128


def stored_samples(clips: Clips) -> Iterator[np.ndarray]:
    """Yield frames from all over a set, the same ones each time, for a `MatteReader` to judge."""
    starts = Starts(clips.lengths, 1)
    total = len(starts)
    for place in np.random.default_rng(0).choice(total, min(total, _MOST_SAMPLES), replace=False):
        clip, number = starts[place]
        with suppress(MattekdError):  # Whoever needs this frame will report it.
            source = open_frames(clips.frames(clip, [number]), "stored")
            yield source.decode(source.frames[0], 1)


def open_mattes(
    reader: MatteReader, frames: Sequence[Frame], size: Size | None = None, still: bool = False
) -> Source:
    stored = open_frames(frames, "stored", size)
    return stored._replace(
        decode=lambda frame, scale: reader(stored.decode(frame, scale), frame, still)
    )
