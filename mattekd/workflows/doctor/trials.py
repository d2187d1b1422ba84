"""The checks that train for a few steps, on generated data."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from mattekd.config.flags import settings_from
from mattekd.config.settings import Settings
from mattekd.console import silenced
from mattekd.dataset.loader import Batch, to_device
from mattekd.dataset.sampling import Crop
from mattekd.dataset.sources import synthetic
from mattekd.errors import MattekdError
from mattekd.memory import peak_memory
from mattekd.model import MattingNetwork
from mattekd.storage.weights import read_weights, write_weights
from mattekd.training.checkpoints.resume import find_resumed
from mattekd.training.checks.dry_run import whole_step
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.job import Job, build_job
from mattekd.training.learner import StepResult
from mattekd.training.stages import run_stages

_SCALING = {"initial_scale_power": 6, "hysteresis": 1}
_FP16 = {"fp16": {"enabled": True, **_SCALING}}
_AUTOCAST = {"enabled": True, "dtype": "float16"}
_ZERO_2 = {"zero_optimization": {"stage": 2}}
# The JSON, and by what share the loss and the gradient's norm may differ from fp32 on the CPU.
# A GPU's fp32 convolutions round to TF32.
_PRECISIONS: dict[str, tuple[dict[str, Any], float, float]] = {
    "fp32": ({}, 0.01, 0.05),
    "fp16": (_FP16, 0.01, 0.1),
    "fp16 in ZeRO 2": (_FP16 | _ZERO_2, 0.01, 0.1),
    "fp16 autocast": ({"torch_autocast": _AUTOCAST, "fp16": _SCALING}, 0.01, 0.1),
    "bf16": ({"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}, 0.03, 0.2),
}
_SIDE, _SECONDS_TO_TIME = 64, 2
_TIMED = {"cuda": ("fp16", 384, 15), "cpu": ("fp32", 128, 2)}
"""The precision, side and frames. On a GPU they are a middling step of the published recipe."""


class Trials:
    """`folder` is the same for the ranks of a node. All ranks call each check together."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder
        teacher = cluster.broadcast(MattingNetwork().state_dict())
        with cluster.together("generating data"):
            if cluster.leads_node:
                synthetic.generate(folder / "data", size=_SIDE, clips=4, frames=4)
                write_weights(folder / "teacher.pth", teacher)

    def check_precisions(self) -> Iterator[str]:
        for name, (config, *allowed) in _PRECISIONS.items():
            if name == "bf16" and not all(self._cluster.gather(self._has_bf16())):
                yield "bf16: left out, since a GPU lacks it"
                continue
            with self._job(self._settings(config)) as job:
                batch = _shared_batch(job, _SIDE)
                expected, found = _on_the_cpu(job, batch), _loss_and_norm(job, batch)
            ranks = self._cluster.gather(
                [abs(a / b - 1) for a, b in zip(found, expected, strict=True)]
            )
            loss, norm = map(max, zip(*ranks, strict=True))
            yield f"{name}: the loss is {loss:.2%} from the CPU's, the gradient's norm {norm:.2%}"
            for rank, shares in enumerate(ranks):
                if not all(share <= most for share, most in zip(shares, allowed, strict=True)):
                    raise MattekdError(f"On rank {rank}, a step in {name} gives wrong values.")

    def check_resuming(self) -> Iterator[str]:
        config = _ZERO_2 | (_FP16 if self._cluster.on_gpu else {})
        taught = {"distill": True, "teacher_checkpoint": str(self._folder / "teacher.pth")}
        settings = self._settings(config, max_steps=1, resume="auto", num_workers=2, **taught)
        with silenced():
            stopper = Stopper(self._cluster, [], None)
            result = run_stages({None: settings}, self._cluster, stopper, lambda *_: None)
        assert result.weights is not None
        with self._cluster.together("reading the saved weights"):
            saved = read_weights(result.weights) if self._cluster.rank == 0 else {}
        saved = self._cluster.broadcast(saved)
        with self._job(settings, resuming=True) as job:
            loaded = _network_weights(job)
            with self._cluster.together("comparing the weights"):
                same = all(torch.equal(loaded[key], value) for key, value in saved.items())
                if not same or job.state.progress.step != 1:
                    raise MattekdError("A resumed run does not have the weights that were saved.")
            _step(job, _shared_batch(job, _SIDE))
        yield "A run in ZeRO 2, with a teacher and loader workers, was saved."
        yield "It came back with the same weights, and took a step."

    def check_speed(self, compiles: bool = False) -> Iterator[str]:
        name, side, frames = _TIMED[self._cluster.device.type]
        shape = {"model_variant": "bimobilenet", "resolution_lr": side, "seq_length_lr": frames}
        # A worker hands the batch over, which shows whether /dev/shm has room for one this large.
        settings = self._settings(_PRECISIONS[name][0], compile=compiles, num_workers=1, **shape)
        with self._job(settings) as job:
            batch, start = _shared_batch(job, side), time.perf_counter()
            _step(job, batch)  # It also chooses the kernels.
            first = time.perf_counter() - start
            steps, start = 0, time.perf_counter()
            while not self._cluster.any(time.perf_counter() - start > _SECONDS_TO_TIME):
                _step(job, batch)
                steps += 1
            rate = steps * self._cluster.world_size / (time.perf_counter() - start)
        memory = max(self._cluster.gather(peak_memory(self._cluster.device)))
        yield f"bimobilenet in {name}, on clips of {frames} frames of {side}×{side}, not loading"
        yield f"{rate:.2f} clips a second over all ranks; a rank's peak memory is {memory:.0f} MiB"
        yield f"The first step, which is not counted, took {first:.0f} s."

    def _has_bf16(self) -> bool:
        return not self._cluster.on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)

    def _settings(self, config: dict[str, Any], **more: Any) -> Settings:
        (file := self._folder / f"{self._cluster.rank}.json").write_text(json.dumps(config))
        given = {
            "prefix": str(self._folder / "data"),
            "log_dir": str(self._folder / "log"),
            "checkpoint_dir": str(self._folder / "checkpoint"),
            "deepspeed_config": str(file),
            "model_variant": "mobilenetv3",
            "backbone_weights": "none",
            "passes": "matting",
            "resolution_lr": _SIDE,
            "seq_length_lr": 4,
            "num_workers": 0,
            "seed": 0,
            "disable_validation": True,
            "disable_progress_bar": True,
        }
        return settings_from({"config": [], **given, **more})[None]

    @contextmanager
    def _job(self, settings: Settings, resuming: bool = False) -> Iterator[Job]:
        with ExitStack() as cleanup:
            with silenced():
                resumed = find_resumed(settings, self._cluster) if resuming else None
                job = build_job(settings, self._cluster, resumed, cleanup)
            yield job


def _shared_batch(job: Job, side: int) -> Batch:
    """With one batch on all ranks, the means over the ranks equal those of one rank alone."""
    (request,) = job.plan.requests(job.state.progress, job.plan.slots[0][0])
    (batch,) = job.loader.load([request._replace(crop=Crop(side, side))])
    return job.cluster.broadcast(batch)


def _step(job: Job, batch: Batch) -> StepResult:
    """Take a step that is not skipped, after as many as fp16 needs to lower its loss scale."""
    result = whole_step(job, job.plan.slots[0][0], [batch])[1]
    if result.skipped:
        raise MattekdError(f"A step in {job.config} has a loss or gradient that is not finite.")
    return result


def _loss_and_norm(job: Job, batch: Batch) -> tuple[float, float]:
    current, scalars = job.plan.slots[0][0], _step(job, batch).scalars
    return float(scalars[current.tag("total")]), float(scalars[f"grad_norm/{current.name}"])


def _on_the_cpu(job: Job, batch: Batch) -> tuple[float, float]:
    """Return the loss and the gradient's norm in plain PyTorch."""
    current, batch = job.plan.slots[0][0], to_device(batch, torch.device("cpu"))
    network = MattingNetwork(job.settings.model_variant).train()
    network.load_state_dict(_network_weights(job))
    loss = current.loss(network.run(current.source(batch), current.call), batch)["total"]
    loss.backward()
    norms = (float(each.grad.norm()) for each in network.parameters() if each.grad is not None)
    return loss.item(), math.hypot(*norms)


def _network_weights(job: Job) -> dict[str, torch.Tensor]:
    return {key.removeprefix("network."): v for key, v in job.learner.engine.weights().items()}
