"""Scoring the student on samples that are the same in every run."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mattekd import evaluation
from mattekd.dataset.loader import Batch, to_device
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.model import Prediction
from mattekd.model.parts import Call
from mattekd.training.job import Job
from mattekd.training.passes import MattingPass

_SEED = 0
_TAGS = ("valid_loss", "valid_pha_mad", "valid_pha_mse", "valid_pha_dtssd", "valid_fgr_mse")
_PICTURED_SAMPLES = 8


class Validation(NamedTuple):
    scores: dict[str, float]
    images: dict[str, Tensor]


def validate(job: Job, interrupted: Callable[[], bool]) -> Validation | None:
    """Return the means over all samples, or None if `interrupted`, which all ranks ask together."""
    settings, cluster, samples = job.settings, job.cluster, job.plan.sets["valid"]
    refined = "hr" in job.plan.sets
    frames = settings.seq_length_hr if refined else settings.seq_length_lr
    call = Call.matting(settings.downsample_ratio if refined else 1)
    current = MattingPass("valid", 1, frames, call)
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
        batch = to_device(loaded, cluster.device)
        prediction = job.learner.predict(current.source(batch), call)
        if index < len(samples):
            rows.append(_score(current, prediction, batch))
        if index in pictured:
            pictures.append(
                {k: v[:, -1:].cpu() for k, v in current.images(prediction, batch).items()}
            )

    table = torch.tensor(
        [row for rows in cluster.gather(rows) for row in rows], dtype=torch.float64
    )
    # A sample with no foreground has no foreground error. Any other NaN must show.
    means = [*table[:, :-1].mean(0).tolist(), table[:, -1].nanmean().item()]
    images = {f"valid_{name}": torch.cat([p[name] for p in pictures]) for name in pictures[0]}
    return Validation(dict(zip(_TAGS, means, strict=True)), images)


def improvements(scores: Mapping[str, float], best: Mapping[str, float]) -> dict[str, float]:
    """Return the scores, named `loss` and `mad`, that beat the best so far."""
    watched = {"loss": scores["valid_loss"], "mad": scores["valid_pha_mad"]}
    return {name: value for name, value in watched.items() if value < best.get(name, math.inf)}


def _score(current: MattingPass, prediction: Prediction, batch: Batch) -> list[float]:
    assert prediction.fgr is not None
    assert prediction.pha is not None
    mattes = prediction.pha, batch["pha"]
    scores = [
        current.loss(prediction, batch)["total"],
        evaluation.pha_mad(*mattes).mean(),
        evaluation.pha_mse(*mattes).mean(),
        evaluation.pha_dtssd(*mattes).mean(),
        evaluation.fgr_mse(prediction.fgr, batch["fgr"], batch["pha"]).nanmean(),
    ]
    return torch.stack(scores).tolist()
