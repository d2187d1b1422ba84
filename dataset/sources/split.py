"""What a run holds out of its data. It is chosen once, by content, and then remembered."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from mattekd.dataset.sources.identity import clip_id
from mattekd.media.index import Clips

Role = Literal["valid", "report", "unused"]
"""To choose the best weights on; to report on; or too close to those to be trained on."""
Record = dict[str, dict[str, list[tuple[Role, int, int]]]]
"""For each kind of data and each clip's id, the role, the start and the end of what is held out."""

_MOST_CLIPS, _MOST_STILLS = 10, 500
_WITNESSES = 16
"""So many clips that are trained on are recorded too, so that a set is known again by any."""


class Held(NamedTuple):
    clip: int
    role: Role
    numbers: range


@dataclass
class Split:
    record: Record = field(default_factory=dict)
    by_position: bool = False
    """For a run from a checkpoint that has no record: those chose by the order of the names."""

    def held_out(
        self, kind: str, ids: Sequence[str], choose: Callable[[], Iterable[Held]]
    ) -> list[Held]:
        """Return what is held out of the clips with these ids. Only a new set is chosen from."""
        known = self.record.setdefault(kind, {})
        if known.keys().isdisjoint(ids):
            for clip, role, numbers in choose():
                known.setdefault(ids[clip], []).append((role, numbers.start, numbers.stop))
        for witness in sorted(ids)[:: len(ids) // _WITNESSES + 1]:
            known.setdefault(witness, [])
        originals = distinct(ids)
        return [
            Held(clip, role if originals[own] == clip else "unused", range(start, stop))
            for clip, own in enumerate(ids)
            for role, start, stop in known.get(own, ())
        ]

    def divide(
        self, kind: str, clips: Clips, ids: Sequence[str] = (), wanted: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the whole clips to train on, and of those to validate on."""
        ids = ids or [clip_id(clips, clip) for clip in range(len(clips))]

        def choose() -> Iterable[Held]:
            most = _MOST_CLIPS if clips.lengths.max() > 1 else _MOST_STILLS
            originals = distinct(ids)
            chosen = tenth(originals, most) if len(originals) >= 5 else []
            chosen = list(range(4, len(ids), 10)) if self.by_position else chosen
            return (Held(clip, "valid", range(clips.lengths[clip])) for clip in chosen if wanted)

        held = self.held_out(kind, ids, choose)
        valid = [each.clip for each in held if each.role == "valid"]
        return np.setdiff1d(range(len(ids)), [each.clip for each in held]), np.unique(valid)


def distinct(ids: Sequence[str]) -> dict[str, int]:
    """Return each id with the first clip that has it."""
    return {own: clip for clip, own in reversed(list(enumerate(ids)))}


def tenth(clips: dict[str, int], most: int, last: bool = False) -> list[int]:
    """Return the clips whose ids lie in the first tenth of all possible ids, or in the last.

    So a clip's fate hardly depends on the others, even in a run that has no record to go by. It is
    at least one clip, and at most a fifth of them.
    """
    places = sorted(
        (abs(last - int(own, 16) / 16 ** len(own)), clip) for own, clip in clips.items()
    )
    count = min(sum(place < 0.1 for place, _ in places), len(places) // 5, most)
    return [clip for _, clip in places[: max(count, 1)]]
