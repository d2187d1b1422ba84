"""Scoring the student on samples that are the same in every run."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.dataset.loader import to_device
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.dataset.sets.labelled import HeldOutFootage
from mattekd.dataset.sets.matting import MattingSet
from mattekd.model.parts import Call, Prediction
from mattekd.training.checkpoints.state import WATCHED_SCORES
from mattekd.training.job import Job
from mattekd.training.passes import Pass, validation_pass
from mattekd.training.teachers import labeller_of

Predict = Callable[[Tensor, Call], Prediction]

_SEED = 0
_PICTURED_SAMPLES = 8


class ValidationResult(NamedTuple):
    scores: dict[str, float]
    images: dict[str, Tensor]


def score_teacher(job: Job, interrupted: Callable[[], bool]) -> float | None:
    """Return the MAD of the teacher that mattes, if the samples have true mattes."""
    teachers = job.learner.teachers
    name = labeller_of(teachers.sources)
    if name is None or not isinstance(job.plan.sets["valid"], MattingSet):
        return None
    result = validate(job, interrupted, partial(teachers.predict, name))
    return result.scores.get("valid_pha_mad") if result else None


def validate(
    job: Job, interrupted: Callable[[], bool], predict: Predict | None = None
) -> ValidationResult | None:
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
    batches = job.loader.load_marked(requests)
    for index, (loaded, as_requested) in zip(indices, batches, strict=True):
        if interrupted():
            return None
        cluster.watchdog.note("validating")
        batch = to_device(loaded, cluster.device)
        prediction = _predict(job, predict or job.learner.predict, current, current.source(batch))
        if index < len(samples) and as_requested:  # A stand-in would count twice.
            rows.append({k: float(v) for k, v in current.measure(prediction, batch).items()})
        if index in pictured:
            pictures.append(
                {k: _last_frame(v, crop) for k, v in current.images(prediction, batch).items()}
            )

    rows = [row for own in cluster.gather(rows) for row in own]
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: fmean(row[name] for row in rows if name in row) for name in names}
    images = {f"valid_{name}": torch.cat([p[name] for p in pictures]) for name in pictures[0]}
    return ValidationResult({f"valid_{k}": v for k, v in current.scores(means).items()}, images)


def _predict(job: Job, predict: Predict, current: Pass, src: Tensor) -> Prediction:
    """Run a long clip in pieces of the pass's length, with the states carried."""
    if not isinstance(job.plan.sets["valid"], HeldOutFootage):
        return predict(src, current.call)
    length = src.shape[1]
    longest = max(job.cluster.gather(length))  # ZeRO 3 again.
    call, fgr, pha = current.call, [], []
    for numbers in torch.arange(longest).clamp(max=length - 1).split(current.frames):
        prediction = predict(src[:, numbers], call)
        call = call._replace(rec=tuple(prediction.rec))
        fgr.append(prediction.fgr)
        pha.append(prediction.pha)
    return Prediction([], torch.cat(fgr, 1)[:, :length], torch.cat(pha, 1)[:, :length])


def _last_frame(clips: Tensor, crop: Crop) -> Tensor:
    """Held-out footage has frames of many shapes, so the picture is padded to the crop's."""
    height, width = clips.shape[-2:]
    return F.pad(clips[:, -1:].cpu(), (0, crop.width - width, 0, crop.height - height))


def improvements(scores: Mapping[str, float], best: Mapping[str, float]) -> dict[str, float]:
    """Return the scores, by the names of their files, that beat the best so far."""
    return {
        name: scores[tag]
        for name, (tag, sign) in WATCHED_SCORES.items()
        if tag in scores and sign * scores[tag] < sign * best.get(name, sign * math.inf)
    }
