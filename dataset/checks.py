"""Finding, before a job is queued, what in a set would stop or spoil training."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sets.segmentation import IGNORED, StillSegmentationSet, VideoSegmentationSet
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.dataset.sources.foregrounds import Foregrounds
from mattekd.dataset.unreadable import require_readable
from mattekd.errors import MattekdError, blaming
from mattekd.media.footage import Piece, spread
from mattekd.media.frames import open_frames
from mattekd.media.images import image_size, read_image
from mattekd.media.index import Clips

_CHUNK = 16
_SMALL = 1 / 8
_FAINT = 32
_GLANCES = (12, 500)
Checkable = Foregrounds | Clips | StillSegmentationSet | VideoSegmentationSet


class Origin(NamedTuple):
    """One of the folders that a set draws on."""

    clips: Clips
    data: Checkable
    identity: tuple[object, ...]
    """Equal for two sets that read the same files in the same way."""


class Finding(NamedTuple):
    """What reading one piece showed."""

    name: str
    problem: str | None = None
    frames: int = 0
    digests: tuple[bytes, ...] = ()
    """Of its pictures."""
    peak: int | None = None
    """Its label's highest value."""
    inverted: bool = False
    clip: int = 0


def origins_of(samples: SampleSet) -> Iterator[Origin]:
    def origin(clips: Clips, data: Checkable, used: np.ndarray | None = None) -> Origin:
        chosen = None if used is None else used.tobytes()
        return Origin(clips, data, (clips.root, type(data), clips.lengths.tobytes(), chosen))

    if isinstance(samples, MattingSet):
        yield origin(samples.people.colour, samples.people, samples.people.clips)
        yield from (origin(kind, kind) for kind in samples.backgrounds)
    elif isinstance(samples, UnlabeledSet):
        yield from (origin(k, k) for k in (samples.footage, *(samples.backgrounds or ())))
    elif isinstance(samples, VideoSegmentationSet):
        yield origin(samples.instances.videos, samples, samples.clips)
    elif isinstance(samples, StillSegmentationSet):
        for source, used in samples.sources:
            yield origin(source.images, StillSegmentationSet([(source, used)], samples.size), used)


def spot_check(sets: Mapping[str, SampleSet], most_unreadable: float) -> None:
    """Refuse a set of which a few frames show that it would stop or spoil training."""
    seen = set()
    for name, samples in sets.items():
        for origin in origins_of(samples):
            if origin.identity in seen:
                continue
            seen.add(origin.identity)
            pieces = pieces_of(origin.data)
            # A second, longer look before refusing: a wanted class may be in few of the masks.
            for count in _GLANCES:
                findings = [examine(origin.data, piece) for piece in first_frames(pieces, count)]
                if not (verdict(findings) or any(finding.problem for finding in findings)):
                    break
            with blaming(f"In the {name} set: "):
                problems = [finding.problem for finding in findings if finding.problem]
                require_readable(problems, len(findings) - len(problems), most_unreadable)
                require_readable(origin.clips.left_out.values(), len(origin.clips), most_unreadable)
            if problem := verdict(findings):
                raise MattekdError(f"In the {name} set, {problem}")


def pieces_of(data: Checkable, whole_videos: bool = False) -> list[Piece]:
    """To read everything, keep videos whole: each piece of one is decoded from a keyframe on."""
    if isinstance(data, StillSegmentationSet):
        return [Piece(index, range(1)) for index in range(len(data))]
    if isinstance(data, Clips):
        clips, used = data, np.arange(len(data))
    else:
        clips = data.colour if isinstance(data, Foregrounds) else data.instances.videos
        used = data.clips
    lengths, in_video = clips.lengths, clips.is_one_file
    if isinstance(data, Foregrounds) and data.alpha is not None:
        in_video = in_video | data.alpha.is_one_file
    steps = np.where(in_video & whole_videos, lengths, _CHUNK)
    return [
        Piece(clip, range(first, min(first + steps[clip], lengths[clip])))
        for clip in used.tolist()
        for first in range(0, lengths[clip], steps[clip])
    ]


def first_frames(pieces: Sequence[Piece], count: int) -> list[Piece]:
    """Return the first frames of at most `count` pieces, from all over the set."""
    return [Piece(clip, numbers[:1]) for clip, numbers in spread(pieces, count)]


def examine(data: Checkable, piece: Piece) -> Finding:
    names: list[str] = []
    digests, peak, first = [], 0, None
    try:
        for name, picture, label in _read(data, piece):
            names.append(name)
            if picture.std() > 2:
                digests.append(hashlib.blake2b(picture.tobytes(), digest_size=8).digest())
            if label is not None:
                first = label.squeeze() if first is None else first
                peak = max(peak, int(label.max()))
    except MattekdError as error:
        return Finding("", str(error))
    if first is None:
        return Finding(names[0], None, len(names), tuple(digests))
    height, width = first.shape
    middle = first[height // 3 : -height // 3, width // 3 : -width // 3]
    inverted = middle.size > 0 and first[0].mean() > 200 and middle.mean() < 100
    return Finding(names[0], None, len(names), tuple(digests), peak, inverted, piece.clip)


def faint_clips(findings: Sequence[Finding]) -> list[str]:
    """Name the clips and stills whose labels are faint throughout, as when sets are merged."""
    labelled = sorted((each for each in findings if each.peak), key=lambda each: each.peak or 0)
    brightest = {each.clip: each for each in labelled}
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


def _read(data: Checkable, piece: Piece) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    """Yield each frame's name, picture and label."""
    # After the clip's first frame, whose size all must have.
    numbers = np.array([0, *piece.numbers])
    if isinstance(data, StillSegmentationSet):
        source, index = data.locate(piece.clip)
        path = source.images.file(index)
        mask = source.mask(index, image_size(path))
        yield str(path), read_image(path, "RGB", scale=_SMALL), np.where(mask == IGNORED, 0, mask)
    elif isinstance(data, Foregrounds):
        colour, alpha = data.open(piece.clip, numbers)
        for picture, matte in zip(colour.frames[1:], alpha.frames[1:], strict=True):
            yield str(picture), colour.decode(picture, _SMALL), alpha.decode(matte, _SMALL)
    else:
        clips = data if isinstance(data, Clips) else data.instances.videos
        colour = open_frames(clips.frames(piece.clip, numbers), "RGB")
        for number, picture in zip(piece.numbers, colour.frames[1:], strict=True):
            label = (
                None
                if isinstance(data, Clips)
                else data.instances.mask(piece.clip, number, colour.size)
            )
            yield str(picture), colour.decode(picture, _SMALL), label
