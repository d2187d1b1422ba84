"""--ema-decay: a moving average of the weights, kept in pieces beside the master weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mattekd.engine.masters import Masters
from mattekd.engine.transfers import copies_on_cpu


class Average:
    """Averages the trained parameters and BatchNorm's statistics.

    Any other buffer may be a flag, a mask or a unit vector, whose average would be none.
    """

    def __init__(
        self, decay: float, module: nn.Module, masters: Masters, start: Mapping[str, Tensor]
    ) -> None:
        self._decay, self._module, self._masters = decay, module, masters
        self._buffers = {
            name: start[name].to(buffer.device, copy=True)
            for name, buffer in module.named_buffers()
            if name in start and name.endswith(("running_mean", "running_var"))
        }
        self._of = {master: master.detach().clone() for master in masters.tensors}
        masters.scatter(start, self._of)

    @torch.no_grad()
    def update(self, iteration: int) -> None:
        # A short memory at first, or the untrained weights would linger for 1 / (1 − decay) steps.
        decay = min(self._decay, (1 + iteration) / (10 + iteration))
        buffers = dict(self._module.named_buffers())  # A layer may have rebound one.
        torch._foreach_lerp_(list(self._of.values()), list(self._of), 1 - decay)
        if self._buffers:  # Apart, since offloaded masters lie on another device.
            now = [buffers[name] for name in self._buffers]
            torch._foreach_lerp_(list(self._buffers.values()), now, 1 - decay)

    def weights(self) -> dict[str, Tensor]:
        """Return the averages in full, on the CPU. A collective."""
        return copies_on_cpu(self._buffers) | self._masters.gather(self._of)
