"""--ema-decay: a moving average of the weights, kept in pieces beside the master weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mattekd.engine.masters import Masters
from mattekd.engine.transfers import copies_on_cpu


class Average:
    """Averages the trained parameters, and the fp32 buffers such as BatchNorm's statistics."""

    def __init__(
        self, decay: float, module: nn.Module, masters: Masters, start: Mapping[str, Tensor]
    ) -> None:
        self._decay, self._masters = decay, masters
        self._buffers = {
            name: buffer
            for name, buffer in module.named_buffers()
            if name in start and buffer.dtype == torch.float32
        }
        self._of = {master: master.detach().clone() for master in masters.tensors}
        masters.scatter(start, self._of)
        for name, buffer in self._buffers.items():
            self._of[buffer] = start[name].to(buffer.device, copy=True)

    @torch.no_grad()
    def update(self, iteration: int) -> None:
        # A short memory at first, or the untrained weights would linger for 1 / (1 − decay) steps.
        decay = min(self._decay, (1 + iteration) / (10 + iteration))
        torch._foreach_lerp_(list(self._of.values()), list(self._of), 1 - decay)

    def weights(self) -> dict[str, Tensor]:
        """Return the averages in full, on the CPU. A collective."""
        buffers = copies_on_cpu({name: self._of[b] for name, b in self._buffers.items()})
        return buffers | self._masters.gather(self._of)
