"""Turning stored pixels into a matte. What one file leaves open, the rest of its set decides."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable

import cv2
import numpy as np

from mattekd.errors import MattekdError

log = logging.getLogger(__name__)

GREY_TOLERANCE = 24
_WHITES = {"8-bit": (1, 255), "deep": (1, 255, 65535), "float": (1, 255)}
"""For each depth, the values that may stand for a solid pixel."""
_USUAL_WHITE = {"8-bit": 255, "deep": 65535, "float": 1}
_ENOUGH_VOTES = 9
_STRAY_PIXELS = 16
_MORE_THAN_NOISE = 0.02
_NEARLY_OPAQUE = 0.99 * 255


class MatteReader:
    """Knows which channel holds a set's mattes, and which value is solid in them."""

    def __init__(
        self, samples: Iterable[np.ndarray], *, ones: bool = True, numbered: bool = False
    ) -> None:
        """Let some of the set's files vote, each as the `stored` channels of `read_image`.

        Without `ones`, 8-bit files are never masks of 0 and 1. With `numbered`, they may hold
        objects by number.
        """
        self._numbered, self._noticed = numbered, set[str]()
        channels = Counter[bool]()
        whites = defaultdict[str, Counter[int]](Counter)
        for pixels in samples:
            in_alpha = _alpha_vote(pixels) if pixels.shape[2] == 4 else None
            if in_alpha is not None:
                channels[in_alpha] += 1
            values = pixels[..., 3] if in_alpha else pixels[..., 0]
            if white := self._white_vote(values):
                whites[_depth(values)][white] += 1
            if sum(votes.total() for votes in whites.values()) == _ENOUGH_VOTES:
                break
        self._in_alpha = channels[True] > channels[False] if channels else None
        self._whites = _USUAL_WHITE | {
            depth: max(votes, key=lambda white: (votes[white], white))
            for depth, votes in whites.items()
            if ones or depth != "8-bit"
        }

    @property
    def has_ones(self) -> bool:
        """Whether the set's 8-bit files are masks of 0 and 1."""
        return self._whites["8-bit"] == 1

    def __call__(self, pixels: np.ndarray, name: object, still: bool = False) -> np.ndarray:
        """Return the matte, (H, W, 1) uint8. Tiny values may end a fade, but not in a `still`."""
        if pixels.shape[2] == 4 and self._is_in_alpha(pixels, name):
            values = np.ascontiguousarray(pixels[..., 3])
        elif pixels.shape[2] == 1:
            values = pixels[..., 0]
        elif is_grey(pixels):
            values = cv2.cvtColor(np.ascontiguousarray(pixels[..., :3]), cv2.COLOR_RGB2GRAY)
        else:
            raise MattekdError(f"Cannot read {name}: a matte must be grey, and this is in colour.")
        return self._scaled(values, name, still)[..., None]

    def _is_in_alpha(self, pixels: np.ndarray, name: object) -> bool:
        for answer in (_alpha_vote(pixels), self._in_alpha):
            if answer is not None:
                return answer
        if pixels[..., 3].mean() > _NEARLY_OPAQUE:
            return bool(pixels[..., :3].min() == 255)
        self._notice(
            "%s has one matte in its grey levels and another in its transparency, which is the "
            "one used. Save it without transparency to use the grey levels.",
            name,
        )
        return True

    def _scaled(self, values: np.ndarray, name: object, still: bool) -> np.ndarray:
        depth = _depth(values)
        white = self._whites[depth]
        if depth == "8-bit" and white == 255 and values.max() > 127:
            return values
        own = self._white_vote(values) or white
        is_tiny = own < white and (values > 0).mean() > _MORE_THAN_NOISE
        if is_tiny and still:
            white = own
        elif is_tiny:
            self._notice(
                "%s is read as nearly empty: its values are tiny, and its set is taken to run "
                "from 0 to %d. If such files are masks, scale them to that range.",
                *(name, white),
            )
        elif not (self._numbered and depth == "8-bit"):
            white = max(own, white)
        scaled = np.nan_to_num(values.astype(np.float32)) * (255 / white)
        return scaled.round().clip(0, 255).astype(np.uint8)

    def _white_vote(self, values: np.ndarray) -> int | None:
        """Return the lowest white that fits all but stray pixels, or None for an empty matte."""
        lit, depth = values[values > 0], _depth(values)
        if lit.size <= values.size // 1000:
            return None
        if self._numbered and depth == "8-bit":
            return 1 if np.median(lit) < 128 else 255
        *lower, highest = _WHITES[depth]
        strays = min(_STRAY_PIXELS, lit.size // 20)
        # Compression and resampling overshoot.
        return next((white for white in lower if (lit > 2 * white).sum() <= strays), highest)

    def _notice(self, message: str, *values: object) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            log.warning(message, *values)


def _alpha_vote(pixels: np.ndarray) -> bool | None:
    """Say whether RGBA pixels have their matte in the alpha, or None if they do not tell."""
    step = max(min(pixels.shape[:2]) // 64, 1)
    few = pixels[::step, ::step]
    opaque = few[few[..., 3] > 250]
    black, white = (opaque[:, 0] < 8).sum(), (opaque[:, 0] > 247).sum()
    painted = (
        min(black, white) > 0.001 * len(opaque)
        and black + white > 0.8 * len(opaque)
        and is_grey(opaque)
    )
    transparent = bool(few[..., 3].mean() <= _NEARLY_OPAQUE)
    return None if painted == transparent else transparent


def is_grey(pixels: np.ndarray) -> bool:
    red, green, blue = (pixels[..., channel] for channel in range(3))
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    coloured = int(np.count_nonzero(spread > GREY_TOLERANCE))
    return coloured <= min(_STRAY_PIXELS, spread.size // 100)


def _depth(values: np.ndarray) -> str:
    return "8-bit" if values.dtype == np.uint8 else "float" if values.dtype.kind == "f" else "deep"
