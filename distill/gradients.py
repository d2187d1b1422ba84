"""How hard each term pulls on the student, and whether it pulls the way that the task does.

A term's loss says little about that: it can be four times the task's, with half the gradient.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class Gradients:
    """The task's gradient and each term's, summed over the batches of one step."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._terms = parameters, list[str]()
        self._sums: Tensor | float = 0

    def add(self, task: Tensor, terms: Mapping[str, Tensor], scale: float) -> None:
        """Take a backward pass for each loss, which leaves the parameters' `grad` as it is.

        `scale` keeps 16-bit gradients from underflowing.
        """
        self._terms = list(terms)
        rows = [self._gradient(loss * scale) for loss in (task, *terms.values())]
        self._sums = self._sums + torch.stack(rows) / scale

    def shares_and_cosines(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each term's norm over the sum of all, the task's too, and its cosine with that.

        The gradients are those of all ranks together. A collective.
        """
        if not isinstance(sums := self._sums, Tensor):
            return {}
        dist.all_reduce(sums)
        norms, directions = sums.norm(dim=1), F.normalize(sums, dim=1, eps=1e-30)
        shares, cosines = norms / norms.sum(), (directions * directions[0]).sum(1)
        return {term: (shares[n], cosines[n]) for n, term in enumerate(self._terms, start=1)}

    def _gradient(self, loss: Tensor) -> Tensor:
        parameters = self._parameters
        if loss.requires_grad:
            found = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        else:
            found = tuple(map(torch.zeros_like, parameters))
        return torch.cat([each.flatten() for each in found]).float()
