"""The networks that can be built by name. Each file here has one backbone."""

from dataclasses import replace

from mattekd.model.architectures import (  # noqa: F401
    bimobilenet,
    bimobilenet_small,
    mobilenetv3,
    resnet50,
)
from mattekd.model.architectures.base import (
    ARCHITECTURES,
    LEAN_SUFFIX,
    SQUEEZE_WIDTHS,
    Architecture,
)
from mattekd.model.architectures.timm import timm_architecture

DEFAULT_VARIANT = "mobilenetv3"
PACKED_VARIANTS = ("bimobilenet", "bimobilenet_small")
"""Those that a `.bits` file can hold."""


def architecture_of(variant: str) -> Architecture:
    """Any float variant's name may end in `_lean`, for its backbone under the lean decoder."""
    if variant.endswith(LEAN_SUFFIX) and variant not in ARCHITECTURES:
        full = architecture_of(variant.removesuffix(LEAN_SUFFIX))
        if not (full.binary or full.lean or full.is_whole):
            widths = {**full.widths, **SQUEEZE_WIDTHS}
            return replace(full, widths=widths, lean=True, published_key=None, width_layers={})
    if variant.startswith("timm/"):
        return timm_architecture(variant.removeprefix("timm/"))
    return ARCHITECTURES[variant]
