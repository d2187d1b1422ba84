"""Scoring the study's students on clips that are the same for all."""

import shutil
from pathlib import Path

import torch

from mattekd import evaluation
from mattekd.dataset.loader import Batch, Loader, to_device
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sources import index
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.model import load_network

_SIZE, _FRAMES, _CLIPS = 96, 4, 100
Scores = dict[str, dict[str, float]]
"""By set, then by metric."""


def split_portraits(prefix: Path, output: Path) -> None:
    """Link ImageMatte as `tune` and `report`, each with every other validation portrait."""
    source = (prefix / "ImageMatte").resolve()
    pair = index.paired(source / "valid/fgr", source / "valid/pha", stills=True)
    for first, half in enumerate(("tune", "report")):
        if (output / half).exists():
            continue
        partial = output / f"{half}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        for layer in pair:
            folder = partial / "valid" / layer.root.name
            folder.mkdir(parents=True)
            for number in range(first, len(layer), 2):
                path = layer.file(number)
                (folder / path.name).symlink_to(path)
        (partial / "train").symlink_to(source / "train")
        partial.rename(output / half)


class Scorer:
    def __init__(self, prefix: Path, halves: Path) -> None:
        scenes = [
            index.stills_in(prefix / "Backgrounds/valid"),
            index.clips_in(prefix / "BackgroundVideos/valid"),
        ]
        folders = {
            "tune": halves / "tune/valid",
            "report": halves / "report/valid",
            "video": prefix / "VideoMatte240K_JPEG_SD/valid",
        }
        self._sets: dict[str, Batch] = {}
        for name, folder in folders.items():
            people = find_foregrounds(folder, stills=name != "video")
            samples = MattingSet(people, scenes, training=False, size=_SIZE, frames=_FRAMES)
            draws = tuple(Draw(*divmod(number, len(samples))) for number in range(_CLIPS))
            (batch,) = Loader({name: samples}, 0).load(
                [Request(name, 0, draws, Crop(_SIZE, _SIZE))]
            )
            self._sets[name] = to_device(batch, torch.device("cpu"))

    def inputs(self, name: str) -> torch.Tensor:
        batch = self._sets[name]
        return batch["bgr"].lerp(batch["fgr"], batch["pha"])

    @torch.no_grad()
    def score(self, weights: Path) -> Scores:
        network, scores = load_network(weights), {}
        for name, batch in self._sets.items():
            outputs = [network(clips)[:2] for clips in self.inputs(name).split(4)]
            scores[name] = _metrics(*map(torch.cat, zip(*outputs, strict=True)), batch)
        return scores

    def best_constant(self) -> Scores:
        """Score the one matte that has the least MAD on each set: every pixel's median."""
        scores = {}
        for name, batch in self._sets.items():
            median = batch["pha"].flatten(0, 1).median(0).values.expand_as(batch["pha"])
            scores[name] = _metrics(self.inputs(name), median, batch)
        return scores


def _metrics(fgr: torch.Tensor, pha: torch.Tensor, batch: Batch) -> dict[str, float]:
    return {
        "mad": evaluation.pha_mad(pha, batch["pha"]).mean().item(),
        "dtssd": evaluation.pha_dtssd(pha, batch["pha"]).mean().item(),
        "fgr_mse": evaluation.fgr_mse(fgr, batch["fgr"], batch["pha"]).nanmean().item(),
    }
