"""All sections of the settings in one object, and the checks that span several settings."""

from dataclasses import fields
from typing import Any

from pydantic_core import to_jsonable_python

from mattekd.config.sections import Section, flag
from mattekd.config.sections.codebook import CodebookSettings
from mattekd.config.sections.data import DataSettings
from mattekd.config.sections.distillation import TEACHER_SETTINGS, DistillationSettings
from mattekd.config.sections.engine import EngineSettings
from mattekd.config.sections.network import NetworkSettings
from mattekd.config.sections.optimisation import OptimisationSettings
from mattekd.config.sections.output import OutputSettings
from mattekd.config.sections.paths import PathSettings
from mattekd.config.sections.run import RunSettings
from mattekd.config.sections.segmentation import SegmentationSettings
from mattekd.config.terms import parse_terms
from mattekd.config.values import convert
from mattekd.errors import MattekdError


class Settings(
    OutputSettings,
    RunSettings,
    CodebookSettings,
    DistillationSettings,
    EngineSettings,
    OptimisationSettings,
    PathSettings,
    SegmentationSettings,
    DataSettings,
    NetworkSettings,
):
    """A run's settings, parsed and checked. `--help` lists the sections from the last up."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is not None:
            for name, value in spread_lr({"lr": self.lr}).items():
                object.__setattr__(self, name, value)
        self._check_passes()
        self._check_teachers()
        self._check_combinations()

    def as_json(self) -> dict[str, Any]:
        """Return the values as checkpoints, logs and recipes store them."""
        return to_jsonable_python(self)

    @property
    def needs_teacher(self) -> bool:
        taught = self.wants("unlabeled") or self.standalone == "codebook"
        return taught or self.distill or self.inherit

    @property
    def low_ratio(self) -> float:
        """The downsample ratio of the low-resolution matting passes."""
        return min((self.frame_size or self.resolution_lr) / self.resolution_lr, 1)

    def _check_passes(self) -> None:
        passes = self.passes or ()
        if self.standalone and len(passes) > 1:
            raise MattekdError(f"--passes: {self.standalone} is trained alone.")
        if "fusion" in passes and self.distill:
            raise MattekdError("--passes fusion has no teacher, so it takes no --distill.")
        if "fusion" in passes and self.seq_length_lr < 2:
            raise MattekdError("--passes fusion needs a --seq-length-lr of 2 or more.")
        if "unlabeled" in passes and self.unlabeled is None:
            raise MattekdError("--passes unlabeled needs --unlabeled DIR.")
        if self.labels and self.unlabeled is None:
            raise MattekdError("--labels needs the footage to label. Add --unlabeled DIR.")
        if self.inherit and self.standalone:
            raise MattekdError(f"--inherit cannot be used with --passes {self.standalone}.")

    def _check_teachers(self) -> None:
        for name in TEACHER_SETTINGS:
            if getattr(self, name) and not self.needs_teacher:
                raise MattekdError(
                    f"{flag(name)} is given, but distillation is off. Add --distill."
                )
        for name in ("teacher_mean", "teacher_std"):
            if len(getattr(self, name) or ()) not in (0, 1, 3):
                raise MattekdError(f"{flag(name)} takes one number or three.")
        if self.distill_terms is not None and not self.distill:
            raise MattekdError("distill_terms are given, but distillation is off. Add --distill.")
        extras = self.extra_teachers or {}
        if taken := {"matting", "foundation"} & set(extras):
            raise MattekdError(f"extra_teachers: '{min(taken)}' cannot be used as a name.")
        known = ["matting", *(["foundation"] if self.foundation_teacher else []), *extras]
        for term in parse_terms(self.distill_terms or {}):
            if term.teacher not in (None, *known):
                raise MattekdError(
                    f"Distillation term '{term.name}': the teachers are {', '.join(known)}, not "
                    f"'{term.teacher}'. See --foundation-teacher and --extra-teachers."
                )

    def _check_combinations(self) -> None:
        if "/" in (self.run_name or ""):
            raise MattekdError(f"--run-name must be a name without a slash, not {self.run_name}.")
        if self.ignore_label in (self.segmentation_labels or ()):
            raise MattekdError("--ignore-label is among --segmentation-labels.")
        if self.epoch_end <= self.epoch_start:
            raise MattekdError(
                f"--epoch-end ({self.epoch_end}) must be above --epoch-start ({self.epoch_start})."
            )
        if self.train_hr and self.resolution_hr * self.downsample_ratio < 64:
            raise MattekdError(
                f"--resolution-hr ({self.resolution_hr}) times --downsample-ratio "
                f"({self.downsample_ratio}) must be at least 64."
            )
        if self.compile:
            self._check_compiling()
        shrinks = self.low_ratio < 1 or (self.train_hr and self.downsample_ratio < 1)
        refines = shrinks and self.learning_rate_refiner
        always = self.learning_rate_backbone, self.learning_rate_aspp, self.learning_rate_decoder
        if not (any(always) or refines or self.standalone):
            raise MattekdError("Every --learning-rate-* in use is 0, so nothing would be trained.")

    def _check_compiling(self) -> None:
        if self.crop_shapes == "published":
            raise MattekdError(
                "--compile would compile each of the hundreds of shapes of --crop-shapes "
                "published. Use `few`."
            )
        if self.activation_checkpointing:
            raise MattekdError("--compile cannot be used with --activation-checkpointing.")
        if self.standalone:
            raise MattekdError(f"--compile cannot be used with --passes {self.standalone}.")


SECTIONS: list[type[Section]] = list(reversed(Settings.__bases__))
TYPES = {field.name: field.type for field in fields(Settings)}


def spread_lr(given: dict[str, Any]) -> dict[str, Any]:
    """Write out the `lr` of one recipe or command line, so that it wins over earlier ones only."""
    if given.get("lr") is None:
        return given
    rate = convert(given["lr"], TYPES["lr"], "--lr")
    rates = {name: rate for name in TYPES if name.startswith("learning_rate_")}
    return rates | given | {"lr": None}


def as_stored_today(name: str, stored: Any) -> Any:
    """Respell a value that any release stored, such as a list that was kept as text."""
    try:
        return to_jsonable_python(convert(stored, TYPES[name], name))
    except MattekdError:
        return stored
