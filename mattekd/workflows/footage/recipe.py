"""Writing the trainer's recipe for the options."""

import logging
import time
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import yaml

from mattekd.config.recipes import as_recipe, read_text, shipped
from mattekd.export.int8.footage import read_footage
from mattekd.inference.in_torch import to_floats
from mattekd.media.footage import Excerpt
from mattekd.media.images import Size
from mattekd.model import MattingNetwork
from mattekd.model.architectures import architecture_of
from mattekd.model.transforms.pruning import inherit
from mattekd.storage import atomic
from mattekd.training.distributed.cluster import visible_gpus
from mattekd.workflows.footage.budget import Cuts, check_within_reach, file_bytes, fit_to_size
from mattekd.workflows.footage.options import DistillOptions
from mattekd.workflows.footage.shape import (
    Shape,
    choose_binary_shape,
    choose_shape,
    with_larger_frames,
)

log = logging.getLogger(__name__)

_LABELLING_SHARE = 0.2
"""Of --minutes."""
_FEWEST_LABELS, _VALIDATIONS, _MORE = 64, 16, 1.5
_BINARY_STEPS, _SMALLEST_BINARY_SIDE = 8000, 160
"""A 1-bit student gets larger frames than these only if there is time for so many steps."""
_COST_OF_BINARY_TRAINING = 3.2
"""For a pixel, as a multiple of what the teacher takes to matte one."""
_STEPS_AT_FULL_RATES = 300
_MEASURED_CLIPS = 48


def training_device() -> torch.device:
    return torch.device("cuda" if visible_gpus() else "cpu")


def plan(
    options: DistillOptions,
    teacher: MattingNetwork,
    size: Size,
    footage: Excerpt,
    host_seconds: float = 0,
    earlier: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the recipe: the shipped one, and what depends on the options and on this machine.

    `footage` is what may be trained on. `host_seconds` are what labelling a frame takes beside the
    teacher's own time. Of an `earlier` recipe the student stays, while its places and its labels
    follow the options.
    """
    seconds = seconds_a_frame(teacher, size, training_device())
    frames, labelled = (60 * options.minutes / each for each in (seconds, seconds + host_seconds))
    if (student := earlier) is None:
        log.info("Timing students at %d×%d.", *size)
        choose = _binary_student if options.is_binary else _float_student
        student = choose(options, teacher, size, frames)
        student |= _rounded(student, options, teacher, size, footage)
    # Training on a frame takes about as long as labelling one.
    steps = frames / _frames_a_step(student)
    if options.is_binary:
        steps *= (max(size) / student["frame_size"]) ** 2 / _COST_OF_BINARY_TRAINING
    if earlier is None and "rounded_rate" in student:
        student |= rates_for(student, steps)
    budget = {
        "max_labelled_frames": max(round(_LABELLING_SHARE * labelled), _FEWEST_LABELS),
        "validation_interval": max(round(steps / _VALIDATIONS), 100),
    }
    chosen = {
        "teacher_checkpoint": options.teacher.resolve(),
        "unlabeled": options.footage.resolve(),
        "background_images_dir": options.backgrounds and options.backgrounds.resolve(),
        "labels": (options.labels or options.output / "labels").resolve(),
        "seed": options.seed,
        # Timing is noisy, so only clearly more time changes these.
        **{name: new for name, new in budget.items() if new > _MORE * student.get(name, 0)},
    }
    return {name: value for name, value in (student | chosen).items() if value is not None}


def _float_student(
    options: DistillOptions, teacher: MattingNetwork, size: Size, frames: float
) -> dict[str, Any]:
    """`frames` is how many the teacher could matte in --minutes."""
    shape = choose_shape(teacher, size, options.speedup)
    _announce(shape)
    defaults = architecture_of(shape.variant).all_widths({})
    widths = {layer: width for layer, width in shape.widths.items() if width != defaults.get(layer)}
    return {
        "model_variant": shape.variant,
        "widths": widths or None,
        "frame_size": shape.frame_size,
        "quantize": "int8" if options.precision == "int8" else None,
        "resolution_lr": max(*size, 64),
    } | as_written(shipped("recipes/footage.yaml"))


def _rounded(
    recipe: dict[str, Any],
    options: DistillOptions,
    teacher: MattingNetwork,
    size: Size,
    footage: Excerpt,
) -> dict[str, Any]:
    """Return what changes in the float student's recipe, for a file of at most --megabytes."""
    if not (megabytes := options.megabytes):
        return {}
    widths = recipe["widths"] or {}
    student = MattingNetwork(recipe["model_variant"], widths=widths).eval()
    if file_bytes(student, Cuts({}, {})) <= 0.99e6 * megabytes:
        return {}
    check_within_reach(student, megabytes)
    log.info("Measuring what each layer can bear.")
    width, height = (round(side * recipe["frame_size"] / max(size)) for side in size)
    runs = chain(*read_footage(footage, (width, height), _MEASURED_CLIPS // 2))
    clips = torch.stack([to_floats([run[0], run[-1]]) for run in runs])
    inherit(student, teacher, clips, 1)
    cuts = fit_to_size(student, clips, megabytes)
    counts = sorted(Counter(cuts.quantize.values()).items())
    log.info(
        "For %g MB it gets the widths %s, and layers of %s.",
        *(megabytes, cuts.widths, ", ".join(f"{name}: {count}" for name, count in counts)),
    )
    shape = Shape(student.variant, widths | cuts.widths, recipe["frame_size"], options.speedup)
    if cuts.widths:
        _announce(shape := with_larger_frames(shape, teacher, size))
    return {
        "widths": shape.widths or None,
        "frame_size": shape.frame_size,
        "quantize": cuts.quantize,
    } | as_written(shipped("recipes/footage-rounded.yaml"))


def rates_for(recipe: dict[str, Any], steps: float) -> dict[str, float]:
    """Noisy steps add up as a random walk, which takes a long run far from its start."""
    share = min(_STEPS_AT_FULL_RATES / steps, 1) ** 0.5
    rates = (name for name in recipe if name.startswith(("learning_rate", "rounded_rate")))
    return {name: float(f"{share * float(recipe[name]):.2g}") for name in rates}


def _binary_student(
    options: DistillOptions, teacher: MattingNetwork, size: Size, frames: float
) -> dict[str, Any]:
    """It learns from nothing, so its frames are kept small enough to leave time for many steps."""
    recipe = as_written(shipped("recipes/footage-1bit.yaml"))
    steps_at_full_size = frames / (_COST_OF_BINARY_TRAINING * _frames_a_step(recipe))
    affordable = max(size) * (steps_at_full_size / _BINARY_STEPS) ** 0.5
    longest = max(round(affordable / 32) * 32, _SMALLEST_BINARY_SIDE)
    shape = choose_binary_shape(teacher, recipe["model_variant"], size, options.speedup, longest)
    _announce(shape)
    del recipe["max_steps"]  # The clock decides.
    return recipe | {"frame_size": shape.frame_size, "resolution_lr": max(shape.frame_size, 64)}


def _announce(shape: Shape) -> None:
    log.info(
        "The student is a %s that sees a long side of %d pixels. It is %.1f times as fast.",
        *(shape.variant, shape.frame_size, shape.speedup),
    )


def _frames_a_step(recipe: dict[str, Any]) -> int:
    return recipe["batch_size_per_gpu"] * recipe["seq_length_lr"]


@torch.inference_mode()
def seconds_a_frame(teacher: MattingNetwork, size: Size, device: torch.device) -> float:
    frame, times = torch.rand(1, 3, size[1], size[0], device=device), []
    teacher.to(device)
    for _ in range(4):
        start = time.perf_counter()
        teacher.predict(frame).rec[0].cpu()
        times.append(time.perf_counter() - start)
    teacher.cpu()
    return min(times)


def as_written(recipe: Path) -> dict[str, Any]:
    return yaml.safe_load(read_text(recipe))


def write_recipe(path: Path, settings: dict[str, Any]) -> None:
    heading = "# For: deepspeed train_ds.py --config recipe.yaml\n"
    atomic.write_file(path, (heading + as_recipe(settings)).encode())
