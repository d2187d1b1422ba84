"""Guided filters (He et al., 2010; Wu et al., 2018) that lift a prediction to full size."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.blocks.layers import binary_unit, float_unit
from mattekd.model.blocks.ops import at_least_fp32, grey, resize


def _guide(image: Tensor) -> Tensor:
    image = at_least_fp32(image)
    return torch.cat([image, grey(image)], dim=1)


class _GuidedFilter(nn.Module, ABC):
    """Fits y = A·x + b locally at the base size, and applies it at the full size.

    The statistics are fp32 in every precision: in 16 bits the variance comes out negative.
    """

    @abstractmethod
    def _mean(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _slope(self, covariance: Tensor, variance: Tensor, hidden: Tensor) -> Tensor: ...

    def forward(self, full: Tensor, base: Tensor, y: Tensor, hidden: Tensor) -> Tensor:
        """Lift y (N, 4, h, w) from the size of the image `base` to that of `full`."""
        slope, offset = self.coefficients(base, y, hidden)
        return resize(slope, full.shape[-2:]) * _guide(full) + resize(offset, full.shape[-2:])

    def coefficients(self, base: Tensor, y: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return A and b. Their fourth channel, the alpha's, goes with the image's grey."""
        x, y = _guide(base), at_least_fp32(y)
        with torch.autocast(x.device.type, enabled=False):
            mean_x, mean_y = self._mean(x), self._mean(y)
            covariance = self._mean(x * y) - mean_x * mean_y
            variance = self._mean(x * x) - mean_x * mean_x
        slope = self._slope(covariance, variance, hidden).to(x.dtype)
        return slope, mean_y - slope * mean_x


class FastGuidedFilter(_GuidedFilter):
    """The classic filter, with no parameters."""

    def _mean(self, x: Tensor) -> Tensor:
        # On CUDA, torch 2.11 gives wrong gradients if it pads a channels-last input itself.
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, stride=1)

    def _slope(self, covariance: Tensor, variance: Tensor, hidden: Tensor) -> Tensor:
        return covariance / (variance + 1e-5)


class _BoxFilter(nn.Conv2d):
    """A learned 3x3 mean that computes in its input's precision."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1, groups=channels, bias=False)
        nn.init.constant_(self.weight, 1 / 9)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight.to(x.dtype), None)


class DeepGuidedFilter(_GuidedFilter):
    """Learns the box filter, and the slope from the statistics and the decoder's features."""

    def __init__(self, hidden: int, width: int, binary: bool) -> None:
        super().__init__()
        unit = binary_unit if binary else float_unit
        self.box_filter = _BoxFilter(4)
        self.conv = nn.Sequential(
            *unit(8 + hidden, width, 1),
            *unit(width, width, 1),
            nn.Conv2d(width, 4, 1),
        )

    def is_untrained(self) -> bool:
        return bool((self.box_filter.weight == 1 / 9).all())

    def _mean(self, x: Tensor) -> Tensor:
        return self.box_filter(x)

    def _slope(self, covariance: Tensor, variance: Tensor, hidden: Tensor) -> Tensor:
        return self.conv(torch.cat([covariance, variance, hidden], dim=1).to(hidden.dtype))
