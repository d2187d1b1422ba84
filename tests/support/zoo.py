"""A plugin of small networks whose layers do what a trainer tends not to expect."""

import random
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

from mattekd.model import Backbone, register_architecture
from mattekd.model.architectures.base import DECODER_WIDTHS

WIDTH = 8
conv = partial(nn.Conv2d, WIDTH, WIDTH, 3, padding=1)
norm = partial(nn.BatchNorm2d, WIDTH)


class Reshaped(nn.Module):
    def __init__(self, layer, *shape):
        super().__init__()
        self.layer, self.shape = layer, shape

    def forward(self, x):
        return self.layer(x.reshape(len(x), WIDTH, *self.shape)).reshape(x.shape)


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        rows = x.movedim(1, -1)
        return self.norm(rows.reshape(-1, WIDTH)).view(rows.shape).movedim(-1, 1)


class NormWithTanh(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class SyncNormWithTanh(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class KeptInEval(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


def timms_norm():
    from timm.layers import BatchNormAct2d

    return BatchNormAct2d(WIDTH, act_layer=nn.SiLU)


def tied():
    layers = nn.Sequential(conv(), nn.Tanh(), conv())
    layers[2].weight = layers[0].weight
    return layers


def shared():
    block = nn.Sequential(conv(bias=False), norm())
    return nn.Sequential(block, nn.Tanh(), nn.Sequential(block))


class Mask(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.rand(WIDTH, WIDTH, 3, 3).round())

    def forward(self, weight):
        return weight * self.mask


class Initialised(nn.Module):
    """As LSQ sets its step: from the first batch."""

    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.ones(1))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if self.training and not self.ready:
            self.step.data.copy_(2 + x.detach().abs().mean())
            self.ready.fill_(True)
        return (x / self.step).tanh()


class Clipped(nn.Module):
    """As BinaryConnect holds its weights in a range, here from outside their layer."""

    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x):
        self.conv.weight.data = self.conv.weight.data.clamp(-0.0625, 0.0625)
        return self.conv(x)


class FrozenCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, x):
        self.calls.data += self.training
        return x + 1 / self.calls.sum()


class Observer(nn.Module):
    """It rebinds one buffer, counts in another, and has two that are constant."""

    def __init__(self):
        super().__init__()
        self.register_buffer("range", torch.ones(WIDTH, 1, 1))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.register_buffer("blur", torch.full((WIDTH, 1, 3, 3), 1 / 9), persistent=False)

    def forward(self, x):
        if self.training:
            self.range = 0.7 * self.range + 0.3 * x.detach().abs().mean((0, 2, 3)).view(-1, 1, 1)
            self.calls += 1
        return F.conv2d(x.maximum(self.floor) / self.range, self.blur, padding=1, groups=WIDTH)


class Attention(nn.Module):
    """torch's attention reads the weight of its child `out_proj` without calling it."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.1, batch_first=True)

    def forward(self, x):
        tokens, few = (each.flatten(2).mT for each in (x, F.adaptive_avg_pool2d(x, 2)))
        return x + self.attention(tokens, few, few)[0].mT.reshape(x.shape)


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.head = nn.Parameter(torch.ones(5)), nn.Linear(4, 4)

    def forward(self, x):
        return x


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(conv(), nn.Dropout(0.2), StochasticDepth(0.3, "row"))

    def forward(self, x):
        return x + self.branch(x) * (random.random() + np.random.rand())


LAYERS = {
    "norm_of_rows": Rows,
    "norm_1d": lambda: Reshaped(nn.BatchNorm1d(WIDTH), -1),
    "norm_3d": lambda: Reshaped(nn.BatchNorm3d(WIDTH), 2, 2, -1),
    "norm_not_affine": partial(norm, affine=False),
    "norm_untracked": partial(norm, track_running_stats=False),
    "norm_cumulative": partial(norm, momentum=None),
    "norm_subclass": partial(NormWithTanh, WIDTH),
    "norm_of_timm": timms_norm,
    "norm_synchronised": partial(nn.SyncBatchNorm, WIDTH),
    "norm_synchronised_subclass": partial(SyncNormWithTanh, WIDTH),
    "norm_in_eval": lambda: KeptInEval(norm()),
    "norm_frozen": partial(FrozenBatchNorm2d, WIDTH),
    "instance_norm": partial(nn.InstanceNorm2d, WIDTH, affine=True, track_running_stats=True),
    "tied": tied,
    "shared": shared,
    "weight_norm": lambda: parametrizations.weight_norm(conv()),
    "spectral_norm": lambda: parametrizations.spectral_norm(conv()),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(conv()),
    "masked": lambda: parametrize.register_parametrization(conv(), "weight", Mask()),
    "initialised": Initialised,
    "clipped": Clipped,
    "frozen_counter": FrozenCounter,
    "observer": Observer,
    "attention": Attention,
    "unused": Unused,
    "dropping": Dropping,
}
SIZE = 3
"""So many networks between them hold every layer."""


def layers_of(seed):
    names = random.Random(seed // SIZE).sample(list(LAYERS), len(LAYERS))
    return names[seed % SIZE :: SIZE]


class Zoo(Backbone):
    channels = (WIDTH,) * 4
    rounds_up = True
    names = ()

    def __init__(self):
        super().__init__()
        self.first = Unused()  # The first parameter of its group gets no gradient.
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(i, o, 3, 2, 1), nn.Tanh())
            for i, o in pairwise((3, *self.channels))
        )
        for index, name in enumerate(self.names):
            self.stages[index % 4].add_module(name, LAYERS[name]())

    def blocks(self):
        return list(self.stages)

    def forward(self, x):
        return [x := stage(x) for stage in self.stages]


NETWORKS = {f"zoo{seed}": layers_of(seed) for seed in range(3 * SIZE)} | {"zoo": list(LAYERS)}
NETWORKS["zoo_alike"] = [name for name in LAYERS if name != "initialised"]
NETWORKS["zoo_twice"] = ["dropping", "dropping"]
register_architecture("zoo_empty", widths=dict.fromkeys(DECODER_WIDTHS, WIDTH))(Zoo)
for variant, names in NETWORKS.items():
    register = register_architecture(variant, widths=dict.fromkeys(DECODER_WIDTHS, WIDTH))
    register(type(variant, (Zoo,), {"names": names}))
