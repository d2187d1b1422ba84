"""Dividing unlabelled footage: what is held out, and which frames are worth labelling."""

from typing import NamedTuple

import numpy as np

from mattekd.dataset.sampling import seeded
from mattekd.media.index import Clips

_MOST_HELD_OUT = {"videos": 6, "photographs": 40}
_LONGEST_HELD_OUT, _SHORTEST_HELD_OUT = 100, 8
_VALIDATION_SHARE = 1 / 8
_PIECE_FRAMES, _STRIDE = 16, 2
"""Neighbouring frames teach nearly the same, so every other one is labelled."""


class Piece(NamedTuple):
    """A single picture, or some frames of a clip."""

    clip: int
    numbers: range


class HeldOut(NamedTuple):
    valid: list[Piece]
    """What the best weights are chosen on."""
    report: list[Piece]
    """What nothing is chosen on, unless there are so few files that it repeats `valid`."""


def hold_out_footage(footage: Clips) -> HeldOut:
    """Set aside a tenth of the files twice over or, of one or two videos, the first's beginning."""
    held = HeldOut([], [])
    for kind, clips in _by_kind(footage).items():
        count = min(max(len(clips) // 10, len(clips) >= 3), _MOST_HELD_OUT[kind])
        valid, report = (
            [
                Piece(clip, range(min(footage.lengths[clip], _LONGEST_HELD_OUT)))
                for clip in clips[(4 * np.arange(count) + place) * len(clips) // max(4 * count, 1)]
            ]
            for place in (1, 3)
        )
        if kind == "videos" and len(clips) in (1, 2) and footage.lengths[clips[0]] >= 8:
            valid = [Piece(clips[0], range(min(footage.lengths[clips[0]] // 4, _LONGEST_HELD_OUT)))]
        held.valid.extend(valid)
        held.report.extend(report if len(clips) >= 6 else valid)
    return held


def choose_pieces(footage: Clips, most_frames: int) -> tuple[list[Piece], list[Piece]]:
    """Return what to label for training and for validation, about so many frames in all."""
    held = hold_out_footage(footage)
    videos = max(sum(len(piece.numbers) > 1 for piece in held.valid), 1)
    length = max(int(_VALIDATION_SHARE * most_frames) // videos, _SHORTEST_HELD_OUT)
    valid = [Piece(clip, numbers[:length]) for clip, numbers in held.valid]
    most_frames -= min(_frames_in(valid), most_frames // 2)

    kinds = _by_kind(footage)
    starts = np.zeros(len(footage), int)
    for clip, numbers in (*held.valid, *held.report):
        starts[clip] = len(numbers) if len(kinds["videos"]) < 3 else footage.lengths[clip]
    moving, still = (_in_turn(footage, clips, starts) for clips in kinds.values())
    moving = moving[
        : max(most_frames // 2, most_frames - len(still), _PIECE_FRAMES) // _PIECE_FRAMES
    ]
    train = moving + still[: max(most_frames - _frames_in(moving), 1)]
    return [train[i] for i in seeded("pieces").permutation(len(train))], valid


def _by_kind(footage: Clips) -> dict[str, np.ndarray]:
    is_video = footage.lengths > 1
    return {"videos": np.flatnonzero(is_video), "photographs": np.flatnonzero(~is_video)}


def _in_turn(footage: Clips, clips: np.ndarray, starts: np.ndarray) -> list[Piece]:
    """Cut clips into pieces, in an order in which none gives a second before all have given one."""
    rng, span, turns = seeded("turns"), _PIECE_FRAMES * _STRIDE, []
    for clip in rng.permutation(clips).tolist():
        start, end = int(starts[clip]), int(footage.lengths[clip])
        firsts = range(start, max(end - span // 2, min(start + 1, end)), span)
        for turn, first in enumerate(rng.permutation(firsts).tolist()):
            turns.append((turn, Piece(clip, range(first, min(first + span, end), _STRIDE))))
    return [piece for _, piece in sorted(turns, key=lambda each: each[0])]


def _frames_in(pieces: list[Piece]) -> int:
    return sum(len(piece.numbers) for piece in pieces)
