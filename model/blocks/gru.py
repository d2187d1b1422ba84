"""The convolutional GRU: the only part of the network that knows about time."""

import torch
from torch import Tensor, nn

from mattekd.model.blocks.layers import Shift, bconv, binarising_once
from mattekd.model.blocks.ops import blend, join_channels, join_frames, split_channels, split_frames


def gated(wide: nn.Module, narrow: nn.Module | None, x: Tensor, mask: Tensor | None) -> Tensor:
    """Apply the 3x3 branch where the mask is set, plus the 1x1 branch if there is one."""
    if narrow is None or mask is None:
        return wide(x)
    return torch.addcmul(narrow(x), wide(x), mask)


class ConvGRU(nn.Module):
    """A GRU on the second half of the channels; the first half passes by."""

    def __init__(
        self, channels: int, binary: bool, masked: bool = False, lean: bool = False
    ) -> None:
        super().__init__()

        def gate(outputs: int, kernel: int, activation: nn.Module) -> nn.Sequential:
            if not binary:
                conv = nn.Conv2d(channels, outputs, kernel, padding=kernel // 2)
                return nn.Sequential(conv, activation)
            shift = [Shift(outputs, inplace=True)] if masked else []
            return nn.Sequential(*bconv(channels, outputs, kernel, bias=True), *shift, activation)

        self.ih = gate(channels, 1 if lean else 3, nn.Sigmoid())
        self.ih_1x1 = gate(channels, 1, nn.Sigmoid()) if masked else None
        self.hh = gate(channels // 2, 3, nn.Tanh())
        self.hh_1x1 = gate(channels // 2, 1, nn.Tanh()) if masked else None

    def forward(
        self, x: Tensor, state: Tensor | None, frames: int, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Take x (B·T, C, H, W) and mask (B·T, 1, H, W); return the output and the last state."""
        bypass, recurrent = split_channels(x)
        inputs = split_frames(recurrent, frames)
        masks = [None] * frames if mask is None else split_frames(mask, frames)
        shape = inputs[0].shape  # ncnn's converter has no `expand_as`.
        h = torch.zeros_like(inputs[0]) if state is None else state.to(x.dtype).expand(shape)
        outputs = []
        with binarising_once(self):
            for frame, edges in zip(inputs, masks, strict=True):
                r, z = split_channels(gated(self.ih, self.ih_1x1, torch.cat([frame, h], 1), edges))
                candidate = gated(self.hh, self.hh_1x1, torch.cat([frame, r * h], 1), edges)
                h = blend(h.to(z.dtype), candidate, z)
                outputs.append(h)
        return join_channels(bypass, join_frames(outputs)), h
