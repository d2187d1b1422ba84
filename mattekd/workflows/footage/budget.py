"""--megabytes: narrowing, dropping and rounding, by what each costs the student and saves the file.

Each change is measured alone and before any training, and their harms are taken to add up. The
choice with the least harm for its size is then found as in Shoham and Gersho, 1988.
"""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mattekd.distill.taps import read_taps
from mattekd.errors import MattekdError
from mattekd.export.onnx import serialize_onnx
from mattekd.export.packing import weights_a_byte
from mattekd.media.footage import spread
from mattekd.model import MattingNetwork
from mattekd.model.architectures import architecture_of
from mattekd.model.parts import Call, Mode
from mattekd.model.quantize import LEVELS, bake, grid
from mattekd.model.transforms.narrowing import narrowed

_GATES = (16, 24, 40, 64, 120)
_FEWEST_WEIGHTS = 128
"""Smaller layers would spend more bytes on being unpacked than they save."""
_JUDGED_TAPS, _JUDGED_CLIPS = ("aspp", "decoder.decode3", "decoder.decode1", "pha"), 6
_MARGIN = 0.998


class Cuts(NamedTuple):
    """The trainer's settings of these names."""

    widths: dict[str, int]
    quantize: dict[str, str]


def check_within_reach(student: MattingNetwork, megabytes: float) -> None:
    architecture = architecture_of(student.variant)
    widths = dict.fromkeys(architecture.droppable, 0)
    widths |= {"gates": _GATES[0]} if architecture.has_gates else {}
    least = MattingNetwork(student.variant, widths=student.widths | widths).eval()
    smallest = file_bytes(least, dict.fromkeys(_rounded_layers(least), "w1")) / _MARGIN / 1e6
    if smallest > megabytes:
        raise MattekdError(
            f"--megabytes {megabytes:g} is out of reach: the smallest student of this teacher "
            f"takes {smallest + 0.005:.2f}. See also --precision 1bit."
        )


def file_bytes(network: MattingNetwork, quantize: Mapping[str, str]) -> int:
    network = copy.deepcopy(network)
    network.round(quantize)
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
        size = file_bytes(narrowed(student, cuts.widths, clips[:2, -1]), cuts.quantize)
        if size <= allowed or counted > for_weights:
            return cuts
        for_weights = counted - (size - allowed)


class _Costs:
    def __init__(self, student: MattingNetwork, clips: Tensor) -> None:
        self._clips, frames = clips[spread(range(len(clips)), _JUDGED_CLIPS)], clips[:, -1]
        self._exact, architecture = self._features(student), architecture_of(student.variant)
        widest = student.widths.get("gates", _GATES[-1] + 1)
        options = [{"gates": n} for n in _GATES if architecture.has_gates and n < widest]
        networks = [(widths, narrowed(student, widths, frames)) for widths in [{}, *options]]
        self._gates = [(widths, self._harm(x), _rounded_layers(x)) for widths, x in networks]
        self._drops = {
            block: self._harm(narrowed(student, {block: 0}, frames))
            for block in architecture.droppable
        }
        layers = _rounded_layers(student).items()
        self._roundings = {path: self._harms_of(student, weight) for path, weight in layers}

    def choose(self, price: float) -> tuple[Cuts, float]:
        """Return what has the least harm plus `price` for each byte, and its weights' bytes."""
        choices = []
        for gates, total, layers in self._gates:
            widths, schemes, costs = dict(gates), {}, {}
            for path, weight in layers.items():
                harms = self._roundings[path].items()
                costs[path], schemes[path] = min(
                    (h + price * _bytes(weight, s), s) for s, h in harms
                )
            for block, harm in self._drops.items():
                inside = [p for p in layers if p.startswith(f"backbone.features.{block[5:]}.")]
                if harm < sum(costs[path] for path in inside):
                    total, widths[block] = total + harm, 0
                    for path in inside:
                        del costs[path], schemes[path]
            size = sum(_bytes(layers[path], scheme) for path, scheme in schemes.items())
            choices.append((total + sum(costs.values()), Cuts(widths, schemes), size))
        return min(choices, key=lambda choice: choice[0])[1:]

    def _harms_of(self, student: MattingNetwork, weight: Tensor) -> dict[str, float]:
        """Measure one scheme. The others' harm follows from how far they move the weights."""
        exact = weight.clone()
        errors = {name: torch.mul(*grid(exact, levels)) - exact for name, levels in LEVELS.items()}
        weight += errors["w2"]
        harm = self._harm(student) / (errors["w2"].square().sum().item() + 1e-30)
        weight.copy_(exact)
        return {name: harm * error.square().sum().item() for name, error in errors.items()}

    def _harm(self, network: MattingNetwork) -> float:
        """Return the mean share of the judged taps' variance that is lost."""
        ours = self._features(network)
        shares = [(ours[k] - x).square().mean() / (x.var() + 1e-3) for k, x in self._exact.items()]
        return torch.stack(shares).mean().item()

    def _features(self, network: MattingNetwork) -> dict[str, Tensor]:
        return read_taps(network, self._clips, Call(Mode.MATTING), _JUDGED_TAPS)[1]


def _rounded_layers(network: MattingNetwork) -> dict[str, Tensor]:
    layers = ((path, x) for path, x in network.named_modules() if isinstance(x, nn.Conv2d))
    return {path: x.weight for path, x in layers if x.weight.numel() >= _FEWEST_WEIGHTS}


def _bytes(weight: Tensor, scheme: str) -> float:
    """Each channel also has a step and a bias of 16 bits."""
    return weight.numel() / weights_a_byte(LEVELS[scheme]) + 4 * len(weight)
