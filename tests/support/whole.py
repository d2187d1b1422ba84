"""Tiny whole networks, in the forms that users' take. It is also a plugin."""

import torch
import torch.nn.functional as F
from torch import nn

from mattekd.distill.teachers import register_teacher
from mattekd.model import register_network


@register_teacher("unet_teacher")
def seeded_unet():
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        return UNet(12)


@register_network("unet")
class UNet(nn.Module):
    """An alpha and no state, for sides that are multiples of 4."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1).requires_grad_(False)
        self.model = nn.Sequential(
            nn.Conv2d(width, width, 3, 2, 1),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, 2, 1),
        )
        self.head = nn.Conv2d(2 * width, 1, 1)

    def forward(self, src):
        skip = self.stem(src.sub_(0.5).view(-1, *src.shape[2:]))
        joined = torch.cat([skip, F.interpolate(self.model(skip), scale_factor=4)], dim=1)
        return self.head(joined).sigmoid().unflatten(0, src.shape[:2])


@register_network("recurrent")
class Recurrent(nn.Module):
    """A foreground and an alpha at half the size, and two states that zeros can stand in for."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv2d(3, 8, 3, 2, 1)
        self.head = nn.Conv2d(8, 4, 1)

    def remember(self, x, state):
        return (x + state).tanh()

    def forward(self, src, state=None, mean=0):
        outputs = []
        for frame in src.unbind(1):
            x = self.encoder(frame)
            state = self.remember(x, torch.zeros_like(x) if state is None else state)
            mean = (mean + x.mean((2, 3))) / 2
            outputs.append(self.head(state + mean[..., None, None]).sigmoid())
        return *torch.stack(outputs, 1).split([3, 1], dim=2), state, mean


@register_network("joining")
class Joining(Recurrent):
    """Its states are one tuple, and the first must have the features' size."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Conv2d(16, 8, 1)

    def remember(self, x, state):
        return self.gate(torch.cat([x, state], dim=1)).tanh()

    def forward(self, src, states=()):
        _, pha, *states = super().forward(src, *states)
        return pha, tuple(states)
