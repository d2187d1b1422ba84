from typing import Annotated, Any

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import Amount, Name, Positive, Several, UserPath

PICTURE_TEACHER_SETTINGS = ("teacher_mean", "teacher_std", "teacher_logits")
TEACHER_SETTINGS = (
    *("teacher_checkpoint", "foundation_teacher", "extra_teachers", "teacher_deepspeed_config"),
    *("teacher_size", *PICTURE_TEACHER_SETTINGS),
)
_Side = Annotated[int, Field(ge=32, le=8192)]


class DistillationSettings(Section):
    """Distillation"""

    distill: bool = False
    """Learn from a teacher network as well as from the labels. --no-distill makes the control
    run: it also drops a recipe's terms, and its teachers unless they label footage."""
    teacher_checkpoint: UserPath | None = None
    """The matting teacher: a weights file, an ONNX file, or a name that a --plugin registers. By
    default RobustVideoMatting's MobileNetV3 (GPL-3.0) is downloaded."""
    teacher_size: Annotated[Several[_Side], Field(max_length=2)] | None = None
    """The size at which the teachers see the frames: the longer side, or WIDTH,HEIGHT. It may be
    above the student's, which is the default unless an ONNX file fixes another."""
    teacher_mean: Several[Amount] | None = None
    """What an ONNX teacher of single pictures needs subtracted from RGB in [0, 1]. Give one
    number, or one for each channel."""
    teacher_std: Several[Positive] | None = None
    """What an ONNX teacher of single pictures needs RGB divided by, after --teacher-mean. Give one
    number, or one for each channel."""
    teacher_logits: bool = False
    """Apply a sigmoid to the output of an ONNX teacher of single pictures, as BiRefNet needs."""
    foundation_teacher: str | None = None
    """A DINOv2 that teaches the backbone. Give a folder, or a name like facebook/dinov2-small."""
    extra_teachers: dict[Name, UserPath] | None = None
    """Add teachers, as {name: path}. A path is a DINOv2's folder, or anything that
    --teacher-checkpoint takes."""
    distill_terms: Annotated[dict[str, Any], Field(min_length=1)] | None = None
    """The losses that compare the student with its teachers, as {name: {key: value}}. By default
    each kind of teacher has the terms of its recipe in recipes/distill."""
    distill_weight: Amount = 1.0
    """The factor on the whole distillation loss, before it is added to the loss on the labels."""
    learning_rate_adapters: Amount = 1e-3
    """The learning rate of the 1×1 convolutions that map the student's features to a teacher's."""
