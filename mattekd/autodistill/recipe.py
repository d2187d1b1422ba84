"""Writing the trainer's recipe for an order."""

import logging
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from pydantic_core import to_jsonable_python

from mattekd.autodistill.order import Order
from mattekd.autodistill.shape import choose_shape
from mattekd.config.recipes import read_text, shipped
from mattekd.media.images import Size
from mattekd.model import MattingNetwork
from mattekd.model.architectures import architecture_of
from mattekd.model.architectures.base import DECODER_WIDTHS
from mattekd.storage import atomic

log = logging.getLogger(__name__)

_LABELLING_SHARE = 0.2
"""Of --minutes."""
_FEWEST_LABELS, _VALIDATIONS = 64, 4
_SAMPLE_SHARE = 0.75
"""Of the footage's long side. The refiner's work on full frames would slow every step."""
_AFTER_ASPP = DECODER_WIDTHS.keys() - {"decode4"}
_MENDING_RATE = 1e-5
"""For a backbone that has lost channels. One that is whole stays frozen."""


def plan(order: Order, teacher: MattingNetwork, size: Size) -> dict[str, Any]:
    """Return the recipe: the shipped one, and what depends on the order and on this machine."""
    log.info("Timing students at %d×%d.", *size)
    shape = choose_shape(teacher, size, order.speedup)
    defaults = architecture_of(shape.variant).all_widths({})
    widths = {layer: width for layer, width in shape.widths.items() if width != defaults[layer]}
    log.info(
        "The student is a %s that sees a long side of %d pixels. It is %.1f times as fast.",
        *(shape.variant, shape.frame_size, shape.speedup),
    )
    recipe = as_written(shipped("recipes/footage.yaml"))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    frames = 60 * order.minutes / seconds_a_frame(teacher, size, device)
    # Training on a frame takes about as long as labelling one.
    steps = frames / (recipe["batch_size_per_gpu"] * recipe["seq_length_lr"])
    chosen = {
        "teacher_checkpoint": order.teacher.resolve(),
        "unlabeled": order.footage.resolve(),
        "background_images_dir": order.backgrounds and order.backgrounds.resolve(),
        "labels": (order.labels or order.output / "labels").resolve(),
        "max_labelled_frames": max(round(_LABELLING_SHARE * frames), _FEWEST_LABELS),
        "model_variant": shape.variant,
        "widths": widths or None,
        "frame_size": shape.frame_size,
        "quantize": "int8" if order.precision == "int8" else None,
        "resolution_lr": max(round(_SAMPLE_SHARE * max(size)), shape.frame_size, 64),
        "validation_interval": max(round(steps / _VALIDATIONS), 100),
        "seed": order.seed,
    }
    if any(
        teacher.widths[layer] != n for layer, n in shape.widths.items() if layer not in _AFTER_ASPP
    ):
        recipe |= dict.fromkeys(("learning_rate_backbone", "learning_rate_aspp"), _MENDING_RATE)
    return {name: value for name, value in chosen.items() if value is not None} | recipe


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
    text = yaml.safe_dump({"version": 1, **to_jsonable_python(settings)}, sort_keys=False)
    atomic.write_file(path, f"# For: deepspeed train_ds.py --config recipe.yaml\n{text}".encode())
