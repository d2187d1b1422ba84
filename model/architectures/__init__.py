"""The networks that can be built by name. Each file here has one backbone."""

from mattekd.model.architectures import bimobilenet, mobilenetv3, resnet50  # noqa: F401
from mattekd.model.architectures.base import ARCHITECTURES, Architecture
from mattekd.model.architectures.timm import timm_architecture

DEFAULT_VARIANT = "mobilenetv3"


def architecture_of(variant: str) -> Architecture:
    if variant.startswith("timm/"):
        return timm_architecture(variant.removeprefix("timm/"))
    return ARCHITECTURES[variant]
