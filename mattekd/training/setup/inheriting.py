"""--inherit: the student's first weights, made from the teacher's."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Loader, to_device
from mattekd.dataset.sampling import Request, SampleSet, seeded, shuffled
from mattekd.distill.teachers.failures import FAILED, not_finite
from mattekd.errors import MattekdError, blaming, listing
from mattekd.model import MattingNetwork
from mattekd.model.parts import Mode, Tappable
from mattekd.model.quantize import coarse_levels
from mattekd.model.transforms.pruning import check_can_inherit, inherit
from mattekd.storage.checkpoint import Checkpoint
from mattekd.training.passes import Pass
from mattekd.training.teachers import teacher_sources

log = logging.getLogger(__name__)

_KEPT = "kept."
_PIXELS, _FEWEST_CLIPS, _MOST_CLIPS = 48 * 256 * 144, 8, 64
"""The refit sees about so many pixels, which bounds its memory."""
_FOR_ROUNDING, _MOST_FOR_ROUNDING = 3, 128
"""A rounded student gets so many times the clips, or its errors would cancel only on those."""


class KeptChannels(nn.Module):
    """Which of the teacher's channels the student has. It is saved beside the adapters."""

    def __init__(self, extras: Mapping[str, Tensor]) -> None:
        super().__init__()
        for key, channels in extras.items():
            if key.startswith(_KEPT):
                self.register_buffer(key.removeprefix(_KEPT), channels.clone())
        if not self.by_tap():
            raise MattekdError(
                "--inherit is given, but the weights to start from did not inherit this teacher's, "
                "or the file of their adapters is missing. Leave out --inherit, or start afresh."
            )

    def by_tap(self) -> dict[str, Tensor]:
        return {name.replace("/", "."): channels for name, channels in self.named_buffers()}


def parent_of(teachers: Mapping[str, Tappable]) -> tuple[str, MattingNetwork]:
    """Return the teacher that hands its weights on, and its name."""
    name, teacher = next(iter(teachers.items()))
    if not isinstance(teacher, MattingNetwork):
        raise MattekdError(
            "--inherit needs a weights file as --teacher-checkpoint, of a network with our decoder."
        )
    return name, teacher


def check_inheritance(settings: Settings, teachers: Mapping[str, Tappable]) -> None:
    student, teacher = _student(settings), parent_of(teachers)[1]
    with blaming("--inherit: "):
        check_can_inherit(student, teacher)


def inherited_start(
    settings: Settings,
    teachers: Mapping[str, Tappable],
    first: Pass,
    samples: SampleSet,
) -> Checkpoint:
    """Prune and refit on the CPU, on the first pass's samples. The result has no run's state."""
    if first.call.mode not in (Mode.MATTING, Mode.REFINED_MATTING):
        raise MattekdError("--inherit needs the matting pass, or --unlabeled, to refit on.")
    assert settings.seed is not None
    ratio = first.call.downsample_ratio
    crop = first.draw_crop(seeded(settings.seed, "inherit"), samples.size)
    student, seen = _student(settings), crop.height * crop.width * ratio**2
    count = min(max(int(_PIXELS / seen), _FEWEST_CLIPS), _MOST_CLIPS)
    if any(map(coarse_levels, student.modules())):
        count = min(_FOR_ROUNDING * count, _MOST_FOR_ROUNDING)
    log.info("Refitting the teacher's weights to the student on %d clips.", count)
    draws = shuffled(settings.seed, "inherit", len(samples), range(count))
    loader = Loader({first.name: samples}, 0, most_unreadable=settings.max_unreadable_share)
    (batch,) = loader.load([Request(first.name, settings.seed, draws, crop, frames=2)])
    clips = first.source(to_device(batch, torch.device("cpu")))
    teacher = parent_of(teachers)[1].eval()
    with torch.no_grad():
        failed = torch.cat([not_finite(teacher(x[None], downsample_ratio=ratio)) for x in clips])
    if failed.any():
        names = listing([samples.describe(draws[n].sample) for n in failed.nonzero()])
        message = f"--inherit: {next(iter(teacher_sources(settings).values())).title} {FAILED}"
        if failed.all():
            raise MattekdError(f"{message} on all of {names}.")
        log.warning("%s on %s. The refit leaves these out.", message, names)
    kept = inherit(student, teacher, clips[~failed], ratio)
    extras = {_KEPT + tap.replace(".", "/"): channels for tap, channels in kept.items()}
    return Checkpoint(student.state_dict(), extras, {}, {})


def _student(settings: Settings) -> MattingNetwork:
    student = MattingNetwork(
        settings.model_variant, widths=settings.widths, frame_size=settings.frame_size
    )
    with blaming("--quantize: "):
        student.round(settings.quantize)
    return student
