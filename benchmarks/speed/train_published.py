"""Train with the published code for some minutes of one core. It carries on where it stopped."""

import argparse
import random
import time
from pathlib import Path

import torch
from peer import Peer
from work import SMALL, Crop

MARKS = (1, 2, 3, 5, 8, 12, 17, 24, 36, 48, 60, 75, 90, 100, 110, 120)
"""The minutes at which the weights are kept."""


def draw_crop() -> Crop:
    height, width = (random.randrange(SMALL.size // 2, SMALL.size) // 16 * 16 for _ in range(2))
    return height, width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bimatting", "prefix", "output"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("rate", "minutes"):
        parser.add_argument(f"--{name}", type=float, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    peer = Peer(arguments.prefix, arguments.bimatting)
    iterate = peer.trainer(SMALL._replace(rate=arguments.rate), workers=0)
    arguments.output.mkdir(parents=True, exist_ok=True)
    steps, seconds, file = 0, 0.0, arguments.output / "state.pt"
    if file.exists():
        steps, seconds, weights, moments = torch.load(file)
        peer.network.load_state_dict(weights)
        peer.adam.load_state_dict(moments)
        for seed in (random.seed, torch.manual_seed):
            seed(steps)
    for mark in (mark for mark in MARKS if seconds / 60 < mark <= arguments.minutes):
        start = time.process_time() - seconds
        while (seconds := time.process_time() - start) < 60 * mark:
            iterate(steps, draw_crop)
            steps += 1
        weights = peer.network.state_dict()
        torch.save(weights, arguments.output / f"{mark}.pth")
        torch.save((steps, seconds, weights, peer.adam.state_dict()), file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
        print(f"{mark} minutes, {steps} iterations", flush=True)


if __name__ == "__main__":
    main()
