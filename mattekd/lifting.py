"""From maps that a network gives at a small size to a matte, for torch's tensors and NumPy's alike.

The maps have been enlarged to the frame's pixels, and both are (N, C, ...). Their channels are the
alpha's slope and offset (He et al., 2010), and then, if there is a foreground, three each of:

- `guided`: the slope and the offset of the change from the frame to the foreground;
- `lean`: the colours of the person and of the scene nearby.
"""

from typing import Any

MAPS = ("guided_maps", "lean_maps")
"""Their names in an ONNX file, by whether the network is lean. They are not among its outputs."""


def unclamped_alpha(frame: Any, maps: Any) -> Any:
    grey = (frame[:, :1] + frame[:, 1:2] + frame[:, 2:]) * (1 / 3)
    return maps[:, :1] * grey + maps[:, 1:2]


def foreground(frame: Any, maps: Any, alpha: Any, lean: bool) -> Any:
    first, second = maps[:, -6:-3], maps[:, -3:]
    if not lean:
        return (frame + first * frame + second).clip(0, 1)
    # The person gets their share of what the two colours do not explain (Forte and Pitié, 2021).
    return (first + alpha * (frame - second - alpha * (first - second))).clip(0, 1)
