"""What a run holds out of its data. It is chosen once, by content, and then remembered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from mattekd.dataset.sources.identity import clip_id
from mattekd.errors import MattekdError
from mattekd.media.footage import change, spread, thumbnail
from mattekd.media.index import Clips

Role = Literal["valid", "report", "unused"]
"""To choose the best weights on; to report on; or too close to those to be trained on."""
Record = dict[str, dict[str, list[tuple[Role, int, int]]]]
"""For each kind of data and each clip's id, the role, the start and the end of what is held out."""

_MOST_CLIPS, _MOST_STILLS = 10, 500
_COMPARED, _COPY = 256, 0.3
"""So many clips are looked at for edited copies, which change less than this."""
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
    used_all_footage: bool = False
    """Such a run held none of its footage out, unless it stored labels."""

    def held_out(
        self,
        kind: str,
        clips: Clips,
        choose: Callable[[Sequence[str]], Iterable[Held]] | None,
        id_of: Callable[[int], str] | None = None,
    ) -> list[Held]:
        """Return all that must not be trained on. `choose` gets the ids, if the set is new.

        A set that is trained on whole is recorded too, so that no later run validates on it.
        """
        known, id_of = self.record.setdefault(kind, {}), id_of or partial(clip_id, clips)
        if choose is None and not any(known.values()):  # No need to read every file.
            known |= {id_of(clip): [] for clip in spread(range(len(clips)), _WITNESSES)}
            return []
        ids = [id_of(clip) for clip in range(len(clips))]
        if choose and known.keys().isdisjoint(ids):
            for clip, role, numbers in choose(ids):
                known.setdefault(ids[clip], []).append((role, numbers.start, numbers.stop))
        for witness in sorted(ids)[:: len(ids) // _WITNESSES + 1]:
            known.setdefault(witness, [])
        originals = distinct(ids)
        held = [
            Held(clip, role if originals[own] == clip else "unused", range(start, stop))
            for clip, own in enumerate(ids)
            for role, start, stop in known.get(own, ())
        ]
        return [*held, *_edited_copies(clips, held)]

    def divide(
        self, kind: str, clips: Clips, wanted: bool, id_of: Callable[[int], str] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the whole clips to train on, and of those to validate on."""

        def choose(ids: Sequence[str]) -> Iterable[Held]:
            most = _MOST_CLIPS if clips.lengths.max() > 1 else _MOST_STILLS
            originals, longest = distinct(ids), clips.lengths.sum() / 4
            short = {own: n for own, n in originals.items() if clips.lengths[n] <= longest}
            chosen = tenth(short, most) if len(originals) >= 5 else []
            chosen = list(range(4, len(ids), 10)) if self.by_position else chosen
            yield from (Held(clip, "valid", range(clips.lengths[clip])) for clip in chosen)

        held = self.held_out(kind, clips, choose if wanted else None, id_of)
        valid = [each.clip for each in held if each.role == "valid"]
        return np.setdiff1d(range(len(clips)), [each.clip for each in held]), np.unique(valid)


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


def _edited_copies(clips: Clips, held: Sequence[Held]) -> Iterator[Held]:
    """Find resized and re-encoded copies, and bursts, among the clips of like length and name."""
    middle, taken = cache(lambda clip: middle_of(clips, clip)), {each.clip for each in held}
    by_name = sorted(range(len(clips)), key=lambda clip: clips.file(clip).name)
    places = np.argsort(by_name)
    for clip in sorted(taken):
        alike = np.flatnonzero(clips.lengths == clips.lengths[clip])
        alike = alike[np.argsort(abs(places[alike] - places[clip]), kind="stable")]
        near = alike[1 : 1 + max(_COMPARED // len(taken), 2)].tolist()
        copies = [other for other in near if change(middle(clip), middle(other)) < _COPY]
        if len(copies) <= max(len(near) // 2, 1):  # If most look like it, the camera is fixed.
            for own in (each for each in held if each.clip == clip):
                yield from (Held(n, "unused", own.numbers) for n in copies if n not in taken)


def middle_of(clips: Clips, clip: int) -> np.ndarray:
    """Return a thumbnail of a clip's middle frame, which is black if it cannot be read."""
    with suppress(MattekdError):
        return thumbnail(clips.frames(clip, [clips.lengths[clip] // 2])[0])
    return np.zeros((32, 32, 3), np.uint8)
