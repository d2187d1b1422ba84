"""How soon does each trainer reach an error? It needs matplotlib, and skips the runs that exist."""

import argparse
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

from as_clips import link_as_clips
from matplotlib.figure import Figure
from small_sets import SmallSet

TRIAL_MINUTES, MINUTES = 5, 120
Curve = dict[float, list[float]]
"""By minutes, the error on each set."""
small_set = cache(SmallSet)


def train(script: str, output: Path, **flags: object) -> None:
    words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    command = [sys.executable, Path(__file__).with_name(script), f"--output={output}", *words]
    subprocess.run(command, check=True)


def errors(weights: Path, sets: list[Path]) -> list[float]:
    return [small_set(folder).error(weights) for folder in sets]


def train_all(given: argparse.Namespace) -> dict[str, Path]:
    """Return each run's folder, by its name in the plot."""
    link_as_clips(given.prefix, data := given.output / "data")
    folders = {rate: given.output / f"published-{rate}" for rate in given.rates}

    def train_published(rate: int, minutes: int) -> Path:
        if not (last := folders[rate] / f"{minutes}.pth").exists():
            flags = {"bimatting": given.bimatting, "prefix": data, "rate": rate, "minutes": minutes}
            train("train_published.py", folders[rate], **flags)
        return last

    best = min(folders, key=lambda r: fmean(errors(train_published(r, TRIAL_MINUTES), given.tune)))
    train_published(best, MINUTES)
    runs = {"published code": folders[best]}
    wanted = [(None, 0, given.minutes[0]), *product([given.teacher], (0, 1), given.minutes)]
    for teacher, seed, minutes in wanted:
        kind = "distilled" if teacher else "alone"
        name = f"distilled, seed {seed}" if teacher else "no teacher"
        runs[f"{name}, {minutes:g} min"] = folder = given.output / f"{kind}-{seed}-{minutes:g}"
        if not folder.exists():
            flags = {"prefix": data, "teacher": teacher, "seed": seed, "minutes": minutes}
            train("train_distilled.py", folder, **flags)
    return runs


def print_table(curves: dict[str, Curve], sets: list[Path], constant: list[float]) -> None:
    """The goal is the published code's lowest error at any time."""
    goal = min(map(fmean, curves["published code"].values()))
    names = " | ".join(folder.name for folder in sets)
    print(f"| run | minutes | {names} | mean | minutes to {goal:.1f} |")
    for name, curve in (curves | {"a constant matte": {0: constant}}).items():
        reached = min((at for at, each in curve.items() if fmean(each) <= goal), default="")
        last = " | ".join(f"{x:.1f}" for x in (*curve[max(curve)], fmean(curve[max(curve)])))
        print(f"| {name} | {max(curve):.3g} | {last} | {reached} |")


def draw(curves: dict[str, Curve], constant: float, file: Path) -> None:
    figure = Figure((6.4, 3.9), layout="constrained")
    axes = figure.subplots()
    axes.axhline(constant, color="grey", linestyle=":", label="a constant matte")
    for name, curve in curves.items():
        axes.plot(list(curve), list(map(fmean, curve.values())), marker=".", label=name)
    axes.set(xscale="log", xlabel="minutes of training on one CPU core", ylim=0)
    axes.set(ylabel="error of bimobilenet (MAD)")
    axes.set_xticks(ticks := [1, 2, 5, 12, 24, 60, 120], map(str, ticks))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=3, loc="outside lower center", fontsize="small")
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, required=True, help="Data in the standard layout.")
    parser.add_argument("--bimatting", type=Path, required=True, help="A checkout of BiMatting.")
    parser.add_argument("--teacher", type=Path, required=True, help="A mobilenetv3's weights.")
    for name, use in (("tune", "choose the published code's rate"), ("test", "report on")):
        parser.add_argument(f"--{name}", type=Path, nargs="+", required=True, help=f"To {use}.")
    parser.add_argument("--rates", type=int, nargs="+", default=[1, 5, 25], help="As multiples.")
    parser.add_argument("--minutes", type=float, nargs="+", default=[12, 60], help="For mattekd.")
    parser.add_argument("--output", type=Path, required=True)
    given = parser.parse_args()
    curves = {}
    for name, folder in train_all(given).items():
        files = sorted(folder.glob("*.pth"), key=lambda file: float(file.stem))
        curves[name] = {float(file.stem): errors(file, given.test) for file in files}
        print(name, {at: round(fmean(each), 1) for at, each in curves[name].items()})
    constant = [small_set(folder).constant_error() for folder in given.test]
    print_table(curves, given.test, constant)
    draw(curves, fmean(constant), given.output / "time-to-error.svg")


if __name__ == "__main__":
    main()
