"""Every setting of a run. Flags, recipe keys, `--help` and docs/settings.md all come from here."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from mattekd.config.terms import PASS_FAMILIES, parse_terms
from mattekd.config.values import T, convert, words
from mattekd.errors import MattekdError, suggestion


class Rule(NamedTuple):
    """What a setting's value must be."""

    holds: Callable[[Any], bool]
    wording: str


def _at_least(low: int) -> Rule:
    return Rule(lambda value: low <= value < math.inf, f"at least {low}")


_POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
_SHARE = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")


def _option(default: Any, about: str, rule: Rule | None = None, *, of: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"about": about, "rule": rule, "choices": of})


def flag(name: str) -> str:
    """Return a setting's flag."""
    return "--deepspeed_config" if name == "deepspeed_config" else f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class _Network:
    """Network"""

    model_variant: str = _option(
        "mobilenetv3",
        "The network to train.",
        of=(
            *("mobilenetv3", "resnet50", "bimobilenet"),
            *("bimobilenet_float", "bimobilenet_float_weights"),
        ),
    )
    checkpoint: str | None = _option(
        None,
        "Weights to start from, with a new optimizer: a state dict, an engine checkpoint, "
        "or `published` for the RVM MobileNetV3 (GPL-3.0), which is downloaded.",
    )
    backbone_weights: str | None = _option(
        None,
        "imagenet, none or a file. By default imagenet for a float variant and none for the "
        "binary one. Not used with --checkpoint.",
    )
    sync_bn: str = _option(
        "global", "The ranks that share BatchNorm's statistics.", of=("global", "node", "off")
    )
    freeze_bn: bool = _option(False, "Use BatchNorm's stored statistics, and keep them.")
    bn_momentum: float | None = _option(
        None, "The momentum of every BatchNorm. By default each layer's own.", _SHARE
    )
    activation_checkpointing: bool = _option(
        False, "Save memory by running each block again in the backward pass."
    )


@dataclass(frozen=True, kw_only=True)
class _Data:
    """Data"""

    dataset: str = _option("videomatte", "The foregrounds.", of=("videomatte", "imagematte"))
    prefix: str = _option("data", "The folder that holds the sets.")
    unlabeled: str | None = _option(
        None, "A folder of pictures and videos, for a pass in which the teacher gives the labels."
    )
    passes: str | None = _option(
        None,
        f"Any of {', '.join(PASS_FAMILIES)}, joined by commas; or codebook, or fusion. "
        "By default all that there is data for.",
    )
    resolution_lr: int = _option(
        512, "The sample size of the low-resolution passes.", _at_least(64)
    )
    seq_length_lr: int = _option(15, "Their frames a clip.", _at_least(1))
    train_hr: bool = _option(False, "Add the high-resolution pass, which trains the refiner.")
    resolution_hr: int = _option(2048, "Its sample size.", _at_least(64))
    seq_length_hr: int = _option(6, "Its frames a clip.", _at_least(1))
    downsample_ratio: float = _option(0.25, "Its scale below the refiner.", _SHARE)
    batch_size_per_gpu: int | None = _option(
        None, "Clips a rank takes at once. By default the DeepSpeed JSON's, or 1.", _at_least(1)
    )
    num_workers: int = _option(
        8, "Loader processes a rank, for all sets together; one a core at most.", _at_least(0)
    )
    max_unreadable_share: float = _option(
        0.01,
        "Unreadable samples are replaced until they pass this share by three. 0 allows none.",
        Rule(lambda share: 0 <= share < 1, "at least 0 and below 1"),
    )


@dataclass(frozen=True, kw_only=True)
class _Segmentation:
    """Segmentation. Lists are joined by commas"""

    segmentation_categories: str = _option(
        "person", "The COCO and YouTube-VIS categories to cut out."
    )
    segmentation_labels: str | None = _option(
        None, "The values to cut out in the masks of --segmentation-dir. By default all but 0."
    )
    ignore_label: int | None = _option(
        None, "A value in those masks that is left out of the loss.", _at_least(0)
    )
    auxiliary_weights: str | None = _option(
        None, "The weights of extra losses on the decoder's stages at strides 2, 4, 8 and 16."
    )


@dataclass(frozen=True, kw_only=True)
class _Paths:
    """Sets that are not in their usual place under --prefix"""

    videomatte_dir: str | None = _option(None, "In place of VideoMatte240K_JPEG_SD.")
    videomatte_hd_dir: str | None = _option(None, "In place of VideoMatte240K_JPEG_HD.")
    imagematte_dir: str | None = _option(None, "In place of ImageMatte.")
    background_images_dir: str | None = _option(None, "In place of Backgrounds.")
    background_videos_dir: str | None = _option(None, "In place of BackgroundVideos.")
    coco_images_dir: str | None = _option(None, "In place of coco/train2017.")
    coco_panoptic_dir: str | None = _option(
        None, "In place of coco/annotations/panoptic_train2017."
    )
    coco_annotations: str | None = _option(
        None, "In place of coco/annotations/panoptic_train2017.json. May be COCO instances."
    )
    supervisely_dir: str | None = _option(None, "In place of SuperviselyPersonDataset.")
    segmentation_dir: str | None = _option(None, "In place of Segmentation: any images and masks.")
    youtubevis_frames_dir: str | None = _option(None, "In place of YouTubeVIS/train/JPEGImages.")
    youtubevis_annotations: str | None = _option(
        None, "In place of YouTubeVIS/train/instances.json."
    )


@dataclass(frozen=True, kw_only=True)
class _Optimisation:
    """Optimisation"""

    learning_rate_backbone: float = _option(1e-4, "A rate of 0 freezes a part.", _at_least(0))
    learning_rate_aspp: float = _option(2e-4, "The ASPP's rate.", _at_least(0))
    learning_rate_decoder: float = _option(2e-4, "With both projections.", _at_least(0))
    learning_rate_refiner: float = _option(0.0, "Used with --train-hr only.", _at_least(0))
    learning_rate_fusion: float = _option(1e-4, "Used with --passes fusion only.", _POSITIVE)
    hard_pixel_share: float = _option(
        1.0,
        "From half-way on, alpha's L1 loss counts only this share of a frame's worst pixels.",
        _SHARE,
    )
    lr_schedule: str = _option(
        "constant",
        "How all rates fall over the horizon.",
        of=("constant", "step", "polynomial", "cosine"),
    )
    warmup_steps: int = _option(0, "Iterations over which the rates rise linearly.", _at_least(0))
    schedule_steps: int | None = _option(
        None, "The horizon in iterations. By default --epoch-start to --epoch-end.", _at_least(1)
    )
    lr_step_interval: int | None = _option(
        None, "step: iterations between drops. By default a third of the horizon.", _at_least(1)
    )
    lr_step_factor: float = _option(0.1, "step: what each drop multiplies by.", _SHARE)
    lr_power: float = _option(0.9, "polynomial: the exponent.", _POSITIVE)
    gradient_accumulation_steps: int | None = _option(
        None, "Batches a pass sums for one step. By default the JSON's, or 1.", _at_least(1)
    )
    deepspeed_config: str | None = _option(
        None, "DeepSpeed JSON: precision, ZeRO, clipping. By default fp16 on a GPU, else fp32."
    )
    disable_mixed_precision: bool = _option(False, "Train in fp32, whatever the JSON says.")
    seed: int | None = _option(None, "By default random, and recorded.", _at_least(0))


@dataclass(frozen=True, kw_only=True)
class _Distillation:
    """Distillation"""

    distill: bool = _option(False, "Learn from a teacher as well as from the labels.")
    teacher_checkpoint: str | None = _option(
        None, "By default the published RVM MobileNetV3 (GPL-3.0), which is downloaded."
    )
    foundation_teacher: str | None = _option(
        None, "A DINOv2 that teaches the backbone: a folder, or a name like facebook/dinov2-small."
    )
    extra_teachers: Mapping | None = _option(
        None, "Further teachers by name: each a matting network's weights, or a DINOv2's folder."
    )
    teacher_deepspeed_config: str | None = _option(
        None, "The teachers' JSON. By default the student's precision, in ZeRO 0."
    )
    distill_terms: Mapping | None = _option(
        None, "The terms by name. By default, those of recipes/distill for each kind of teacher."
    )
    distill_weight: float = _option(1.0, "Scales the distillation loss.", _at_least(0))
    learning_rate_adapters: float = _option(1e-3, "The rate of the 1×1 adapters.", _at_least(0))


@dataclass(frozen=True, kw_only=True)
class _Codebook:
    """The concept codebook, which --passes codebook trains"""

    codebook: str = _option("codebook.npy", "The file to write. If it exists, nothing is trained.")
    codebook_size: int = _option(2048, "The number of concepts.", _at_least(2))
    codebook_tap: str = _option("f4", "The teacher's tap that gives the tokens.")
    codebook_cell: int = _option(
        4, "One token is kept from each square of this side.", _at_least(1)
    )
    learning_rate_codebook: float = _option(1e-3, "Multiplied by the number of ranks.", _POSITIVE)


@dataclass(frozen=True, kw_only=True)
class _Length:
    """Starting and stopping"""

    epoch_start: int = _option(0, "The first epoch.", _at_least(0))
    epoch_end: int = _option(16, "The epoch to stop before.", _at_least(1))
    max_steps: int | None = _option(
        None, "End this many iterations after --epoch-start, resumed or not.", _at_least(1)
    )
    max_minutes: float | None = _option(None, "Save and stop this long after the start.", _POSITIVE)
    resume: str | None = _option(
        None, "An engine checkpoint to carry on from, or auto: the newest, if there is one."
    )
    max_skipped_steps: int = _option(
        10, "End the job when a pass skips this many steps in a row.", _at_least(1)
    )
    dry_run: bool = _option(False, "Try each pass, report memory and time, and write nothing.")
    distributed_addr: str = _option("localhost", "Rank 0's host. A launcher's setting wins.")
    distributed_port: int = _option(
        12388, "Its port. A launcher's setting wins.", Rule(lambda p: 0 < p < 65536, "1 to 65535")
    )
    distributed_timeout: float = _option(
        600.0, "Seconds without progress after which the job ends.", _POSITIVE
    )


@dataclass(frozen=True, kw_only=True)
class _Output:
    """Logs, validation and checkpoints"""

    log_dir: str = _option("log", "For TensorBoard, metrics.jsonl and the resolved settings.")
    checkpoint_dir: str = _option("checkpoint", "For engine checkpoints and plain weights.")
    run_name: str | None = _option(
        None,
        "Write to a subfolder NAME-<date>-<time> of both.",
        Rule(lambda name: "/" not in name, "a name without a slash"),
    )
    log_train_loss_interval: int = _option(20, "Iterations between scalars.", _at_least(1))
    log_train_images_interval: int = _option(500, "Iterations between images.", _at_least(1))
    checkpoint_save_interval: int = _option(500, "Iterations between saves.", _at_least(1))
    keep_checkpoints: int = _option(3, "Engine checkpoints to keep.", _at_least(1))
    validation_interval: int | None = _option(
        None, "Iterations between validations. By default after each epoch.", _at_least(1)
    )
    disable_validation: bool = _option(False, "Never validate.")
    disable_progress_bar: bool = _option(False, "Show no progress bar.")


LISTS = ("passes", "segmentation_categories", "segmentation_labels", "auxiliary_weights")
SECTIONS = (
    _Network,
    _Data,
    _Segmentation,
    _Paths,
    _Optimisation,
    _Distillation,
    _Codebook,
    _Length,
    _Output,
)


@dataclass(frozen=True, kw_only=True)
class Settings(
    _Output,
    _Length,
    _Codebook,
    _Distillation,
    _Optimisation,
    _Paths,
    _Segmentation,
    _Data,
    _Network,
):
    """A run's settings, checked."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value, name = getattr(self, option.name), flag(option.name)
            rule, choices = option.metadata["rule"], option.metadata["choices"]
            if choices and value not in choices:
                raise MattekdError(
                    f"{name} must be one of {', '.join(choices)}, not '{value}'."
                    + suggestion(str(value), choices)
                )
            if rule and value is not None and not rule.holds(value):
                raise MattekdError(f"{name} must be {rule.wording}, not {value}.")
        self._check_passes()
        self._check_teachers()
        self._check_combinations()

    @property
    def named_passes(self) -> list[str]:
        """The words of --passes."""
        return words(self.passes)

    @property
    def categories(self) -> list[str]:
        return [name.strip().lower() for name in self.segmentation_categories.split(",")]

    def numbers(self, name: str, kind: type[T]) -> list[T]:
        """Return a setting that is a list of numbers."""
        return [convert(word, kind, f"Each of {flag(name)}") for word in words(getattr(self, name))]

    @property
    def trains_codebook(self) -> bool:
        return "codebook" in self.named_passes

    @property
    def trains_fusion(self) -> bool:
        return "fusion" in self.named_passes

    @property
    def trains_network(self) -> bool:
        return not (self.trains_codebook or self.trains_fusion)

    @property
    def needs_teacher(self) -> bool:
        return self.distill or self.trains_codebook or self.wants("unlabeled")

    def wants(self, family: str) -> bool:
        """Whether to run a family of passes, if its data is there."""
        asked = self.passes is None or family in self.named_passes
        return asked and (family != "unlabeled" or self.unlabeled is not None)

    def _check_passes(self) -> None:
        known = [*PASS_FAMILIES, "codebook", "fusion"]
        for word in self.named_passes or filter(None, [self.passes]):
            if word not in known:
                raise MattekdError(
                    f"--passes: '{word}' is none of {', '.join(known)}.{suggestion(word, known)}"
                )
        if not self.trains_network and len(self.named_passes) > 1:
            raise MattekdError("--passes: the codebook and the fusion network are trained alone.")
        if self.trains_fusion and (self.distill or self.seq_length_lr < 2):
            raise MattekdError(
                "--passes fusion needs clips of two frames or more, and no --distill."
            )
        if "unlabeled" in self.named_passes and self.unlabeled is None:
            raise MattekdError("--passes unlabeled needs --unlabeled DIR.")

    def _check_teachers(self) -> None:
        teachers = ("teacher_checkpoint", "foundation_teacher", "extra_teachers")
        for name in (*teachers, "teacher_deepspeed_config"):
            if getattr(self, name) and not self.needs_teacher:
                raise MattekdError(
                    f"{flag(name)} is given, but distillation is off. Add --distill."
                )
        if self.distill_terms is not None and not self.distill:
            raise MattekdError("distill_terms are given, but distillation is off. Add --distill.")
        extras = self.extra_teachers or {}
        for name, path in extras.items():
            if not re.fullmatch(r"[\w-]+", name) or name in ("matting", "foundation"):
                raise MattekdError(f"extra_teachers: '{name}' cannot be used as a name.")
            convert(path, str, f"extra_teachers: {name}")
        known = ["matting", *(["foundation"] if self.foundation_teacher else []), *extras]
        for term in parse_terms(self.distill_terms or {}):
            if term.teacher not in (None, *known):
                raise MattekdError(
                    f"Distillation term '{term.name}': the teachers are {', '.join(known)}, not "
                    f"'{term.teacher}'. See --foundation-teacher and --extra-teachers."
                )

    def _check_combinations(self) -> None:
        weights = self.numbers("auxiliary_weights", float)
        if len(weights) > 4 or not all(0 <= weight < math.inf for weight in weights):
            raise MattekdError("--auxiliary-weights takes up to four numbers of at least 0.")
        if self.ignore_label in self.numbers("segmentation_labels", int):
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
        refines = self.train_hr and self.downsample_ratio < 1
        always = self.learning_rate_backbone, self.learning_rate_aspp, self.learning_rate_decoder
        if not (any(always) or not self.trains_network or (refines and self.learning_rate_refiner)):
            raise MattekdError("Every --learning-rate-* in use is 0, so nothing would be trained.")
