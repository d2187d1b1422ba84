"""Training with the roundings of an 8-bit export (after Jacob et al., 2018)."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.network import Network

LARGEST = 127
"""The largest level of a weight."""
SATURATION = {"Sigmoid": 12, "Tanh": 4}
"""Beyond these a gate is shut or open. Its input reaches 100, which would leave it few levels.
With a lower limit, a shut gate leaks enough to move a state within 300 frames."""
_STEPS = 255
_LARGEST_GAIN = 16


def reads_joined_maps(path: str) -> bool:
    """Whether this convolution's input holds maps of unlike ranges, such as 70 and 1."""
    return path.startswith("decoder.") and path.endswith(".0")


def evening_gains(peaks: Tensor) -> Tensor:
    """Return the factor for each channel that lets channels with these peaks share one grid."""
    # A state can grow to 1 in a longer clip, so no channel gets less room.
    return 1 / peaks.maximum((peaks.max() / _LARGEST_GAIN).clamp(min=1))


def simulate_int8(network: Network) -> None:
    """Round the decoder's weights and values in each forward pass. The state dict is unchanged.

    Each grid spans the values at hand, so there are no ranges to save or to share among ranks.
    """
    for path, layer in network.get_submodule("decoder").named_modules(prefix="decoder"):
        if isinstance(layer, nn.Conv2d):
            layer.forward = partial(_convolve, layer, reads_joined_maps(path))  # type: ignore[method-assign]
        elif isinstance(layer, nn.ReLU):
            layer.register_forward_hook(_round_output)
        elif limit := SATURATION.get(type(layer).__name__):
            layer.register_forward_pre_hook(partial(_round_gate, limit))


def _convolve(conv: nn.Conv2d, evens: bool, x: Tensor) -> Tensor:
    values, weight = x.float(), conv.weight.float()
    if evens:
        gains = evening_gains(values.detach().abs().amax((0, 2, 3))).view(1, -1, 1, 1)
        values, weight = values * gains, weight / gains
    weight = _rounded(weight, weight.detach().abs().amax((1, 2, 3), keepdim=True) / LARGEST)
    values = _on_own_grid(values).to(x.dtype)
    return F.conv2d(values, weight.to(conv.weight.dtype), conv.bias, padding=conv.padding)


def _round_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return _on_own_grid(output.float()).to(output.dtype)


def _round_gate(limit: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    x = inputs[0].clamp(-limit, limit).float()
    return _rounded(x, x.new_full((), 2 * limit / _STEPS)).to(inputs[0].dtype)


def _on_own_grid(x: Tensor) -> Tensor:
    least, most = x.detach().aminmax()
    return _rounded(x, (most.clamp(min=0) - least.clamp(max=0)) / _STEPS)


def _rounded(x: Tensor, step: Tensor) -> Tensor:
    """Round to a multiple of `step`, and let the gradient pass as if nothing had happened."""
    values, step = x.detach(), step.clamp(min=torch.finfo(torch.float32).tiny)
    return x + ((values / step).round() * step - values)
