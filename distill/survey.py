"""Finding a network's taps and their shapes, by a trial that leaves no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mattekd.distill.taps import TapReader, tap_names
from mattekd.distill.teachers.opaque import OpaqueTeacher
from mattekd.errors import MattekdError, first_line, suggestion
from mattekd.model.parts import PREDICTED, Call, Mode, Tappable


class TappedNetwork:
    """A network with its taps. One of ours needs no example, and is tried on a frame of `size`."""

    def __init__(self, network: nn.Module, example: Any = None, size: int = 64) -> None:
        self.network, self.size = network, size
        self._arguments = example if example is None or type(example) is tuple else (example,)

    @cached_property
    def taps(self) -> dict[str, torch.Size]:
        """The (C, H, W) of each, in the order in which they run."""
        network, reader = self.network, TapReader(self.network, _shape_only)
        names, features = tap_names(network), {}
        with _without_trace(network):
            if self._arguments is not None:
                with reader.reading(names):
                    self._run_example()
                features = reader.features()
            elif isinstance(network, Tappable):
                # Two clips tell a user's features from such a thing as a rounded weight.
                clips = 1 if network.root is network else 2
                # The refiner doubles the frame, but a plugin's teacher takes no ratio.
                ratio = 1 if isinstance(network, OpaqueTeacher) else 0.5
                for call in (Call.matting(ratio), Call(Mode.SEGMENTATION)):
                    side = round(self.size / call.downsample_ratio)
                    if unseen := [name for name in names if name not in features]:
                        with reader.reading(unseen, clips=(clips, 1)):
                            network.run(torch.zeros(clips, 1, 3, side, side), call)
                        features |= reader.features()
            else:
                raise MattekdError("give an input of the networks as `example`.")
        return {tap: clips.shape[2:] for tap, clips in features.items()}

    @property
    def names(self) -> list[str]:
        """The taps, in the order in which the network declares them."""
        return [name for name in dict.fromkeys(tap_names(self.network)) if name in self.taps]

    def require_features(self, wanted: str) -> None:
        if isinstance(self.network, OpaqueTeacher) and self.taps.keys() <= PREDICTED.keys():
            terms = "terms alpha and foreground" if "rgba" in self.taps else "term alpha"
            raise MattekdError(
                f"{self.network.name} has no features, and so no '{wanted}'. It gives only labels "
                f"for --unlabeled, and mattes for the {terms}."
            )

    def channels(self, name: str, owner: str) -> int:
        if name not in self.taps:
            self.require_features(name)
            advice = "`mattekd taps` lists them."
            if self._arguments is not None:
                advice = "A tap is the path of a module that gives a tensor for the example."
            nearest = suggestion(name, self.taps)
            raise MattekdError(f"the {owner} has no tap '{name}'.{nearest} {advice}")
        return self.taps[name][0]

    def _run_example(self) -> None:
        like = first_parameter(self.network)

        def fitted(x: Tensor) -> Tensor:  # A copy, since the network may work in place.
            return x.to(like.device, like.dtype if x.is_floating_point() else None, copy=True)

        try:
            self.network(*(fitted(x) if torch.is_tensor(x) else x for x in self._arguments or ()))
        except Exception as error:  # It is the user's code.
            kind = type(self.network).__name__
            raise MattekdError(f"{kind} fails on the example: {first_line(error)}") from error


def first_parameter(network: nn.Module) -> Tensor:
    """It tells the network's device and precision."""
    return next((p for p in network.parameters() if p.is_floating_point()), torch.empty(0))


@contextmanager
def _without_trace(network: nn.Module) -> Iterator[None]:
    """Run in eval mode. Then put back each module's mode, the buffers and the random state."""
    modes = {module: module.training for module in network.modules()}
    buffers = [(m, *named) for m in modes for named in m.named_buffers(recurse=False)]
    buffers = [each for each in buffers if not nn.parameter.is_lazy(each[2])]
    device = first_parameter(network).device
    others = [] if device.type == "cpu" else [device]
    with torch.no_grad(), torch.random.fork_rng(others, device_type=device.type):
        try:
            for module, name, buffer in buffers:
                setattr(module, name, buffer.clone())
            network.eval()
            yield
        finally:
            network.train(modes[network])
            for module, training in modes.items():
                module.training = training
            for module, name, buffer in buffers:
                setattr(module, name, buffer)


def _shape_only(output: Tensor) -> Tensor:
    return output.new_zeros(()).expand(output.shape)
