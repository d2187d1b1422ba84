"""The steps of `mattekd distill`: plan, train, export, compare."""

import hashlib
import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import mattekd
from mattekd.dataset.sources.pieces import frames_in, trained_on
from mattekd.dataset.sources.split import Split
from mattekd.errors import MattekdError, blaming
from mattekd.evaluation.comparison import Limits, Report, compare
from mattekd.inference import export_bits, export_onnx
from mattekd.media.footage import Excerpt
from mattekd.model import MattingNetwork, load_network
from mattekd.model.network import with_our_decoder
from mattekd.model.transforms.pruning import check_can_inherit
from mattekd.ratios import default_ratio
from mattekd.storage import atomic
from mattekd.storage.runs import newest_weights
from mattekd.training.passes.sets import split_behind
from mattekd.training.setup.labelling import seconds_beside_teacher
from mattekd.workflows.footage.held_out import COST_OF_REPORTING, HeldOutFiles, hold_out
from mattekd.workflows.footage.options import DistillOptions
from mattekd.workflows.footage.recipe import (
    as_written,
    plan,
    seconds_a_frame,
    training_device,
    write_recipe,
)
from mattekd.workflows.footage.workspace import Workspace

log = logging.getLogger(__name__)

_COST_OF_VALIDATING, _COST_OF_TIMING = 0.4, 150
"""In frames of the teacher's own time: for a frame, and for the exports and their timing."""
_SECONDS_TO_SET_UP = 20
_KEPT_EPOCHS = 2


def distill(options: DistillOptions, started: float) -> Report | None:
    """Return the report, or None if the run was stopped. `started` is when the command was."""
    teacher = _load_teacher(options.teacher, inherits=not options.is_binary)
    weights = {key: value.contiguous() for key, value in teacher.state_dict().items()}
    digest = hashlib.sha256(safetensors.torch.save(weights)).hexdigest()
    workspace = Workspace(options, digest, started)
    kept = workspace.record.held_out if workspace.is_finished else None
    split = Split(kept) if kept else split_behind(workspace.checkpoints)
    held_out = hold_out(options.footage, split)
    frame_seconds = seconds_a_frame(teacher, held_out.size, torch.device("cpu"))
    pieces = held_out.report_pieces(60 * options.minutes / frame_seconds)
    recipe = None
    if not workspace.is_finished:
        earlier = as_written(workspace.recipe) if workspace.carries_on else None
        host_seconds = seconds_beside_teacher(held_out.footage)
        recipe = plan(options, teacher, held_out.size, _seen(held_out), host_seconds, earlier)
    with ExitStack() as cleanup:
        workspace.open(cleanup)
        if recipe is not None:
            write_recipe(workspace.recipe, recipe)
            validated = min(recipe["max_labelled_frames"] / 8, held_out.frames_to_validate)
            cost = COST_OF_REPORTING * frames_in(pieces) + _COST_OF_VALIDATING * validated
            reserve = (cost + _COST_OF_TIMING) * frame_seconds + _SECONDS_TO_SET_UP
            if (best := train_in_time(workspace, reserve)) is None:
                return None
            workspace.keep_student(best, split.record)
        _export(options, workspace, held_out)
        models = [str(options.teacher), _as_compared(workspace, held_out)]
        reported = Excerpt(held_out.footage, pieces)
        return compare(models, reported, options.output, limits=Limits(0, 0, 0))


def train_in_time(workspace: Workspace, reserve: float) -> Path | None:
    """Train until `reserve` seconds are left. Return the student's weights, or None if stopped."""
    best = workspace.checkpoints / "best-mad.pth"
    if workspace.weights.exists() and not best.exists():  # Only better weights may replace them.
        atomic.write_file(best, workspace.weights.read_bytes())
    seconds, trained = max(workspace.seconds_left - reserve, 1e-3), 0.0
    with suppress(MattekdError, FileNotFoundError):  # The trainer reports a damaged checkpoint.
        trained = newest_weights(workspace.checkpoints).state.get("seconds", 0)
    own: dict[str, Any] = {
        "checkpoint_dir": workspace.checkpoints,
        "log_dir": workspace.folder / "log",
        "resume": "auto",
        "accept_changes": True,  # The workspace has checked them, in this command's words.
        "schedule_minutes": (trained + seconds) / 60,
        "max_steps": None,
        "keep_epochs": _KEPT_EPOCHS,
    }
    if training_device().type == "cpu":
        own["num_workers"] = torch.get_num_threads() // 4  # They would take the network's cores.
    result = mattekd.train(workspace.recipe, callback=lambda *_: workspace.note_time(), **own)
    if not result.finished:
        return None
    recipe = as_written(workspace.recipe) | {
        "max_steps": result.step,
        "schedule_steps": result.step,
    }
    write_recipe(workspace.recipe, recipe)
    if "rounded_rate" in recipe:  # Earlier weights still jump between levels, and win only by luck.
        return result.weights
    return result.best_weights.get("valid_pha_mad", result.weights)


def _export(options: DistillOptions, workspace: Workspace, held_out: HeldOutFiles) -> None:
    log.info("Exporting the student.")
    if options.precision == "1bit":
        export_bits(workspace.weights, workspace.export)
    else:
        footage = _seen(held_out) if options.precision == "int8" else None
        export_onnx(
            workspace.weights, workspace.export, precision=options.precision, footage=footage
        )


def _seen(held_out: HeldOutFiles) -> Excerpt:
    """Measuring or calibrating on what is held out would flatter the report."""
    return Excerpt(held_out.footage, trained_on(held_out.footage, held_out.held))


def _as_compared(workspace: Workspace, held_out: HeldOutFiles) -> str:
    """At its default ratio, the student would not reach the speed-up on smaller pictures."""
    if not held_out.has_smaller:
        return str(workspace.export)
    ratio = default_ratio(held_out.size, load_network(workspace.weights).frame_size)
    return f"{workspace.export}@{ratio:.8g}"


def _load_teacher(path: Path, inherits: bool) -> MattingNetwork:
    if path.suffix.lower() in (".onnx", ".bits"):
        raise MattekdError(
            f"--teacher: the student needs the teacher's weights, so give those, not {path}. "
            "The trainer can also learn from an export: see docs/distillation.md."
        )
    with blaming("--teacher: "):
        teacher = with_our_decoder(load_network(path), "`mattekd distill`")
        if inherits:
            check_can_inherit(teacher, teacher)
    return teacher
