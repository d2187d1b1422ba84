"""Correct each clip's worst frame with its truth, and score the ten frames on each side."""

import argparse
from fractions import Fraction
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from mattekd.evaluation import pha_mad
from mattekd.evaluation.folders import find_truth
from mattekd.inference.in_torch import TorchPredictor, load_for_use, to_bytes, to_floats
from mattekd.inference.keyframes import Corrector
from mattekd.media.images import read_image
from mattekd.media.readers import TimedFrame
from mattekd.model.keyframes.fusion import load_fusion

SIDE, REACH = 10, 30
CPU = torch.device("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--fusion-checkpoint", type=Path, required=True)
    parser.add_argument("--true-dir", type=Path, nargs="+", required=True, help="From `compose`.")
    arguments = parser.parse_args()
    network = load_for_use(arguments.checkpoint)
    fusions = {"attention": None, "learned fusion": load_fusion(arguments.fusion_checkpoint)}
    for folder in arguments.true_dir:
        scores: dict[str, list[float]] = {}
        for clip in find_truth(folder, ["img"]).series.values():
            pixels = np.stack([read_image(folder / path, "RGB") for path in clip["img"]])
            mattes = [folder / path for path in clip["pha"]]
            truth = to_floats(np.stack([read_image(path, "matte") for path in mattes]), CPU)
            _, old = TorchPredictor(network, CPU)(to_floats(pixels, CPU), None)
            worst = int(pha_mad(old, truth).argmax())
            near = slice(max(worst - SIDE, 0), worst + SIDE + 1)
            key, truth, old = worst - near.start, truth[near], old[near]
            frames = [TimedFrame(frame, "", Fraction(0), Fraction(1)) for frame in pixels[near]]
            results = {"none": old, "copied": (old + truth[key] - old[key]).clamp(0, 1)}
            for name, fusion in fusions.items():
                correct = Corrector(network, {key: mattes[worst]}, REACH, None, fusion)
                alphas = (pha[..., 0] for pha in to_bytes(old))
                matted = ((f, (f.pixels, pha)) for f, pha in zip(frames, alphas, strict=True))
                results[name] = to_floats([pha[..., None] for _, (_, pha) in correct(matted)])
            for name, pha in results.items():
                errors = pha_mad(pha, truth).tolist()
                scores.setdefault(name, []).append(fmean(errors[:key] + errors[key + 1 :]))
        for name, values in scores.items():
            gain = 1 - fmean(values) / fmean(scores["none"])
            print(f"| {folder.name} | {name} | {fmean(values):.2f} | {gain:.0%} |")


if __name__ == "__main__":
    main()
