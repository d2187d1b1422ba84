"""The convolutional GRU: the only part of the network that knows about time."""

import torch
from torch import Tensor, nn

from mattekd.model.layers import Shift, bconv


def gated(wide: nn.Module, narrow: nn.Module | None, x: Tensor, mask: Tensor | None) -> Tensor:
    """Apply the 3x3 branch where the mask is set, plus the 1x1 branch if there is one."""
    return wide(x) if narrow is None else wide(x) * mask + narrow(x)


class ConvGRU(nn.Module):
    """A GRU on the second half of the channels; the first half passes by."""

    def __init__(self, channels: int, binary: bool, masked: bool = False) -> None:
        super().__init__()

        def gate(outputs: int, kernel: int, activation: nn.Module) -> nn.Sequential:
            if not binary:
                return nn.Sequential(nn.Conv2d(channels, outputs, kernel, padding=1), activation)
            shift = [Shift(outputs)] if masked else []
            return nn.Sequential(*bconv(channels, outputs, kernel, bias=True), *shift, activation)

        self.ih = gate(channels, 3, nn.Sigmoid())
        self.ih_1x1 = gate(channels, 1, nn.Sigmoid()) if masked else None
        self.hh = gate(channels // 2, 3, nn.Tanh())
        self.hh_1x1 = gate(channels // 2, 1, nn.Tanh()) if masked else None

    def forward(
        self, x: Tensor, state: Tensor | None, frames: int, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Take x (B·T, C, H, W) and mask (B·T, 1, H, W); return the output and the last state."""
        bypass, recurrent = x.chunk(2, dim=1)
        inputs = recurrent.unflatten(0, (-1, frames)).unbind(1)
        masks = [None] * frames if mask is None else mask.unflatten(0, (-1, frames)).unbind(1)
        h = torch.zeros_like(inputs[0]) if state is None else state.to(x.dtype).expand_as(inputs[0])
        outputs = []
        for frame, frame_mask in zip(inputs, masks, strict=True):
            r, z = gated(self.ih, self.ih_1x1, torch.cat([frame, h], 1), frame_mask).chunk(2, dim=1)
            candidate = gated(self.hh, self.hh_1x1, torch.cat([frame, r * h], 1), frame_mask)
            h = (1 - z) * h + z * candidate
            outputs.append(h)
        return torch.cat([bypass, torch.stack(outputs, dim=1).flatten(0, 1)], dim=1), h
