from typing import Annotated, Any

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import Amount, Name, UserPath


class DistillationSettings(Section):
    """Distillation"""

    distill: bool = False
    """Learn from a teacher network as well as from the labels."""
    teacher_checkpoint: UserPath | None = None
    """The weights of the matting teacher. By default RobustVideoMatting's MobileNetV3 (GPL-3.0)
    is downloaded."""
    foundation_teacher: str | None = None
    """A DINOv2 that teaches the backbone. Give a folder, or a name like facebook/dinov2-small."""
    extra_teachers: dict[Name, UserPath] | None = None
    """Add teachers, as {name: path}. A path is a matting network's weights or a DINOv2's folder."""
    distill_terms: Annotated[dict[str, Any], Field(min_length=1)] | None = None
    """The losses that compare the student with its teachers, as {name: {key: value}}. By default
    each kind of teacher has the terms of its recipe in recipes/distill."""
    distill_weight: Amount = 1.0
    """The factor on the whole distillation loss, before it is added to the loss on the labels."""
    learning_rate_adapters: Amount = 1e-3
    """The learning rate of the 1×1 convolutions that map the student's features to a teacher's."""
