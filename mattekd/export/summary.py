"""The lines with which `mattekd export` ends."""

from pathlib import Path

from mattekd.export.timing import frame_times
from mattekd.inference.loading import load_predictor
from mattekd.paths import user_path

_SIZE = 512, 288
_ROUNDS = 3


def describe_export(path: Path, error: float, on_footage: bool) -> str:
    """Give the file's size and time, and say whether its difference from the weights matters."""
    file = user_path(path)
    predictor = load_predictor(file, "cpu", threads=1)
    width, height = size = predictor.fixed_size or _SIZE
    (milliseconds,) = frame_times([(predictor, None)], size, _ROUNDS)
    mad = 1000 * error
    difference = (
        f"On the footage its alpha differs from the weights' by {mad:.1f} MAD"
        if on_footage
        else f"On generated frames it differs from the weights by at most {max(mad, 0.01):.2f} MAD"
    )
    return (
        f"Wrote {path}: {file.stat().st_size / 1e6:.2f} MB, and {milliseconds:.1f} ms for a frame "
        f"of {width}×{height} on one thread of this machine.\n"
        f"{difference} (thousandths of the full range). {_verdict(mad)}"
    )


def _verdict(mad: float) -> str:
    if mad <= 2:
        return "That is nothing to worry about."
    if mad <= 10:
        return "That may show at the edges. `mattekd compare` shows both on your footage."
    return "That is enough to see. Check it with `mattekd compare` before you ship the file."
