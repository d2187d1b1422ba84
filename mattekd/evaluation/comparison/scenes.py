"""Two scenes that footage seldom has, made from a frame of it: a green screen and an empty room."""

import cv2
import numpy as np

from mattekd.dataset.sets.labelled import beside_people
from mattekd.evaluation.comparison.entries import Entry
from mattekd.evaluation.folders import Layers
from mattekd.inference.band import Matte, composite

_SCREEN, _GREY = (0, 177, 64), 128
_SHOWINGS = 2  # So that the states are not zero.


def scene_scores(entries: list[Entry], true: Layers) -> dict[Entry, dict[str, float]]:
    """Return each entry's `spill` and `empty_mad`, as far as this frame can give them.

    The first entry cuts the people out. The room is what lies beside them, mirrored to fill it.
    """
    picture, scores = true["img"], {entry: dict[str, float]() for entry in entries}
    fgr, pha = _matte(entries[0], picture)
    pha = true["pha"][..., 0] if "pha" in true else pha
    if (edge := (pha > 5) & (pha < 250)).any():
        on_screen = composite((fgr, pha), np.full_like(picture, _SCREEN))
        for entry in entries:
            excess = _green_on_grey(_matte(entry, on_screen)) - _green_on_grey((fgr, pha))
            scores[entry]["spill"] = float(excess[edge].mean())
    if (columns := beside_people(pha)) is not None:
        strip = picture[:, columns]
        missing = picture.shape[1] - strip.shape[1]
        room = cv2.copyMakeBorder(strip, 0, 0, 0, missing, cv2.BORDER_REFLECT)
        for entry in entries:
            scores[entry]["empty_mad"] = float(_matte(entry, room)[1].mean()) / 0.255
    return scores


def _matte(entry: Entry, picture: np.ndarray) -> Matte:
    predictor, ratio = entry.case((picture.shape[1], picture.shape[0]))
    return predictor.begin([picture] * _SHOWINGS, ratio)()[-1]


def _green_on_grey(matte: Matte) -> np.ndarray:
    return composite(matte, np.full_like(matte[0], _GREY)) @ np.array([-0.5, 1, -0.5])
