"""The C library of runtime/mattekd.h, from Python. It needs no torch."""

import ctypes
import os
import weakref
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from mattekd.errors import BadValueError, MattekdError
from mattekd.inference.bits.building import built_library

_SIGNATURES = {
    "error": (c_char_p, []),
    "open": (c_int, [c_char_p, POINTER(c_void_p)]),
    "matte": (c_int, [c_void_p, c_void_p, c_int, c_int, c_size_t, c_double, c_void_p, c_void_p]),
    "matte_floats": (c_int, [c_void_p, c_void_p, c_int, c_int, c_double, c_void_p]),
    "frame_size": (c_int, [c_void_p]),
    "set_threads": (c_int, [c_void_p, c_int]),
    "reset": (None, [c_void_p]),
    "close": (None, [c_void_p]),
}


class BitsModel:
    """A `.bits` file, and its memory of one clip. A ratio of None aims at `frame_size`."""

    fixed_size, has_foreground = None, True

    def __init__(self, path: Path, threads: int = 1) -> None:
        self._path, self._threads = path, threads
        self._library = load_library(os.environ.get("MATTEKD_LIBRARY"))
        self._model = c_void_p()
        self._check(self._library.mattekd_open(os.fsencode(path), byref(self._model)))
        # Not at exit, when another thread may still be matting.
        weakref.finalize(self, self._library.mattekd_close, self._model).atexit = False
        self.frame_size: int = self._library.mattekd_frame_size(self._model)
        self._check(self._library.mattekd_set_threads(self._model, threads))

    def __copy__(self) -> "BitsModel":
        """The library keeps the states, so a copy needs a model of its own."""
        return BitsModel(self._path, self._threads)

    def reset(self) -> None:
        self._library.mattekd_reset(self._model)

    def matte(self, frame: np.ndarray, ratio: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Take RGB (H, W, 3) in uint8, and return the foreground like it and the alpha (H, W)."""
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
            raise BadValueError(
                f"A frame is (H, W, 3) of uint8, not {frame.shape} of {frame.dtype}."
            )
        frame, (height, width) = np.ascontiguousarray(frame), frame.shape[:2]
        fgr, pha = np.empty_like(frame), np.empty((height, width), np.uint8)
        source = frame.ctypes.data, width, height, 3 * width
        results = pha.ctypes.data, fgr.ctypes.data
        self._check(self._library.mattekd_matte(self._model, *source, ratio or 0, *results))
        return fgr, pha

    def matte_floats(
        self, planes: np.ndarray, ratio: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take RGB (3, H, W) in [0, 1], and return the foreground, and the alpha (1, H, W)."""
        if planes.ndim != 3 or len(planes) != 3:
            raise BadValueError(f"A frame of floats is (3, H, W), not {planes.shape}.")
        planes, (height, width) = np.ascontiguousarray(planes, np.float32), planes.shape[1:]
        result = np.empty((4, height, width), np.float32)
        arguments = planes.ctypes.data, width, height, ratio or 0, result.ctypes.data
        self._check(self._library.mattekd_matte_floats(self._model, *arguments))
        return result[:3], result[3:]

    def _check(self, status: int) -> None:
        if status:
            raise MattekdError(os.fsdecode(self._library.mattekd_error()))


@cache
def load_library(prebuilt: str | None = None) -> ctypes.CDLL:
    path = prebuilt or str(built_library())
    try:
        library = ctypes.CDLL(path)
        for name, types in _SIGNATURES.items():
            function = getattr(library, f"mattekd_{name}")
            function.restype, function.argtypes = types
    except (OSError, AttributeError) as error:
        source = "MATTEKD_LIBRARY" if prebuilt else "the 1-bit runtime"
        raise MattekdError(f"Cannot load {source}: {error}.") from error
    return library
