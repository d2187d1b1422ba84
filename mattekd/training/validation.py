"""Scoring the student on samples that are the same in every run."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from mattekd.dataset.loader import to_device
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.training.checkpoints.state import WATCHED_SCORES
from mattekd.training.job import Job
from mattekd.training.passes import validation_pass

_SEED = 0
_PICTURED_SAMPLES = 8


class ValidationResult(NamedTuple):
    scores: dict[str, float]
    images: dict[str, Tensor]


def validate(job: Job, interrupted: Callable[[], bool]) -> ValidationResult | None:
    """Return the means over all samples, or None if `interrupted`, which all ranks ask together."""
    cluster, samples = job.cluster, job.plan.sets["valid"]
    current = validation_pass(job.settings, job.plan.sets)
    # ZeRO 3 needs as many calls on every rank, so the last round is filled up and not counted.
    rounds = math.ceil(len(samples) / cluster.world_size)
    indices = range(cluster.rank, rounds * cluster.world_size, cluster.world_size)
    crop = Crop(samples.size, samples.size)
    requests = (Request("valid", _SEED, (Draw(0, i % len(samples)),), crop) for i in indices)
    pictured = indices[:: math.ceil(rounds / _PICTURED_SAMPLES)]

    job.learner.statistics.take_from_first_rank()
    rows, pictures = [], []
    for index, loaded in zip(indices, job.loader.load(requests), strict=True):
        if interrupted():
            return None
        cluster.watchdog.note("validating")
        batch = current.label(to_device(loaded, cluster.device), job.learner.teachers.label)
        prediction = job.learner.predict(current.source(batch), current.call)
        if index < len(samples):
            rows.append({k: float(v) for k, v in current.measure(prediction, batch).items()})
        if index in pictured:
            pictures.append(
                {k: v[:, -1:].cpu() for k, v in current.images(prediction, batch).items()}
            )

    rows = [row for own in cluster.gather(rows) for row in own]
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: fmean(row[name] for row in rows if name in row) for name in names}
    images = {f"valid_{name}": torch.cat([p[name] for p in pictures]) for name in pictures[0]}
    return ValidationResult({f"valid_{k}": v for k, v in current.scores(means).items()}, images)


def improvements(scores: Mapping[str, float], best: Mapping[str, float]) -> dict[str, float]:
    """Return the scores, by the names of their files, that beat the best so far."""
    return {
        name: scores[tag]
        for name, (tag, sign) in WATCHED_SCORES.items()
        if tag in scores and sign * scores[tag] < sign * best.get(name, sign * math.inf)
    }
