"""The teacher: a trained network that never changes."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from mattekd.distill.hooks import Outputs, collect
from mattekd.model import MattingNetwork


class Teacher(nn.Module):
    """Frozen, always in eval mode, and without gradients."""

    def __init__(self, network: MattingNetwork) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(
        self, src: Tensor, downsample_ratio: float, segmentation_pass: bool, paths: Sequence[str]
    ) -> Outputs:
        """Return what the modules at these paths make of `src`."""
        with collect(self.network, paths) as outputs:
            self.network(
                src, downsample_ratio=downsample_ratio, segmentation_pass=segmentation_pass
            )
        return outputs
