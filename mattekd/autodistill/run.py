"""The steps of `mattekd distill`: plan, train, export, compare."""

import hashlib
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import yaml
from pydantic_core import to_jsonable_python

import mattekd
from mattekd.autodistill.order import Order, Workspace
from mattekd.autodistill.shape import choose_shape
from mattekd.config.recipes import read_recipe, read_text, shipped
from mattekd.console import ProgressBar
from mattekd.dataset.sets.unlabeled import Footage as UnlabelledFootage
from mattekd.dataset.sources.pieces import hold_out_footage
from mattekd.errors import MattekdError, blaming
from mattekd.evaluation.comparison import Limits, Report, compare
from mattekd.evaluation.comparison.footage import Footage
from mattekd.inference import export_onnx
from mattekd.media.images import Size
from mattekd.model import MattingNetwork, load_network
from mattekd.model.architectures import architecture_of
from mattekd.model.architectures.base import DECODER_WIDTHS
from mattekd.model.pruning import check_can_inherit
from mattekd.storage import atomic
from mattekd.training.result import TrainingResult

log = logging.getLogger(__name__)

_LABELLING_SHARE, _REPORT_SHARE = 0.2, 0.05
"""Of --minutes."""
_FEWEST_LABELS, _FEWEST_REPORT_FRAMES = 64, 8
_VALIDATIONS = 4
_SAMPLE_SHARE = 0.75
"""Of the footage's long side. Larger samples cost more time in the refiner than they repay."""
_AFTER_ASPP = DECODER_WIDTHS.keys() - {"decode4"}
_MENDING_RATE = 1e-5
"""For a backbone that has lost channels. One that is whole stays frozen."""
_COST_OF_REPORTING, _COST_OF_TRAINING, _COST_OF_TIMING, _COST_OF_VALIDATING = 3, 1, 150, 0.4
"""In frames of the teacher's own time: for a frame each, and for the exports and the timing."""
_SECONDS_TO_SET_UP = 20


class HeldOutFiles(NamedTuple):
    """What the report is made on."""

    paths: list[Path]
    lengths: list[int]
    size: Size


def distill(order: Order, started: float) -> Report | None:
    """Return the report, or None if the run was stopped. `started` is when the command was."""
    teacher = _load_teacher(order.teacher)
    digest = hashlib.sha256(safetensors.torch.save(_contiguous(teacher))).hexdigest()
    workspace, held_out = Workspace(order, digest, started), _hold_out(order.footage)
    frame_seconds = _frame_seconds(teacher, held_out.size, torch.device("cpu"))
    recipe = None if workspace.carries_on else _plan(order, teacher, held_out.size)
    with ExitStack() as cleanup:
        workspace.open(cleanup)
        if recipe is not None:
            _write_recipe(workspace.recipe, recipe)
        limits, frames = _report_limits(held_out, 60 * order.minutes / frame_seconds)
        labelled = read_recipe(workspace.recipe).get("max_labelled_frames", math.inf)
        validated = min(labelled / 8, sum(held_out.lengths))
        cost = _COST_OF_REPORTING * frames + _COST_OF_VALIDATING * validated + _COST_OF_TIMING
        result = _train(workspace, reserve=cost * frame_seconds + _SECONDS_TO_SET_UP)
        if not result.finished:
            return None
        best = result.best_weights.get("valid_pha_mad", result.weights)
        assert best is not None
        atomic.write_file(workspace.weights, best.read_bytes())
        log.info("Exporting the student.")
        export_onnx(workspace.weights, workspace.export)
        models = [order.teacher, workspace.export]
        return compare(models, held_out.paths, order.output, limits=limits, input_type="photos")


def _load_teacher(path: Path) -> MattingNetwork:
    if path.suffix.lower() in (".onnx", ".bits"):
        raise MattekdError(
            f"--teacher: the student inherits the teacher's weights, so give those, not {path}. "
            "The trainer can also learn from an export: see docs/distillation.md."
        )
    with blaming("--teacher: "):
        teacher = load_network(path)
        check_can_inherit(teacher, teacher)
    return teacher


def _contiguous(network: MattingNetwork) -> dict[str, torch.Tensor]:
    return {key: value.contiguous() for key, value in network.state_dict().items()}


def _hold_out(folder: Path) -> HeldOutFiles:
    with blaming("--footage: "):
        clips = UnlabelledFootage(folder, 1).clips
    valid, pieces = hold_out_footage(clips)
    if not pieces:
        raise MattekdError(
            f"--footage: {folder} has too little to hold any out. Give at least one video of 8 "
            "frames, or three photographs."
        )
    if set(valid) & set(pieces):
        log.warning("There are so few files that the report repeats some of the validation's.")
    paths = [clips.file(piece.clip) for piece in pieces]
    size = Footage(paths, None, Limits(), "photos").commonest_size
    return HeldOutFiles(paths, [len(piece.numbers) for piece in pieces], size)


def _plan(order: Order, teacher: MattingNetwork, size: Size) -> dict[str, Any]:
    """Return the recipe: the shipped one, and what depends on the order and on this machine."""
    log.info("Timing students at %d×%d.", *size)
    shape = choose_shape(teacher, size, order.speedup)
    defaults = architecture_of(shape.variant).all_widths({})
    widths = {layer: width for layer, width in shape.widths.items() if width != defaults[layer]}
    log.info(
        "The student is a %s that sees a long side of %d pixels. It is %.1f times as fast.",
        *(shape.variant, shape.frame_size, shape.speedup),
    )
    recipe = _as_written(shipped("recipes/footage.yaml"))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    frames = 60 * order.minutes / _frame_seconds(teacher, size, device)
    steps = frames / (_COST_OF_TRAINING * recipe["batch_size_per_gpu"] * recipe["seq_length_lr"])
    chosen = {
        "teacher_checkpoint": order.teacher.resolve(),
        "unlabeled": order.footage.resolve(),
        "background_images_dir": order.backgrounds and order.backgrounds.resolve(),
        "labels": (order.labels or order.output / "labels").resolve(),
        "max_labelled_frames": max(round(_LABELLING_SHARE * frames), _FEWEST_LABELS),
        "model_variant": shape.variant,
        "widths": widths or None,
        "frame_size": shape.frame_size,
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
def _frame_seconds(teacher: MattingNetwork, size: Size, device: torch.device) -> float:
    frame, times = torch.rand(1, 3, size[1], size[0], device=device), []
    teacher.to(device)
    for _ in range(4):
        start = time.perf_counter()
        teacher.predict(frame).rec[0].cpu()
        times.append(time.perf_counter() - start)
    teacher.cpu()
    return min(times)


def _report_limits(held_out: HeldOutFiles, frames_in_all: float) -> tuple[Limits, int]:
    """Return how much of the held-out footage there is time to score, and its frames."""
    affordable = _REPORT_SHARE * frames_in_all / _COST_OF_REPORTING
    clips = [length for length in held_out.lengths if length > 1]
    stills = min(len(held_out.lengths) - len(clips), max(round(affordable / 4), 4))
    length = max(round((affordable - stills) / max(len(clips), 1)), _FEWEST_REPORT_FRAMES)
    length = min(length, max(held_out.lengths))
    frames = stills + sum(min(length, each) for each in clips)
    return Limits(frames=length, photographs=stills), frames


def _train(workspace: Workspace, reserve: float) -> TrainingResult:
    """Train until only `reserve` seconds are left, and write the steps taken into the recipe."""
    own: dict[str, Any] = {
        "checkpoint_dir": workspace.checkpoints,
        "log_dir": workspace.folder / "log",
        "resume": "auto",
        "disable_progress_bar": True,
    }
    if not torch.cuda.is_available():
        own["num_workers"] = torch.get_num_threads() // 4  # They would take the network's cores.
    recipe = _as_written(workspace.recipe)
    if workspace.seconds_left > reserve or "max_steps" not in recipe:
        clock = _Clock(workspace, reserve)
        try:
            result = mattekd.train(workspace.recipe, callback=clock, max_steps=None, **own)
        finally:
            clock.close()
        if not clock.has_run_out:
            return result
        _write_recipe(workspace.recipe, recipe | {"max_steps": result.step + 1})
    log.info("Validating the last weights.")
    with _quietly():
        return mattekd.train(workspace.recipe, **own)


class _Clock:
    """The trainer's callback. It shows the time that is left, and stops the run when none is."""

    def __init__(self, workspace: Workspace, reserve: float) -> None:
        self._workspace, self._reserve = workspace, reserve
        self._bar: ProgressBar | None = None
        self.has_run_out = False

    def __call__(self, step: int, values: dict[str, float]) -> bool:
        self._workspace.note_time()
        left = max(round(self._workspace.seconds_left - self._reserve), 0)
        if self._bar is None:
            self._bar = ProgressBar(0, max(left, 1), disable=False)
            self._bar.bar_format = "{l_bar}{bar}| {elapsed} gone, {remaining} left{postfix}"
        self._bar.set_postfix(step=step, refresh=False)
        self._bar.update((self._bar.total or 0) - left - self._bar.n)
        # The first validation comes before any step, and leaves nothing to carry on from.
        self.has_run_out = not left and step > 0
        return self.has_run_out

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def _quietly() -> Iterator[None]:
    """The trainer would repeat all that it said when it began."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(disabled)


def _as_written(recipe: Path) -> dict[str, Any]:
    return yaml.safe_load(read_text(recipe))


def _write_recipe(path: Path, settings: dict[str, Any]) -> None:
    text = yaml.safe_dump({"version": 1, **to_jsonable_python(settings)}, sort_keys=False)
    atomic.write_file(path, f"# For: deepspeed train_ds.py --config recipe.yaml\n{text}".encode())
