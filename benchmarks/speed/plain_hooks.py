"""Distillation as one would add it to the published code: hooks, adapters and a plain formula."""

import sys
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from work import TERMS


class PlainHooks(nn.Module):
    def __init__(self, student: nn.Module, rvm: Path, weights: Path) -> None:
        super().__init__()
        spec = spec_from_file_location("rvm", rvm / "model/__init__.py")
        spec.loader.exec_module(sys.modules.setdefault("rvm", module_from_spec(spec)))
        self.teacher = sys.modules["rvm"].MattingNetwork().eval().requires_grad_(False)
        self.teacher.load_state_dict(torch.load(weights, weights_only=True))
        self._taps = [tap for taps in TERMS.values() for tap in taps]
        self._ours, self._theirs = dict[str, Tensor](), dict[str, Tensor]()
        for network, kept in ((student, self._ours), (self.teacher, self._theirs)):
            for tap in self._taps:
                layer = network.get_submodule("backbone" if tap[0] == "f" else tap)
                layer.register_forward_hook(partial(_keep, kept, tap))
            with torch.no_grad():
                network(torch.rand(1, 1, 3, 64, 64).to(next(network.parameters())))
        self.adapters = nn.ModuleList(
            nn.Conv2d(self._ours[tap].shape[2], self._theirs[tap].shape[2], 1, bias=False)
            for tap in self._taps
        )

    def teach(self, src: Tensor, segmentation_pass: bool) -> None:
        with torch.no_grad():
            self.teacher(src, segmentation_pass=segmentation_pass)

    def loss(self) -> Tensor:
        losses = {}
        for tap, adapter in zip(self._taps, self.adapters, strict=True):
            ours, theirs = self._ours.pop(tap), self._theirs.pop(tap)
            ours = adapter(ours.flatten(0, 1)).unflatten(0, ours.shape[:2])
            losses[tap] = F.mse_loss(_standard(ours), _standard(theirs))
        return sum(w * sum(losses[tap] for tap in taps) / len(taps) for w, taps in TERMS.items())


def _keep(kept: dict[str, Tensor], tap: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
    if not isinstance(output, Tensor):
        output = output[int(tap[1]) - 1 if tap[0] == "f" else 0]
    kept[tap] = output


def _standard(clips: Tensor) -> Tensor:
    variance, mean = torch.var_mean(clips.float(), (1, 3, 4), correction=0, keepdim=True)
    return (clips - mean) * (variance + 1e-5).rsqrt()
