"""Train a binary student under each set-up of setups.yaml, and write a table and curves.

All have the same steps and, for a seed, the same data in the same order. Stop it at any time: it
carries on where it was. Several copies may run at once, and share the work.
"""

import argparse
import fcntl
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import report
import torch
import yaml
from scoring import Scorer, split_portraits

from mattekd.model import MattingNetwork
from mattekd.storage import atomic
from mattekd.storage.weights import write_weights

HERE = Path(__file__).parent
SETUPS = yaml.safe_load((HERE / "setups.yaml").read_text())
FINALISTS = ["none", "default", "none_equal_time"]


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._output = arguments, arguments.output.resolve()
        self._output.mkdir(parents=True, exist_ok=True)
        with (self._output / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            split_portraits(arguments.prefix, self._output)
            self.scorer = Scorer(arguments.prefix, self._output)
            self._link_unlabeled()
            self._write_untrained_copy()

    def run(self, name: str, seed: int, wait: bool = False) -> dict[str, Any] | None:
        """Return a run's record, training it if need be. None if another copy is at it."""
        setup, folder = SETUPS[name], self._output / f"{name}-{seed}"
        folder.mkdir(exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return None
            if not (folder / "record.json").exists():
                if "needs" in setup:
                    self.run(setup["needs"], 1, wait=True)
                steps = round(self._arguments.steps * setup.get("length", 1))
                self._train(name, seed, steps, folder)
            return json.loads((folder / "record.json").read_text())

    def _train(self, name: str, seed: int, steps: int, folder: Path) -> None:
        print(f"{name}, seed {seed}: {steps} steps", flush=True)
        settings = self._filled(SETUPS[name].get("settings", {})) | {
            "prefix": str(self._arguments.prefix),
            "imagematte_dir": str(self._output / "tune"),
            "log_dir": str(folder),
            "checkpoint_dir": str(folder / "checkpoint"),
            "seed": seed,
            "max_steps": steps,
            "schedule_steps": steps,
            "validation_interval": -(-steps // 4),
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
        flags = [f"--config={HERE}/base.yaml", f"--config={folder}/recipe.yaml"]
        command = [sys.executable, "-m", "mattekd", "train", f"--plugin={HERE}/bimatting_term.py"]
        # On one thread, processor time is the wall time of a machine that has nothing else to do.
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with (folder / "output.txt").open("w") as output:
            options = {"stdout": output, "stderr": subprocess.STDOUT, "check": False}
            subprocess.run([*command, *flags], env=os.environ | {"OMP_NUM_THREADS": "1"}, **options)
        with (folder / "seconds.txt").open("a") as file:
            print(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, file=file)
        if "Finished at step" not in (folder / "output.txt").read_text():
            sys.exit(f"{name} was stopped or has failed: see {folder}/output.txt.")
        seconds = sum(map(float, (folder / "seconds.txt").read_text().split()))
        record = {"name": name, "seed": seed, "steps": steps, "seconds": seconds}
        if not SETUPS[name].get("helper"):
            record["scores"] = self.scorer.score(folder / "checkpoint")
        atomic.write_file(folder / "record.json", json.dumps(record).encode())

    def _filled(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._filled(item) for key, item in value.items()}
        if isinstance(value, str) and value.startswith("OUTPUT/"):
            return str(self._output / value.removeprefix("OUTPUT/"))
        given = {"TEACHER": str(self._arguments.teacher), "FOUNDATION": self._arguments.foundation}
        return given.get(value, value) if isinstance(value, str) else value

    def _link_unlabeled(self) -> None:
        (self._output / "unlabeled").mkdir(exist_ok=True)
        for number, folder in enumerate(self._arguments.unlabeled):
            if not (link := self._output / "unlabeled" / f"{number}-{folder.name}").is_symlink():
                link.symlink_to(folder.resolve())

    @torch.no_grad()
    def _write_untrained_copy(self) -> None:
        """BiMatting's teacher runs in train mode, so give ours the statistics of real clips."""
        if not (path := self._output / "untrained.pth").exists():
            torch.manual_seed(0)
            network = MattingNetwork("bimobilenet")
            for module in network.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1
            network(self.scorer.inputs("tune")[:8])
            write_weights(path, network.state_dict())


def main() -> None:
    shown = [name for name, setup in SETUPS.items() if not setup.get("helper")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, required=True, help="Data in the standard layout.")
    parser.add_argument("--teacher", type=Path, required=True, help="A matting network's weights.")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--foundation", default="facebook/dinov2-small")
    parser.add_argument("--unlabeled", type=Path, nargs="*", default=[], metavar="PATH")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--screen", nargs="*", choices=shown, default=shown, help="With one seed.")
    parser.add_argument("--finalists", nargs="*", choices=shown, default=FINALISTS, help="Three.")
    arguments = parser.parse_args()
    study = Study(arguments)
    runs = [(name, seed) for name in arguments.finalists for seed in (1, 2, 3)]
    runs += [(name, 1) for name in arguments.screen if name != "unlabeled" or arguments.unlabeled]
    for name, seed in runs:
        study.run(name, seed)
    references = {
        "the teacher": study.scorer.score(arguments.teacher),
        "the best constant matte": study.scorer.best_constant(),
    }
    print(report.write(arguments.output, {n: SETUPS[n]["about"] for n in shown}, references))


if __name__ == "__main__":
    main()
