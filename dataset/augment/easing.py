"""Robert Penner's easing curves, along which an augmentation moves over a clip."""

from collections.abc import Callable

import numpy as np

from mattekd.dataset.sampling import Rng

Curve = Callable[[np.ndarray], np.ndarray]


def _bounce(t: np.ndarray) -> np.ndarray:
    arcs = ((0, 0), (1.5, 0.75), (2.25, 0.9375), (2.625, 0.984375))
    return 1 - np.min([(2.75 * (1 - t) - middle) ** 2 + top for middle, top in arcs], axis=0)


_EASE_IN: dict[str, Curve] = {
    "quad": lambda t: t**2,
    "cubic": lambda t: t**3,
    "quart": lambda t: t**4,
    "quint": lambda t: t**5,
    "sine": lambda t: 1 - np.cos(t * np.pi / 2),
    "circ": lambda t: 1 - np.sqrt(1 - t**2),
    "expo": lambda t: (t > 0) * 2 ** (10 * t - 10),
    "elastic": lambda t: (t > 0) * 2 ** (10 * t - 10) * np.cos((t - 1) * 2 * np.pi / 0.3),
    "back": lambda t: t**2 * (2.70158 * t - 1.70158),
    "bounce": _bounce,
}


def _ease_out(ease_in: Curve) -> Curve:
    return lambda t: 1 - ease_in(1 - t)


def _ease_in_out(ease_in: Curve) -> Curve:
    def curve(t: np.ndarray) -> np.ndarray:
        half = ease_in(2 * np.minimum(t, 1 - t)) / 2
        return np.where(t < 0.5, half, 1 - half)

    return curve


CURVES: dict[str, Curve] = {
    "step": lambda t: (t >= 0.5).astype(float),
    **{f"{name} in": curve for name, curve in _EASE_IN.items()},
    **{f"{name} out": _ease_out(curve) for name, curve in _EASE_IN.items()},
    **{f"{name} in-out": _ease_in_out(curve) for name, curve in _EASE_IN.items()},
}


def motion(rng: Rng, draw: Callable[[], np.ndarray], frames: int, reach: float = 1) -> np.ndarray:
    """Draw two settings (K,) and return (T, K) that go `reach` of the way from one to the other."""
    start, end = draw(), draw()
    progress = np.linspace(0, 1, frames)
    if rng.random() >= 0.2:
        progress = list(CURVES.values())[rng.integers(len(CURVES))](progress)
    return start + reach * progress[:, None] * (end - start)
