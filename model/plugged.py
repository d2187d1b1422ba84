"""A user's whole network as a variant."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from mattekd.errors import MattekdError, first_line
from mattekd.model.architectures import ARCHITECTURES, Architecture, architecture_of
from mattekd.model.blocks.ops import at_least_fp32, resize
from mattekd.model.blocks.refiners import FastGuidedFilter
from mattekd.model.network import Decoded, MattingNetwork, Network
from mattekd.storage.weights import without_wrappers

Builder = TypeVar("Builder", bound=Callable[[], nn.Module])
_MULTIPLES = (1, 2, 4, 8, 14, 16, 32, 64)
_ODD_FRAME = 65, 127
_HALVES = (torch.float16, torch.bfloat16)
_MARGIN = 1e-3
"""Keeps the logit of an alpha of 0 or 1 finite, and its gradient within 16 bits."""


def register_network(name: str) -> Callable[[Builder], Builder]:
    """Let `--model-variant` name the decorated module class, or a function that returns one.

    It is called with no arguments. The module takes clips (B, T, 3, H, W) of RGB in [0, 1]. It
    returns their alpha (B, T, 1, H, W) in [0, 1], or `alpha, *states`, or `foreground, alpha,
    *states`. Where a clip goes on, it is called with those states after the frames.
    """

    def register(build: Builder) -> Builder:
        ARCHITECTURES[name] = Architecture(build, decoder_widths={}, is_whole=True)
        return build

    return register


def build_network(
    variant: str,
    widths: Mapping[str, int] | None = None,
    frame_size: int | None = None,
    quantize: Mapping[str, str] | None = None,
) -> Network:
    network: Network
    if architecture_of(variant).is_whole:
        network = PluggedNetwork(variant, frame_size)
    else:
        network = MattingNetwork(variant, widths=widths, frame_size=frame_size)
    network.round(quantize)
    return network


def built(name: str, build: Callable[[], object]) -> nn.Module:
    if not isinstance(module := build(), nn.Module):
        raise MattekdError(f"'{name}' must be an nn.Module, not a {type(module).__name__}.")
    return module


class PluggedNetwork(Network):
    """The user's module is `net`. On shrunken frames, a plain guided filter lifts its matte."""

    _multiple: int
    _nesting: TreeSpec

    def __init__(self, variant: str, frame_size: int | None = None) -> None:
        super().__init__(variant, {}, frame_size)
        self.project_mat, self.project_seg = nn.Identity(), _LogitOfAlpha()
        self.refiner, build = FastGuidedFilter(), architecture_of(variant).backbone
        # The trial is on a module of its own, since `forward` may calibrate on its first frames.
        with torch.random.fork_rng([]):
            self.net = built(variant, build).eval()
            is_lazy = any(map(nn.parameter.is_lazy, self.net.state_dict().values()))
            self._multiple = self._find_multiple()
        self.net = self.net.train() if is_lazy else build()

    @property
    def root(self) -> nn.Module:
        return self.net

    def blocks(self) -> list[nn.Module]:
        return list(_members_of_sequences(self.net))

    def with_own_keys(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        keys = {without_wrappers(key): f"net.{key}" for key in self.net.state_dict()}
        return {keys.get(key, key): value for key, value in weights.items()}

    def decode(self, base: Tensor, rec: Sequence[Tensor | None], frames: int) -> Decoded:
        images, states = self._call(base, rec, frames)
        *fgr, pha = (resize(at_least_fp32(x.flatten(0, 1)), base.shape[2:]) for x in images)
        residual = fgr[0] - base if fgr else torch.zeros_like(base)
        return torch.cat([residual, pha], dim=1), None, states

    def _call(
        self, base: Tensor, rec: Sequence[Tensor | None], frames: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the foreground, if there is one, and the alpha; and the states, unnested."""
        step = self._multiple
        self.seen_size = [(side + step - 1) // step * step for side in base.shape[2:]]
        seen = base if step == 1 else resize(base, self.seen_size)
        halves = (p.dtype for p in self.net.parameters() if p.dtype in _HALVES)
        # A copy, since it may normalise in place.
        seen = seen.to(next(halves, base.dtype), copy=True, memory_format=torch.contiguous_format)
        clips = seen.reshape(-1, frames, *seen.shape[1:])
        carries_on = any(state is not None for state in rec)
        result = self.net(clips, *(tree_unflatten(rec, self._nesting) if carries_on else ()))

        parts = list(result) if isinstance(result, tuple | list) else [result]
        shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts]
        for channels in ((3, 1), (1,)):
            wanted, count = [(*clips.shape[:2], each) for each in channels], len(channels)
            states, self._nesting = tree_flatten(parts[count:])
            if [x[:-2] for x in shapes[:count]] == wanted and all(map(torch.is_tensor, states)):
                return parts[:count], states
        raise MattekdError(
            f"For clips {tuple(clips.shape)}, '{self.variant}' returns {shapes}. It must return an "
            "alpha (B, T, 1, H, W), or a foreground and an alpha, and then only states: tensors."
        )

    @torch.no_grad()
    def _find_multiple(self) -> int:
        """Return of what the frames' sides must be a multiple, as a U-Net's or a ViT's must."""
        frames, working = torch.rand(2, 3, *_ODD_FRAME), []
        for self._multiple in _MULTIPLES:
            try:
                images, _ = self._call(frames, self._call(frames, (), 2)[1], 2)
            except MattekdError:
                raise
            except Exception as error:  # It is the user's code.
                failure = error
                continue
            # An alpha that does not divide the frame may have lost its edge, as patches do.
            sides = zip(self.seen_size or (), images[-1].shape[-2:], strict=True)
            if not any(seen % given for seen, given in sides):
                return self._multiple
            working.append(self._multiple)
        if working:
            return working[0]
        raise MattekdError(
            f"'{self.variant}' fails on clips (1, 2, 3, 128, 128), or when they go on from its "
            f"states: {first_line(failure)}. If it takes one size only, resize in its `forward`."
        ) from failure


class _LogitOfAlpha(nn.Module):
    """With no head for masks, the alpha is the probability of a person."""

    def forward(self, output: Tensor) -> Tensor:
        return (output[:, 3:].clamp(0, 1) * (1 - 2 * _MARGIN) + _MARGIN).logit()


def _members_of_sequences(module: nn.Module) -> Iterator[nn.Module]:
    sequences = nn.Sequential, nn.ModuleList
    for child in module.children():
        if not isinstance(module, sequences) or isinstance(child, nn.ModuleList):
            yield from _members_of_sequences(child)
        elif any(True for _ in child.parameters()):  # An activation may work in place.
            yield child
