"""Stepping a job by hand, and comparing what comes of it."""

import torch

from mattekd.dataset.loader import to_device
from mattekd.storage.checkpoint import newest_checkpoint


def steps(job, iterations):
    """Yield each pass of the first iterations, with its batches."""
    progress = job.state.progress
    for _ in range(iterations):
        for current in job.plan.passes(progress):
            loaded = job.loader.load(job.plan.requests(progress, current))
            yield current, [to_device(batch, job.cluster.device) for batch in loaded]
        progress = job.plan.advance(progress)


def iterate(job, iterations):
    return [job.learner.step(*step) for step in steps(job, iterations)]


def changed(before, after):
    assert before.keys() == after.keys()
    return {key for key in before if not torch.equal(before[key], after[key])}


def relative_error(actual, expected):
    """Return the distance between two dicts of tensors, as a share of the second one's norm."""
    assert actual.keys() == expected.keys()
    ours, theirs = (
        torch.cat([d[k].flatten().double() for k in expected]) for d in (actual, expected)
    )
    return ((ours - theirs).norm() / theirs.norm()).item()


def section(tensors, prefix):
    return {key: value for key, value in tensors.items() if key.startswith(prefix)}


def latest(run):
    return newest_checkpoint(run / "ckpt")[1]


def assert_same_training(first, second):
    """Require two runs' newest checkpoints to be equal to the bit."""
    first, second = latest(first), latest(second)
    for part in ("weights", "adapters", "optimizer"):
        assert not changed(getattr(first, part), getattr(second, part))
    for key in ("progress", "loss_scale", "horizon", "skipped_steps"):
        assert first.state[key] == second.state[key]


def learn(engine, loss, active):
    engine.backward(loss)
    return engine.step(active)
