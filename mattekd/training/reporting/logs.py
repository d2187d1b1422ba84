"""What a run writes under --log-dir: TensorBoard events, metrics.jsonl and its own description."""

import json
import logging
import math
import platform
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

import mattekd
from mattekd.config.recipes import as_recipe
from mattekd.storage import atomic
from mattekd.training.engine import DEEPSPEED_VERSION
from mattekd.training.job import Job

log = logging.getLogger(__name__)

_LARGEST_TILE = 512


def versions() -> dict[str, str]:
    return {
        "mattekd": mattekd.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "torchvision": torchvision.__version__,
        "deepspeed": DEEPSPEED_VERSION,
    }


def announce(job: Job) -> None:
    """Print the versions, the resolved settings, the data and the distillation pairs."""
    cluster, plan = job.cluster, job.plan
    log.info("Versions: %s", ", ".join(f"{name} {number}" for name, number in versions().items()))
    given = {name: value for name, value in job.settings.as_json().items() if value is not None}
    log.info("Settings:\n%s", "\n".join(f"  {name}: {value}" for name, value in given.items()))
    if about := job.learner.task.describe():
        log.info("%s", about)
    log.info("Samples: %s", ", ".join(f"{name} {len(found)}" for name, found in plan.sets.items()))
    log.info(
        "%d rank(s) on %d node(s), %s; %s; %d iterations an epoch; seed %d",
        *(cluster.world_size, len(cluster.nodes), cluster.device.type, job.config),
        *(plan.iterations_per_epoch, plan.seed),
    )


class Logs:
    """Rank 0 writes; on the other ranks every method does nothing."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._board: SummaryWriter | None = None
        with job.cluster.together("opening --log-dir"):
            if job.cluster.rank == 0:
                folder = Path(job.settings.log_dir).expanduser()
                _describe(job, folder)
                self._lines = cleanup.enter_context((folder / "metrics.jsonl").open("ab", 0))
                self._board = cleanup.enter_context(SummaryWriter(folder, flush_secs=30))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._board is not None:
            for tag, value in values.items():
                self._board.add_scalar(tag, value, step)
            strict = {tag: value if math.isfinite(value) else None for tag, value in values.items()}
            self._lines.write(f"{json.dumps({'step': step, **strict})}\n".encode())

    def images(self, step: int, clips: Mapping[str, Tensor]) -> None:
        """Write each (B, T, C, H, W) as a grid with a clip to a row, or stills side by side."""
        if self._board is not None:
            for tag, clip in clips.items():
                tiles = clip.flatten(0, 1).float().nan_to_num()
                if (shrink := _LARGEST_TILE / max(tiles.shape[-2:])) < 1:
                    tiles = F.interpolate(tiles, scale_factor=shrink, mode="area")
                columns = clip.shape[1] if clip.shape[1] > 1 else 8
                self._board.add_image(tag, torchvision.utils.make_grid(tiles, columns), step)


def _describe(job: Job, folder: Path) -> None:
    atomic.write_file(folder / "settings.yaml", as_recipe(job.settings).encode())
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "step": job.state.progress.step,
        "ranks": job.cluster.world_size,
        "versions": versions(),
        "settings": job.settings.as_json(),
        "deepspeed": job.config.json,
        "adam": job.config.adam,
    }
    with (folder / "starts.jsonl").open("a") as file:
        file.write(f"{json.dumps(start)}\n")
