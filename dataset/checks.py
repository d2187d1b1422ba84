"""Finding, before a job is queued, what in a set would stop or spoil training."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sets.segmentation import (
    IGNORED,
    MaskedStills,
    StillSegmentationSet,
    VideoSegmentationSet,
)
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.dataset.unreadable import require_readable
from mattekd.errors import MattekdError, blaming
from mattekd.media.footage import Piece, spread
from mattekd.media.frames import Source, open_frames
from mattekd.media.images import Size
from mattekd.media.index import Clips

_CHUNK = 16
_SMALL = 1 / 8
_FAINT = 32
_SPOT_CHECKS = (12, 500)


class Origin(NamedTuple):
    """One of the folders that a set draws on."""

    clips: Clips
    used: Sequence[int]
    labels: Callable[[int, np.ndarray, Size], Source] | None = None
    """Opens the labels of a clip's frames, which have this size."""
    label_files: Clips | None = None

    def pieces(self, whole_videos: bool = False) -> list[Piece]:
        """To read everything, keep videos whole: each piece is decoded from a keyframe on."""
        lengths = self.clips.lengths
        in_video = self.clips.is_one_file | (self.label_files or self.clips).is_one_file
        steps = np.where(in_video & whole_videos, lengths, _CHUNK)
        return [
            Piece(clip, range(first, min(first + steps[clip], lengths[clip])))
            for clip in self.used
            for first in range(0, lengths[clip], steps[clip])
        ]


class Finding(NamedTuple):
    """What reading one piece showed."""

    piece: Piece
    name: str = ""
    problem: str | None = None
    digests: Sequence[bytes] = ()
    """Of its pictures."""
    peak: int | None = None
    """Its label's highest value."""
    inverted: bool = False


def origins_of(sets: Mapping[str, SampleSet]) -> dict[str, list[Origin]]:
    """Return each set's folders, but for those that an earlier set reads in the same way."""
    found, seen = {name: list[Origin]() for name in sets}, set()
    for name, samples in sets.items():
        for origin in _origins(samples):
            clips, used, labels, _ = origin
            if (key := (clips.root, clips.lengths.tobytes(), tuple(used), not labels)) not in seen:
                seen.add(key)
                found[name].append(origin)
    return found


def spot_check(sets: Mapping[str, SampleSet], most_unreadable: float) -> None:
    """Refuse a set of which a few frames show that it would stop or spoil training."""
    for name, origins in origins_of(sets).items():
        for origin in origins:
            pieces = origin.pieces()
            # A second, longer look before refusing: a wanted class may be in few of the masks.
            for count in _SPOT_CHECKS:
                findings = [examine(origin, piece) for piece in first_frames(pieces, count)]
                problems = [finding.problem for finding in findings if finding.problem]
                if not (problems or verdict(findings)):
                    break
            with blaming(f"In the {name} set: "):
                require_readable(problems, len(findings) - len(problems), most_unreadable)
                require_readable(origin.clips.left_out.values(), len(origin.clips), most_unreadable)
            if problem := verdict(findings):
                raise MattekdError(f"In the {name} set, {problem}")


def first_frames(pieces: Sequence[Piece], count: int) -> list[Piece]:
    """Return the first frames of at most `count` pieces, from all over the set."""
    return [Piece(clip, numbers[:1]) for clip, numbers in spread(pieces, count)]


def examine(origin: Origin, piece: Piece) -> Finding:
    numbers = np.array([0, *piece.numbers])  # All must have the size of the clip's first frame.
    digests, peaks, inverted = [], [], False
    try:
        colour = open_frames(origin.clips.frames(piece.clip, numbers), "RGB")
        labels = origin.labels(piece.clip, numbers, colour.size) if origin.labels else None
        for place in range(1, len(numbers)):
            if (picture := colour.decode(colour.frames[place], _SMALL)).std() > 2:
                digests.append(hashlib.blake2b(picture.tobytes(), digest_size=8).digest())
            if labels:
                label = labels.decode(labels.frames[place], _SMALL)
                peaks.append(int(label.max()))
                inverted |= place == 1 and _looks_inverted(label)
    except MattekdError as error:
        return Finding(piece, problem=str(error))
    return Finding(piece, str(colour.frames[1]), None, digests, max(peaks, default=None), inverted)


def faint_clips(findings: Sequence[Finding]) -> list[str]:
    """Name the clips and stills whose labels are faint throughout, as when sets are merged."""
    labelled = sorted((each for each in findings if each.peak), key=lambda each: each.peak or 0)
    brightest = {each.piece.clip: each for each in labelled}
    return [each.name for each in brightest.values() if (each.peak or 0) < _FAINT]


def verdict(findings: Sequence[Finding]) -> str | None:
    """Say what is wrong with a set's labels as a whole, if anything."""
    labelled = [finding for finding in findings if finding.peak is not None]
    if not labelled:
        return None
    example = f"for instance with {labelled[0].name}"
    if (peak := max(finding.peak or 0 for finding in labelled)) < 128:
        return (
            f"no label that was read goes above {peak} of 255 ({example}). A matte runs from 0 to "
            "255, or is 0 and 1; for masks with numbered classes see --segmentation-labels."
        )
    if len(labelled) >= 5 and sum(finding.inverted for finding in labelled) > 0.8 * len(labelled):
        return f"the labels look inverted ({example}). The person must be white."
    return None


def _origins(samples: SampleSet) -> Iterator[Origin]:
    plain: Sequence[Clips] = ()
    if isinstance(samples, MattingSet):
        people, plain = samples.people, samples.backgrounds
        yield Origin(people.colour, people.clips.tolist(), people.mattes, people.alpha)
    elif isinstance(samples, UnlabeledSet):
        plain = samples.footage, *(samples.backgrounds or ())
    elif isinstance(samples, VideoSegmentationSet):
        yield Origin(samples.instances.videos, samples.clips.tolist(), samples.instances.masks)
    elif isinstance(samples, StillSegmentationSet):
        for source, used in samples.sources:
            yield Origin(source.images, used.tolist(), partial(_counted_mask, source))
    yield from (Origin(clips, range(len(clips))) for clips in plain)


def _counted_mask(source: MaskedStills, still: int, numbers: np.ndarray, size: Size) -> Source:
    mask = source.mask(still, size)
    return Source(numbers.tolist(), size, lambda *_: np.where(mask == IGNORED, 0, mask))


def _looks_inverted(label: np.ndarray) -> bool:
    height, width = label.shape[:2]
    middle = label[height // 3 : -height // 3, width // 3 : -width // 3]
    return bool(middle.size > 0 and label[0].mean() > 200 and middle.mean() < 100)
