"""--megabytes: narrowing, dropping and rounding, by what each costs the student and saves the file.

Each change is measured alone and before any training, and their harms are taken to add up. The
choice with the least harm for its size is then found as in Shoham and Gersho, 1988.
"""

import math
from collections.abc import Mapping
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mattekd.errors import MattekdError
from mattekd.export.onnx import serialize_onnx
from mattekd.export.packing import weights_a_byte
from mattekd.model import MattingNetwork
from mattekd.model.architectures import architecture_of
from mattekd.model.architectures.base import backbone_widths
from mattekd.model.quantize import LEVELS, bake
from mattekd.model.transforms.probing import convolutions
from mattekd.workflows.footage.harms import Harms
from mattekd.workflows.footage.shape import share_of

_GATES = (16, 24, 40, 64, 120)
_SHARES = (0.85, 0.7, 0.55, 0.4, 0.25)
"""Of a block's inner channels."""
_FEWEST_WEIGHTS = 128
"""Smaller layers would spend more bytes on being unpacked than they save."""
_MARGIN = 0.998


class Cuts(NamedTuple):
    """The trainer's settings of these names."""

    widths: dict[str, int]
    quantize: dict[str, str]


class _Option(NamedTuple):
    """One value of one width."""

    widths: dict[str, int]
    harm: float
    shares: dict[str, float]
    """What stays of each layer that it changes."""


_UNCHANGED = _Option({}, 0, {})


def check_within_reach(student: MattingNetwork, megabytes: float) -> None:
    widths = {name: min(each) for name, each in _narrower(student).items()}
    layers = _rounded_layers(_with(student, widths))
    smallest = file_bytes(student, Cuts(widths, dict.fromkeys(layers, "w1"))) / _MARGIN / 1e6
    if smallest > megabytes:
        raise MattekdError(
            f"--megabytes {megabytes:g} is out of reach: the smallest student of this teacher "
            f"takes {smallest + 0.005:.2f}. See also --precision 1bit."
        )


@torch.no_grad()
def file_bytes(student: MattingNetwork, cuts: Cuts) -> int:
    network = _with(student, cuts.widths)
    for parameter in network.parameters():  # A file holds equal tensors only once.
        parameter.normal_(std=0.01)
    network.round(cuts.quantize)
    bake(network)
    return len(serialize_onnx(network))


@torch.no_grad()
def fit_to_size(student: MattingNetwork, clips: Tensor, megabytes: float) -> Cuts:
    """`student` is the float one, and `clips` (B, T, 3, H, W) have the size that it sees."""
    costs, allowed = _Costs(student, clips), megabytes * 1e6 * _MARGIN
    for_weights = allowed
    while True:  # The rest of the file depends a little on the choice.
        low, high = 1e-14, 1e3
        for _ in range(50):
            price = (low * high) ** 0.5
            low, high = (price, high) if costs.choose(price)[1] > for_weights else (low, price)
        cuts, counted = costs.choose(high)
        size = file_bytes(student, cuts)
        if size <= allowed or counted > for_weights:
            return cuts
        for_weights = counted - (size - allowed)


class _Costs:
    def __init__(self, student: MattingNetwork, clips: Tensor) -> None:
        self._layers, harms = _rounded_layers(student), Harms(student, clips)
        self._roundings = {path: harms.of_rounding(path) for path in self._layers}
        self._blocks = {
            name: [_UNCHANGED, *_options(student, harms, name, widths)]
            for name, widths in _narrower(student).items()
        }
        self._gates = self._blocks.pop("gates", [_UNCHANGED])

    def choose(self, price: float) -> tuple[Cuts, float]:
        """Return what has the least harm plus `price` for each byte, and its weights' bytes."""
        return min((self._choose_with(x, price) for x in self._gates), key=itemgetter(0))[1:]

    def _choose_with(self, gates: _Option, price: float) -> tuple[float, Cuts, float]:
        """Once the gates are given, each block can be decided alone."""

        def best(path: str, *options: _Option) -> tuple[float, float, str]:
            share = math.prod(each.shares.get(path, 1) for each in (gates, *options))
            sizes = {scheme: share * _bytes(self._layers[path], scheme) for scheme in LEVELS}
            harms = self._roundings[path].items()
            return min((bool(share) * h + price * sizes[s], sizes[s], s) for s, h in harms)

        def cost(option: _Option) -> float:
            return option.harm + sum(best(p, option)[0] - best(p)[0] for p in option.shares)

        taken = [min(options, key=cost) for options in self._blocks.values()]
        costs, sizes, schemes = zip(*(best(path, *taken) for path in self._layers), strict=True)
        widths = {name: width for each in (gates, *taken) for name, width in each.widths.items()}
        quantize = dict(compress(zip(self._layers, schemes, strict=True), sizes))
        total = sum(costs) + sum(each.harm for each in (gates, *taken))
        return total, Cuts(widths, quantize), sum(sizes)


def _options(student: MattingNetwork, harms: Harms, name: str, widths: list[int]) -> list[_Option]:
    own = _rounded_layers(student)
    with torch.device("meta"):
        left = {width: convolutions(_with(student, {name: width})) for width in widths}
    pruned = [width for width in widths if width and name != "gates"]
    harm = {n: 0 if n in pruned else harms.of_narrowing({name: n}) for n in widths}
    for path, weight in own.items():
        counts = [left[width][path].weight.shape[1] for width in pruned]
        if counts and min(counts) < weight.shape[1]:
            for width, more in zip(pruned, harms.of_fewer_inputs(path, counts), strict=True):
                harm[width] += more

    def shares(layers: Mapping[str, nn.Conv2d]) -> dict[str, float]:
        counts = {path: layers[path].weight.numel() if path in layers else 0 for path in own}
        return {p: count / own[p].numel() for p, count in counts.items() if count < own[p].numel()}

    return [_Option({name: width}, harm[width], shares(left[width])) for width in widths]


def _narrower(student: MattingNetwork) -> dict[str, list[int]]:
    """Return the values that each width of the backbone may fall to."""
    architecture, own = architecture_of(student.variant), backbone_widths(student.widths)
    shares = _SHARES if student.backbone.channel_groups() else ()
    tried = {name: {share_of(width, each) for each in shares} for name, width in own.items()}
    for block in architecture.droppable:
        tried[block].add(0)
    if architecture.has_gates:
        tried["gates"] = set(_GATES)
    widths = {
        name: sorted(n for n in each if n < own.get(name, n + 1)) for name, each in tried.items()
    }
    return {name: each for name, each in widths.items() if each}


def _with(student: MattingNetwork, widths: Mapping[str, int]) -> MattingNetwork:
    return MattingNetwork(student.variant, widths={**student.widths, **widths}).eval()


def _rounded_layers(network: MattingNetwork) -> dict[str, Tensor]:
    layers = convolutions(network).items()
    return {path: x.weight for path, x in layers if x.weight.numel() >= _FEWEST_WEIGHTS}


def _bytes(weight: Tensor, scheme: str) -> float:
    """Each channel also has a step and a bias of 16 bits."""
    return weight.numel() / weights_a_byte(LEVELS[scheme]) + 4 * len(weight)
