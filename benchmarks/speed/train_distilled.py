"""Train with recipes/bimatting-distilled for some minutes of one core, on small frames."""

import argparse
import shutil
import time
from pathlib import Path

import torch
from work import SMALL

import mattekd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("prefix", "output"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--teacher", type=Path, help="Without one, this is the control run.")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    time.monotonic = time.process_time  # As on the published side, other work does not count.
    output, kept = arguments.output, set[Path]()

    def keep_new_weights(*_: object) -> None:
        for file in set(output.glob("run/epoch-*.pth")) - kept:
            kept.add(file)
            shutil.copy(file, output / f"{time.process_time() / 60:.2f}.pth")

    mattekd.train(
        "recipes/bimatting-distilled/stage1.yaml",
        callback=keep_new_weights,
        **{"prefix": arguments.prefix, "checkpoint_dir": output / "run", "log_dir": output / "log"},
        **{"distill": bool(arguments.teacher), "teacher_checkpoint": arguments.teacher},
        **{"resolution_lr": SMALL.size, "seq_length_lr": SMALL.frames, "seed": arguments.seed},
        **{"batch_size_per_gpu": SMALL.clips, "num_workers": 0, "epoch_end": 10**6},
        schedule_minutes=arguments.minutes - time.process_time() / 60,
        disable_validation=True,
        disable_progress_bar=True,
    )
    keep_new_weights()


if __name__ == "__main__":
    main()
