"""What a float student loses by one change, before any training.

A harm is the share of some taps' variance that is lost. The changed layer first makes up for what
it can, as it will when the student inherits its weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mattekd.distill.taps import read_taps
from mattekd.model import MattingNetwork
from mattekd.model.parts import Call, Mode
from mattekd.model.quantize import LEVELS, grid
from mattekd.model.transforms.least_squares import choose_channels
from mattekd.model.transforms.narrowing import narrowed
from mattekd.model.transforms.probing import AT_ONCE, convolutions, output_sizes, patches, watching
from mattekd.model.transforms.rounding import damped, round_together

_JUDGED_TAPS, _JUDGED_CLIPS = ("aspp", "decoder.decode3", "decoder.decode1", "pha"), 6


class Harms:
    def __init__(self, student: MattingNetwork, clips: Tensor) -> None:
        """A few of the clips (B, T, 3, H, W) judge a change, which is fitted to the others."""
        judged = torch.arange(len(clips)) % max(len(clips) // _JUDGED_CLIPS, 2) == 0
        self._student, self._clips, self._frames = student, clips[judged], clips[~judged, -1]
        self._layers, self._exact = convolutions(student), self._features(student)
        self._grams = self._input_products(clips[~judged])

    def of_rounding(self, path: str) -> dict[str, float]:
        """By scheme."""
        weight, gram = self._layers[path].weight, self._gram(path)
        rounded = [
            torch.mul(*grid(weight, levels))
            if levels == LEVELS["w8"]
            else round_together(weight.reshape(len(gram), -1, gram.shape[1]), gram, levels)
            for levels in LEVELS.values()
        ]
        return dict(zip(LEVELS, self._of_weights(path, rounded), strict=True))

    def of_fewer_inputs(self, path: str, counts: Sequence[int]) -> list[float]:
        """If a dense convolution reads only so many of its channels."""
        weight, gram = self._layers[path].weight, damped(self._gram(path), 1e-3)[0].double()
        area, rows = weight[0, 0].numel(), weight.flatten(1).double()
        order = choose_channels(gram[::area, ::area], weight, max(counts), 1)
        pruned = [torch.zeros_like(rows) for _ in counts]
        for each, count in zip(pruned, counts, strict=True):
            kept = (order[:count, None] * area + torch.arange(area)).flatten()
            wanted = rows @ gram[:, kept]
            each[:, kept] = torch.linalg.solve(gram[kept][:, kept], wanted, left=False)
        return self._of_weights(path, [each.float() for each in pruned])

    def of_narrowing(self, widths: Mapping[str, int]) -> float:
        """Of narrower gates, or of dropping a block."""
        return self._of_network(narrowed(self._student, widths, self._frames))

    def _of_weights(self, path: str, weights: list[Tensor]) -> list[float]:
        """Measure the middle one. The others' harm follows from how far they move the output."""
        own = self._layers[path].weight
        exact, errors = own.clone(), [each.reshape(own.shape) - own for each in weights]
        gram = damped(self._gram(path), 0.01)
        rows = (each.reshape(len(gram), -1, gram.shape[1]) for each in errors)
        moves = [(each @ gram * each).sum().item() for each in rows]
        own += errors[middle := len(errors) // 2]
        harm = self._of_network(self._student) / (moves[middle] + 1e-30)
        own.copy_(exact)
        return [harm * move for move in moves]

    def _of_network(self, network: MattingNetwork) -> float:
        ours = self._features(network)
        shares = [(ours[k] - x).square().mean() / (x.var() + 1e-3) for k, x in self._exact.items()]
        return torch.stack(shares).mean().item()

    def _features(self, network: MattingNetwork) -> dict[str, Tensor]:
        return read_taps(network, self._clips, Call(Mode.MATTING), _JUDGED_TAPS)[1]

    def _gram(self, path: str) -> Tensor:
        """The inputs of a layer that cannot be followed count as unrelated."""
        if path in self._grams:
            return self._grams[path]
        return torch.eye(self._layers[path].weight[0].numel())[None]

    def _input_products(self, clips: Tensor) -> dict[str, Tensor]:
        grams: dict[str, Any] = dict.fromkeys(output_sizes(self._student, clips[:1, 0], 1), 0)

        def add(path: str, x: Tensor, _output: Tensor) -> None:
            read = patches(self._layers[path], x, len(clips))
            grams[path] += read @ read.mT / read.shape[2]

        for part in clips.split(AT_ONCE):
            states = self._student.predict(part[:, 0]).rec
            with watching(self._student, grams, add):
                self._student.predict(part[:, -1], states)
        return grams
