"""Learning-rate schedules, as a factor on every group's rate."""

import math

from mattekd.config.sections.optimisation import OptimisationSettings


def rate_factor(settings: OptimisationSettings, iteration: int, horizon: int) -> float:
    """Return the factor for an iteration counted from 0. Past the horizon it stays as it ended."""
    warmup = settings.warmup_steps
    if iteration < warmup:
        return (iteration + 1) / warmup
    done = min((iteration - warmup) / max(horizon - warmup, 1), 1)
    match settings.lr_schedule:
        case "step":
            interval = settings.lr_step_interval or math.ceil(horizon / 3)
            return settings.lr_step_factor ** (min(iteration, horizon - 1) // interval)
        case "polynomial":
            return (1 - done) ** settings.lr_power
        case "cosine":
            return (1 + math.cos(math.pi * done)) / 2
    return 1.0


def hard_share(settings: OptimisationSettings, done: float) -> float:
    """Return the share of pixels that count: all until a fifth is done, and fewest from half."""
    return 1 + (settings.hard_pixel_share - 1) * min(max((done - 0.2) / 0.3, 0), 1)
