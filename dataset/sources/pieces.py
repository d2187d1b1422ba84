"""Dividing unlabelled footage: what is held out, and which frames are worth labelling."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mattekd.dataset.sampling import seeded
from mattekd.dataset.sources.identity import file_id
from mattekd.dataset.sources.split import Held, Role, Split, distinct, middle_of, tenth
from mattekd.errors import MattekdError
from mattekd.media.footage import Footage, Piece, spread, spread_runs
from mattekd.media.index import Clips

log = logging.getLogger(__name__)

_MOST_CLIPS, _MOST_STILLS = 6, 40
_LONG = (300, 1800)
"""A clip is long if it has a tenth of all frames, within these limits."""
_FEWEST_FRAMES, _MOST_FRAMES = 8, 100
"""Of a clip or a stretch, that are scored."""
_MOST_GAP = 150
_VALIDATION_SHARE = 1 / 8
_PIECE_FRAMES, _STRIDE = 16, 2
"""Neighbouring frames teach nearly the same, so every other one is labelled."""


def hold_out_footage(footage: Footage, split: Split, wanted: bool = True) -> list[Held]:
    """Return all that must not be trained on. Unless `wanted`, that is only what it was before."""
    choose = partial(_by_position if split.by_position else _choose, footage)
    return split.held_out(
        "footage", footage, choose if wanted and not split.used_all_footage else None
    )


def apart_from(scenes: Sequence[Clips], footage: Footage, held: Sequence[Held]) -> list[Clips]:
    """Return the backgrounds but for held-out files, which may lie in both folders."""
    if not (scenes and held):
        return list(scenes)
    taken = {file_id(file) for clip in {each.clip for each in held} for file in footage.files(clip)}
    kept = [
        kind.only([clip for clip in range(len(kind)) if file_id(kind.file(clip)) not in taken])
        for kind in scenes
    ]
    if count := sum(map(len, scenes)) - sum(map(len, kept)):
        log.info("%d background(s) are held out as footage, so nobody is pasted on them.", count)
    return [kind for kind in kept if len(kind)]


def trained_on(footage: Footage, held: Sequence[Held]) -> list[Piece]:
    """Return the longest runs of frames that are not held out."""
    taken: dict[int, list[range]] = {}
    for clip, _, numbers in sorted(held, key=lambda each: each.numbers.start):
        taken.setdefault(clip, []).append(numbers)
    pieces = []
    for clip, length in enumerate(footage.lengths.tolist()):
        start = 0
        for numbers in (*taken.get(clip, ()), range(length, length)):
            if numbers.start > start:
                pieces.append(Piece(clip, range(start, numbers.start)))
            start = max(start, numbers.stop)
    if not pieces:
        raise MattekdError(f"All of {footage.root} is held out, so nothing is left to train on.")
    return pieces


def scored(
    held: Sequence[Held], role: Role, frames: int, stills: int = _MOST_STILLS
) -> list[Piece]:
    """Return about so many frames from all over the role's clips, and its stills.

    Where there was too little to give the report its own, it gets the validation's.
    """

    def stretches(moving: bool) -> list[Held]:
        own = [each for each in held if (len(each.numbers) > 1) == moving]
        return [h for h in own if h.role == role] or [h for h in own if h.role == "valid"]

    chosen = spread(stretches(moving=True), max(frames // _FEWEST_FRAMES, 4))
    length = min(max(frames // max(len(chosen), 1), _FEWEST_FRAMES), _MOST_FRAMES)
    pieces = []
    for clip, _, numbers in (*chosen, *spread(stretches(moving=False), stills)):
        count = 1 if len(numbers) <= length else min(max(length // _PIECE_FRAMES, 1), 3)
        runs = spread_runs(len(numbers), count, length // count)
        pieces += [Piece(clip, numbers[run.start : run.stop]) for run in runs]
    return pieces


def choose_pieces(
    footage: Footage, held: Sequence[Held], most_frames: int
) -> tuple[list[Piece], list[Piece]]:
    """Return what to label for training and for validation, about so many frames in all."""
    valid = scored(held, "valid", int(_VALIDATION_SHARE * most_frames))
    most_frames -= min(frames_in(valid), most_frames // 2)
    free = trained_on(footage, held)
    moving, still = (_in_turn(clips, free) for clips in _by_kind(footage))
    moving = moving[
        : max(most_frames // 2, most_frames - len(still), _PIECE_FRAMES) // _PIECE_FRAMES
    ]
    train = moving + still[: max(most_frames - frames_in(moving), 1)]
    return [train[i] for i in seeded("pieces").permutation(len(train))], valid


def frames_in(pieces: Sequence[Piece]) -> int:
    return sum(len(piece.numbers) for piece in pieces)


def _choose(footage: Footage, ids: Sequence[str]) -> Iterator[Held]:
    """Hold out whole clips and stills where there are enough, and stretches of long clips."""
    lengths = {own: int(footage.lengths[clip]) for own, clip in distinct(ids).items()}
    total = sum(length for length in lengths.values() if length > 1)
    longest = min(np.clip(total / 10, *_LONG), total / 2)
    short, stills, divided = (dict[str, int]() for _ in range(3))
    for own, clip in distinct(ids).items():
        (stills if lengths[own] == 1 else short if lengths[own] <= longest else divided)[own] = clip
    if len(short) < 3:
        divided |= short
    yield from _whole(footage, short, _MOST_CLIPS)
    yield from _whole(footage, stills, _MOST_STILLS)
    for own in sorted(own for own in divided if lengths[own] >= _FEWEST_FRAMES)[:_MOST_CLIPS]:
        yield from _stretches(divided[own], lengths[own])


def _whole(footage: Footage, clips: dict[str, int], most: int) -> Iterator[Held]:
    roles: tuple[Role, ...] = ("valid", "report")
    for role in roles[: len(clips) // 3]:
        chosen = tenth(clips, most, last=role == "report")
        while blank := [clip for clip in chosen if middle_of(footage, clip).std() < 2]:
            clips = {own: clip for own, clip in clips.items() if clip not in blank}
            chosen = tenth(clips, most, last=role == "report")
        clips = {own: clip for own, clip in clips.items() if clip not in chosen}
        yield from (Held(clip, role, range(footage.lengths[clip])) for clip in chosen)


def _stretches(clip: int, length: int) -> Iterator[Held]:
    """Hold out an eighth at most, in evenly spread stretches, with a gap on both sides of each."""
    count = 1 if length < 160 else 2 * min(max(length // 150, 2), 4)
    share = length // (8 * count)
    gap = min(share, _MOST_GAP)
    for number, run in enumerate(spread_runs(length, count, min(max(share, 2), _MOST_FRAMES))):
        yield Held(clip, "report" if number % 2 else "valid", run)
        yield Held(clip, "unused", range(run.start - gap, run.stop + gap))


def _by_position(footage: Footage, _ids: Sequence[str]) -> Iterator[Held]:
    """What runs held out whose checkpoints have no record. They knew no folders of frames."""
    roles: tuple[Role, ...] = ("valid", "report")
    for kind, most in zip(_by_kind(footage), (_MOST_CLIPS, _MOST_STILLS), strict=True):
        clips = kind[footage.is_one_file[kind]].tolist()
        count = min(max(len(clips) // 10, len(clips) >= 3), most)
        for role, place in zip(roles[: len(clips) // 3], (1, 3), strict=False):
            for clip in (clips[(4 * n + place) * len(clips) // (4 * count)] for n in range(count)):
                yield Held(clip, role, range(min(footage.lengths[clip], _MOST_FRAMES)))
                yield Held(clip, "unused", range(footage.lengths[clip]))
        if len(clips) in (1, 2) and (length := footage.lengths[clips[0]]) >= _FEWEST_FRAMES:
            yield Held(clips[0], "valid", range(min(length // 4, _MOST_FRAMES)))


def _by_kind(footage: Footage) -> tuple[np.ndarray, np.ndarray]:
    return np.flatnonzero(footage.lengths > 1), np.flatnonzero(footage.lengths == 1)


def _in_turn(clips: np.ndarray, free: Sequence[Piece]) -> list[Piece]:
    """Cut clips into pieces, in an order in which none gives a second before all have given one."""
    rng, span, turns = seeded("turns"), _PIECE_FRAMES * _STRIDE, list[tuple[int, Piece]]()
    cut: dict[int, list[Piece]] = {}
    for clip, run in free:
        for first in range(0, max(len(run) - span // 2, 1), span):
            cut.setdefault(clip, []).append(Piece(clip, run[first : first + span : _STRIDE]))
    for clip in rng.permutation(clips).tolist():
        own = cut.get(clip, [])
        turns += enumerate(own[place] for place in rng.permutation(len(own)))
    return [piece for _, piece in sorted(turns, key=lambda each: each[0])]
