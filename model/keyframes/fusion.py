"""The small network that fuses a carried correction into a matte (Cheng et al., 2021)."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.errors import MattekdError
from mattekd.model.blocks.ops import channels_last, normalize
from mattekd.model.keyframes.carrying import plain_change
from mattekd.storage.weights import load_strictly, read_part

FUSION_PART = "fusion"


class FusionNetwork(nn.Module):
    """Improves on `plain_change`, with which it starts."""

    def __init__(self) -> None:
        super().__init__()

        def conv(inputs: int = 32, outputs: int = 32) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.first = conv(inputs=9)
        self.blocks = nn.ModuleList(nn.Sequential(conv(), nn.ReLU(), conv()) for _ in range(2))
        self.last = conv(outputs=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, frames: Tensor, old: Tensor, carried: Tensor, distances: Tensor) -> Tensor:
        """Return what to add to the old alpha. `distances` (N,) are shares of the reach."""
        near = distances.view(-1, 1, 1, 1).expand_as(old)
        x = torch.cat([normalize(frames), old, carried, near, 1 - near], dim=1)
        x = self.first(channels_last(x.to(next(self.last.parameters()).dtype))).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        # Where nothing was corrected, nothing may change.
        touched = F.max_pool2d(carried[:, 1:].sum(1, keepdim=True), 9, 1, 4)
        return plain_change(carried, old) + (10 * touched).clamp(max=1) * self.last(x).float()


def load_fusion(path: Path) -> FusionNetwork:
    """Read a run's `fusion.safetensors`, or its checkpoint."""
    if not (weights := read_part(path, FUSION_PART)):
        raise MattekdError(f"{path} holds no fusion network. `--passes fusion` trains one.")
    load_strictly(fusion := FusionNetwork(), weights, f"{path} does not fit the fusion network")
    return fusion.eval().requires_grad_(False)
