"""Taps: the places in a network whose outputs distillation can read."""

from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from mattekd.model.blocks.ops import join_frames
from mattekd.model.parts import Call, Mode, Prediction, Tappable

Features = dict[str, Tensor]
"""Clips (B, T, C, H, W) by tap."""
Read = Callable[[Tensor, Call, Collection[str]], tuple[Prediction, Features]]
"""`read_taps` for one network."""


class Tap(NamedTuple):
    shape: torch.Size
    """(C, H, W) for the surveyed frame."""
    modes: frozenset[Mode]
    """The kinds of call in which it is trained."""


def _main_output(output: Any) -> Tensor:
    # A decoder stage returns (features, state), and a backbone a list that ends with the deepest.
    return output if isinstance(output, Tensor) else output[-1 if isinstance(output, list) else 0]


class TapReader:
    """Hooks that stay on a network, so that a compiled `read` needs to add none."""

    def __init__(self, network: Tappable, copy: Callable[[Tensor], Tensor] = torch.clone) -> None:
        self._network, self._copy = network, copy
        self._hooks: dict[str, RemovableHandle] = {}
        self._calls: dict[str, list[Tensor]] = {}

    def watch(self, taps: Collection[str]) -> None:
        for tap in taps:
            if tap not in self._hooks and tap not in self._network.outputs:
                path, pick = self._network.aliases.get(tap, (tap, _main_output))
                module = self._network.get_submodule(path)
                self._hooks[tap] = module.register_forward_hook(partial(self._keep, tap, pick))

    def read(self, src: Tensor, call: Call, taps: Collection[str]) -> tuple[Prediction, Features]:
        """Run the network, and return those of the watched taps that were asked for and fired."""
        outputs = self._network.outputs
        self._calls = {tap: [] for tap in taps if tap not in outputs}
        prediction = self._network.run(src, call)
        calls, self._calls = self._calls, {}
        features = {tap: _as_clips(kept, *src.shape[:2]) for tap, kept in calls.items() if kept}
        for tap in outputs:
            if tap in taps and (image := _predicted(prediction, tap)) is not None:
                features[tap] = image
        return prediction, features

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _keep(self, tap: str, pick: Callable[[Any], Tensor], *hooked: Any) -> None:
        if tap in self._calls:  # A copy, since the next layer may work in place.
            self._calls[tap].append(self._copy(pick(hooked[-1])))


def read_taps(
    network: Tappable,
    src: Tensor,
    call: Call,
    taps: Collection[str],
    copy: Callable[[Tensor], Tensor] = torch.clone,
) -> tuple[Prediction, Features]:
    """Run a network, and return those of the taps that fired. No hook outlives the call."""
    with closing(TapReader(network, copy)) as reader:
        reader.watch(taps)
        return reader.read(src, call, taps)


@torch.no_grad()
def survey(network: Tappable, size: int = 64) -> dict[str, Tap]:
    """Find a network's taps by running it on one frame, which the refiner then doubles."""
    names = network.tap_names()
    training, shapes = network.training, dict[str, torch.Size]()
    network.eval()
    for side, call in ((2 * size, Call.matting(0.5)), (size, Call(Mode.SEGMENTATION))):
        unseen = [name for name in names if name not in shapes]
        if unseen:
            frame = torch.zeros(1, 1, 3, side, side)
            _, features = read_taps(network, frame, call, unseen, _shape_only)
            shapes |= {tap: clips.shape[2:] for tap, clips in features.items()}
    network.train(training)
    return {name: Tap(shapes[name], network.modes_of(name)) for name in names if name in shapes}


def _shape_only(output: Tensor) -> Tensor:
    return output.new_zeros(()).expand(output.shape)


def _predicted(prediction: Prediction, tap: str) -> Tensor | None:
    if tap != "rgba":
        return getattr(prediction, tap)
    if prediction.fgr is None or prediction.pha is None:
        return None
    return torch.cat([prediction.fgr, prediction.pha], dim=2)


def _as_clips(outputs: list[Tensor], clips: int, frames: int) -> Tensor:
    """A GRU's layers run once a frame. Any other that runs more than once gives its last output."""
    if len(outputs[-1]) == clips * frames:
        return outputs[-1].unflatten(0, (clips, frames))
    return join_frames(outputs[-frames:]).unflatten(0, (clips, frames))
