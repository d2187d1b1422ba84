"""A teacher: a trained network that never changes."""

from typing import Self

import torch
from torch import Tensor, nn

from mattekd.model.parts import Call, Prediction, Tappable


class Teacher(nn.Module):
    """Frozen, always in eval mode, and without gradients."""

    def __init__(self, network: Tappable) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, src: Tensor, call: Call) -> Prediction:
        return self.network.run(src, call)
