"""Train a 1-bit student under each set-up of setups.yaml for the same time, and print a table.

The scores are against the teacher, on held-out footage. Stop it at any time: it carries on.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path

import mattekd
from mattekd.config.recipes import shipped
from mattekd.workflows.footage.options import DistillOptions
from mattekd.workflows.footage.recipe import as_written, write_recipe
from mattekd.workflows.footage.run import train_in_time
from mattekd.workflows.footage.workspace import Workspace

SETUPS = as_written(Path(__file__).with_name("setups.yaml"))
COLUMNS = ("valid_clips_pha_mad", "valid_stills_pha_mad", "valid_clips_pha_dtssd")


def shared_settings(arguments: argparse.Namespace) -> dict:
    recipe = as_written(shipped("recipes/footage-1bit.yaml"))
    del recipe["max_steps"]
    return recipe | {
        "teacher_checkpoint": arguments.teacher.resolve(),
        "unlabeled": arguments.footage.resolve(),
        "background_images_dir": arguments.backgrounds.resolve(),
        "labels": (arguments.labels or arguments.output / "labels").resolve(),
        "max_labelled_frames": arguments.labelled_frames,
        "frame_size": arguments.frame_size,
        "resolution_lr": arguments.frame_size,
        "validation_interval": 10**9,
    }


def make_labels(arguments: argparse.Namespace) -> None:
    """Take one step before any clock runs, or the first set-up would pay for the labels."""
    (folder := arguments.output / "labelling").mkdir(parents=True, exist_ok=True)
    write_recipe(folder / "recipe.yaml", shared_settings(arguments))
    places = {"checkpoint_dir": folder, "log_dir": folder, "resume": "auto"}
    mattekd.train(folder / "recipe.yaml", max_steps=1, disable_validation=True, **places)


def train(arguments: argparse.Namespace, name: str, seed: int) -> dict:
    """Return the run's last row of scores."""
    folder = arguments.output / f"{name}-{seed}"
    given = {key: getattr(arguments, key) for key in ("teacher", "footage", "minutes")}
    workspace = Workspace(DistillOptions(**given, speedup=2, output=folder), "", time.time())
    with ExitStack() as cleanup:
        workspace.open(cleanup)
        if not workspace.carries_on:
            settings = shared_settings(arguments) | SETUPS[name] | {"seed": seed}
            write_recipe(workspace.recipe, {k: v for k, v in settings.items() if v is not None})
        if not train_in_time(workspace, reserve=0):
            raise SystemExit("Stopped. The same command carries on.")
    rows = map(json.loads, (folder / "log/metrics.jsonl").read_text().splitlines())
    return [row for row in rows if COLUMNS[0] in row][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("teacher", "footage", "backgrounds", "output"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--labelled-frames", type=int, default=10_000)
    parser.add_argument("--frame-size", type=int, default=160)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    make_labels(arguments)
    runs = [(name, seed) for seed in arguments.seeds for name in arguments.setups]
    rows = [train(arguments, *run) for run in runs]
    print("| set-up | seed | steps |", *(f"{column} |" for column in COLUMNS))
    print("|---" * (3 + len(COLUMNS)) + "|")
    for (name, seed), row in zip(runs, rows, strict=True):
        print(f"| {name} | {seed} | {row['step']} |", *(f"{row[c]:.1f} |" for c in COLUMNS))


if __name__ == "__main__":
    main()
