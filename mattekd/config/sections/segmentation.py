from typing import Annotated

from pydantic import BeforeValidator, Field, StringConstraints

from mattekd.config.sections import Section
from mattekd.config.values import Amount, Several, Whole, split_list

_Category = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
_AT_COMMAS = BeforeValidator(lambda names: split_list(names, ","))  # A name may hold a space.


class SegmentationSettings(Section):
    """Segmentation"""

    segmentation_categories: Annotated[Several[_Category], _AT_COMMAS] = ("person",)
    """The COCO and YouTube-VIS categories that count as foreground, joined by commas."""
    segmentation_labels: Several[int] | None = None
    """The values that count as foreground in the masks of --segmentation-dir, joined by commas.
    By default every value but 0 does."""
    ignore_label: Whole | None = None
    """Leave pixels with this value in the masks of --segmentation-dir out of the loss."""
    auxiliary_weights: Annotated[Several[Amount], Field(max_length=4)] | None = None
    """Add segmentation losses on the decoder's stages at strides 2, 4, 8 and 16, with these
    weights, joined by commas."""
