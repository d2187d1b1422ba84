"""Taps: the places in a network whose outputs distillation can read, and the hooks that do it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mattekd.model.blocks.ops import join_frames
from mattekd.model.parts import Aliases, Call, Prediction, Tappable

Features = dict[str, Tensor]
"""Clips (B, T, C, H, W) by tap. Pictures are clips of one frame."""
OUTPUT = "output"
"""The tap of what a plain module returns."""
_STRIDES = (1, 2, 4, 8, 14, 16, 32)
_EXTRA_TOKENS = (0, 1, 2, 5)
"""Those before the patches: a class token, and DeiT's second one or DINOv2's registers."""


class TapReader:
    """Forward hooks that keep what some of a network's layers give."""

    def __init__(self, network: nn.Module, copy: Callable[[Tensor], Tensor] = torch.clone) -> None:
        self.network, self._copy = network, copy
        self.taps: tuple[str, ...] = ()
        """Those that are being read."""
        self._aliases: Aliases = network.aliases if isinstance(network, Tappable) else {}
        if OUTPUT not in dict(root_of(network).named_children()):
            self._aliases = {**self._aliases, OUTPUT: ("", _main_output)}
        self._channels_first = any(isinstance(each, nn.Conv3d) for each in network.modules())
        self._lasting: set[str] = set()
        self._outputs: dict[str, list[Tensor]] = {}
        self._clips: Sequence[int] | None = None

    @contextmanager
    def reading(self, taps: Collection[str], clips: Sequence[int] | None = None) -> Iterator[None]:
        """Hook the taps during the block. Calling the network finds `clips`, the B and T."""
        self.taps, self._clips, self._outputs = tuple(dict.fromkeys(taps)), clips, {}
        with ExitStack() as hooks:
            hooks.callback(setattr, self, "taps", ())
            for tap in self.taps:
                if tap not in self._lasting:
                    hooks.enter_context(self._hook(tap))
            if self.taps and clips is None:
                begin = self.network.register_forward_pre_hook(self._begin, with_kwargs=True)
                hooks.enter_context(begin)
            yield

    def hook_for_good(self, tap: str) -> None:
        """A compiled network does not see a hook that comes after its first call."""
        if tap not in self._lasting:
            self._lasting.add(tap)
            self._hook(tap)

    def features(self) -> Features:
        """Return the taps that have run, in the order in which they first did."""
        size = self.network.seen_size if isinstance(self.network, Tappable) else None
        found = {tap: _as_clips(each, self._clips, size) for tap, each in self._outputs.items()}
        features = {tap: clips for tap, clips in found.items() if clips is not None}
        self._outputs = {tap: [clips] for tap, clips in features.items()}
        return features

    def forget(self) -> None:
        self._outputs = {}

    def _hook(self, tap: str) -> RemovableHandle:
        path, pick = self._aliases.get(tap, (tap, _main_output))
        owner = self.network if tap in self._aliases else root_of(self.network)
        return owner.get_submodule(path).register_forward_hook(partial(self._keep, tap, pick))

    def _begin(self, _network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        src = _main_output((args, kwargs))
        self._clips = src.shape[:2] if src is not None and src.ndim == 5 else None
        self.forget()

    def _keep(self, tap: str, pick: Callable[[Any], Tensor | None], *hooked: Any) -> None:
        if tap in self.taps and (output := pick(hooked[-1])) is not None:
            if output.ndim == 5 and self._channels_first:
                output = output.transpose(1, 2)
            # A copy, since the next layer may work in place.
            self._outputs.setdefault(tap, []).append(self._copy(output))


def read_taps(
    network: Tappable, src: Tensor, call: Call, taps: Collection[str]
) -> tuple[Prediction, Features]:
    """Run a network, and return those of the taps that fired."""
    reader = TapReader(network)
    with reader.reading(taps, src.shape[:2]):
        return network.run(src, call), reader.features()


def root_of(network: nn.Module) -> nn.Module:
    return network.root if isinstance(network, Tappable) else network


def tap_names(network: nn.Module) -> list[str]:
    modules = root_of(network).named_modules()
    paths = [path for path, each in modules if not isinstance(each, torch.jit.ScriptModule)]
    if isinstance(network, Tappable):
        return network.tap_names([path for path in paths if path not in ("", "prediction")])
    return [path or OUTPUT for path in paths]


def _main_output(output: Any) -> Tensor | None:
    """Of a tuple or a dict take the first, as in (features, state). Of a list, the deepest."""
    if isinstance(output, Tensor):
        return output if 2 <= output.ndim <= 5 and output.is_floating_point() else None
    if isinstance(output, Mapping):
        output = tuple(output.values())
    if isinstance(output, tuple | list):
        for each in output[::-1] if isinstance(output, list) else output:
            if (found := _main_output(each)) is not None:
                return found
    return None


def _as_clips(
    outputs: list[Tensor], shape: Sequence[int] | None, size: Sequence[int] | None
) -> Tensor | None:
    """A GRU's layers run frame by frame. One that runs twice on a frame gives its last output."""
    if (last := outputs[-1]).ndim == 5:
        return last
    clips, frames = shape or (len(last), 1)
    if len(last) == clips * frames:
        return _as_maps(last, size).unflatten(0, (clips, frames))
    if len(last) != clips:  # It is no feature, but such a thing as a rounded weight.
        return None
    calls_a_frame = max(len(outputs) // frames, 1)
    maps = [_as_maps(each, size) for each in outputs[calls_a_frame - 1 :: calls_a_frame][-frames:]]
    return join_frames(maps).unflatten(0, (clips, len(maps)))


def _as_maps(output: Tensor, size: Sequence[int] | None) -> Tensor:
    """Put channels first. Vectors (N, C) are maps of one place, and tokens (N, L, C) of L × 1.

    The frame's `size` tells the grid that tokens lie on, and maps that have their channels last.
    """
    if size and output.ndim > 2:
        height, width = size
        grids = [(height // n, width // n) for n in _STRIDES]
        grids += [(-(-height // n), -(-width // n)) for n in _STRIDES]
        if output.ndim == 3:  # The square is for a module that resizes its frames.
            tokens = output.shape[1]
            for extra, grid in product(_EXTRA_TOKENS, [*grids, (math.isqrt(tokens),) * 2]):
                if 0 < math.prod(grid) == tokens - extra:
                    return output[:, extra:].unflatten(1, grid).movedim(-1, 1)
        elif output.shape[2:] not in grids:
            rows, columns, channels = output.shape[1:]
            if (rows, columns) in grids or rows == columns != channels:
                return output.movedim(-1, 1)
    if output.ndim == 4:
        return output
    return output.reshape(len(output), -1, 1, output.shape[-1]).movedim(-1, 1)
