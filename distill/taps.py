"""Taps: the places in a network whose outputs distillation can read."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mattekd.model.blocks.ops import join_frames
from mattekd.model.parts import Call, Mode, Prediction, Tappable

Features = dict[str, Tensor]
"""Clips (B, T, C, H, W) by tap."""


class Tap(NamedTuple):
    shape: torch.Size
    """(C, H, W) for the surveyed frame."""
    modes: frozenset[Mode]
    """The kinds of call in which it is trained."""


def _main_output(output: Any) -> Tensor:
    # A decoder stage returns (features, state), and a backbone a list that ends with the deepest.
    return output if isinstance(output, Tensor) else output[-1 if isinstance(output, list) else 0]


def read_taps(
    network: Tappable,
    src: Tensor,
    call: Call,
    taps: Collection[str],
    copy: Callable[[Tensor], Tensor] = torch.clone,
) -> tuple[Prediction, Features]:
    """Run a network, and return those of the taps that fired. No hook outlives the call."""
    calls: dict[str, list[Tensor]] = {tap: [] for tap in taps if tap not in network.outputs}
    with ExitStack() as hooks:
        for tap, outputs in calls.items():
            path, pick = network.aliases.get(tap, (tap, _main_output))
            keep = partial(_keep, outputs, pick, copy)
            hooks.enter_context(network.get_submodule(path).register_forward_hook(keep))
        prediction = network.run(src, call)
    features = {
        tap: _as_clips(outputs, *src.shape[:2]) for tap, outputs in calls.items() if outputs
    }
    for tap in network.outputs:
        if tap in taps and (image := _predicted(prediction, tap)) is not None:
            features[tap] = image
    return prediction, features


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


def _keep(
    outputs: list[Tensor],
    pick: Callable[[Any], Tensor],
    copy: Callable[[Tensor], Tensor],
    *hooked: Any,
) -> None:
    outputs.append(copy(pick(hooked[-1])))  # The next layer may work in place.


def _as_clips(outputs: list[Tensor], clips: int, frames: int) -> Tensor:
    """A GRU's layers run once a frame. Any other that runs more than once gives its last output."""
    if len(outputs[-1]) == clips * frames:
        return outputs[-1].unflatten(0, (clips, frames))
    return join_frames(outputs[-frames:]).unflatten(0, (clips, frames))
