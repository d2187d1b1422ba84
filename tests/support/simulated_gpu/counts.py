"""What the host has asked of the simulated GPU."""

import sys
from collections import Counter

calls = Counter()
"""By operator. Views and allocations, which launch nothing, are left out."""
waits = Counter()
"""The times that the host would have waited for the device, by cause and line."""


def note_wait(cause):
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(("mattekd", "deepspeed")):
        frame = frame.f_back
    waits[f"{cause} in {frame.f_globals['__name__']}:{frame.f_lineno}" if frame else cause] += 1
