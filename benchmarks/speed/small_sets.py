"""Test sets, shrunk to the size that the benchmark trains at, and a network's error on them."""

from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor
from work import SMALL

from mattekd.evaluation.folders import find_truth
from mattekd.model import load_network


class SmallSet:
    def __init__(self, folder: Path) -> None:
        truth, self.clips = find_truth(folder, ["img"], "auto"), []
        for clip in truth.clips:
            frames = [layers for _, layers in truth.read(clip, ["img"])]
            self.clips.append([_small([each[role] for each in frames]) for role in ("img", "pha")])

    @torch.inference_mode()
    def error(self, weights: Path) -> float:
        """Return the MAD. Each clip or photograph counts once."""
        network = load_network(weights).eval()
        return fmean(_mad(network.predict(img).pha, pha) for img, pha in self.clips)

    def constant_error(self) -> float:
        """Return that of the better of an empty and a solid matte."""
        return min(fmean(_mad(value, pha) for _, pha in self.clips) for value in (0, 1))


def _small(frames: list) -> Tensor:
    clip = torch.stack([torch.tensor(frame).movedim(-1, 0) for frame in frames]) / 255
    size = [round(side * SMALL.size / max(clip.shape[-2:])) for side in clip.shape[-2:]]
    return F.interpolate(clip, size, mode="area")[None]


def _mad(alpha: Tensor | int, truth: Tensor) -> float:
    return 1000 * (alpha - truth).abs().mean().item()
