"""The training scalars: losses over all ranks, and the health of the run."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from mattekd.engine.transfers import copies_on_cpu
from mattekd.memory import peak_memory
from mattekd.model.blocks.binary import centre
from mattekd.model.blocks.layers import BinaryConv2d
from mattekd.training.job import Job
from mattekd.training.learner import StepResult
from mattekd.training.passes import Pass
from mattekd.training.stopwatch import PARTS


class Monitor:
    """Counts between log points. Its reports are collectives."""

    def __init__(self, job: Job) -> None:
        self._job = job
        modules = job.learner.task.named_modules()
        self._binary = [
            f"{path}.weight" for path, m in modules if isinstance(m, BinaryConv2d) and m.binary
        ]
        self._bits = self._read_bits()
        self._frames, self._seconds = 0, 0.0

    @contextmanager
    def timing(self, logged: bool) -> Iterator[None]:
        start = time.perf_counter()
        with self._job.learner.stopwatch.iteration(logged):
            yield
        self._seconds += time.perf_counter() - start

    def count(self, outcomes: Mapping[Pass, StepResult]) -> None:
        self._frames += sum(outcome.frames for outcome in outcomes.values())

    def losses(self, outcomes: Mapping[Pass, StepResult]) -> dict[str, float]:
        """Return each scalar's mean over the ranks, and each rank's own total."""
        scalars = {tag: v for outcome in outcomes.values() for tag, v in outcome.scalars.items()}
        own = {tag: float(value) for tag, value in copies_on_cpu(scalars).items()}
        ranks = self._job.cluster.gather(own)
        means = {tag: fmean(values[tag] for values in ranks) for tag in own}
        return means | {
            f"rank_loss_{current.name}/{rank}": values[current.tag("total")]
            for current in outcomes
            for rank, values in enumerate(ranks)
        }

    def health(self, rates: Mapping[str, float]) -> dict[str, float]:
        """Report on the iterations since the last report. Waits and memory are the worst rank's."""
        job = self._job
        ranks = job.cluster.gather((job.learner.stopwatch.read(), peak_memory(job.cluster.device)))
        report = {
            **{f"learning_rate/{group}": rate for group, rate in rates.items()},
            "loss_scale": job.learner.engine.loss_scale.value,
            "skipped_steps": job.state.skipped_steps,
            "frames_per_second": self._frames * len(ranks) / self._seconds,
            **{f"seconds/{part}": fmean(own[part] for own, _ in ranks) for part in PARTS},
            "data_wait_seconds": max(own["data"] for own, _ in ranks),
            "peak_memory_mib": max(memory for _, memory in ranks),
        }
        if self._binary:
            before, self._bits = self._bits, self._read_bits()
            report["binary_flip_share"] = (before != self._bits).float().mean().item()
        self._frames, self._seconds = 0, 0.0
        return report

    def _read_bits(self) -> Tensor:
        if not self._binary:
            return torch.empty(0)
        weights = self._job.learner.engine.parameters()
        return torch.cat([centre(weights[key]).flatten() > 0 for key in self._binary])
