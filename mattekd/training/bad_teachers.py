"""Naming the samples on which a teacher fails, and giving up on one that fails on all."""

import logging
from collections import Counter

from mattekd.distill.teachers.failures import FAILED
from mattekd.errors import listing
from mattekd.training.job import Job
from mattekd.training.learner import StepResult
from mattekd.training.passes import Pass

log = logging.getLogger(__name__)

_FP16_ADVICE = " It runs in fp16: a --teacher-deepspeed-config that holds just {} gives it fp32."


class BadTeachers:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._in_a_row: Counter[tuple[str, str]] = Counter()
        self.verdict: str | None = None
        """Why the run cannot go on. It is the same on all ranks."""

    def report(self, current: Pass, result: StepResult) -> None:
        """Take the step that has just run. A collective."""
        job, teachers = self._job, self._job.learner.teachers
        failed = bool(teachers.engines) and job.cluster.any(bool(result.teachers_failed))
        ranks = job.cluster.gather(self._samples(current, result)) if failed else []
        for name in teachers.engines:
            key, samples = (current.name, name), [s for own in ranks for s in own.get(name, ())]
            what = f"{teachers.sources[name].title} {FAILED}"
            advice = _FP16_ADVICE if teachers.runs_in_fp16(name) else ""
            where = f"at step {job.state.progress.step}, on {listing(samples, 16)}"
            if samples:
                log.warning("%s %s. It teaches nothing there.%s", what, where, advice)
            if len(samples) < current.batch_size * job.plan.accumulation * job.cluster.world_size:
                self._in_a_row[key] = 0
            elif job.plan.place(job.state.progress, current).is_last:  # A stream is one sample.
                self._in_a_row[key] += 1
            if self._in_a_row[key] >= job.settings.max_skipped_steps:
                self.verdict = (
                    f"{what} on every sample of the {current.name} pass, {self._in_a_row[key]} "
                    f"times in a row (--max-skipped-steps), last {where}. The run is saved.{advice}"
                )

    def _samples(self, current: Pass, result: StepResult) -> dict[str, list[str]]:
        plan, progress = self._job.plan, self._job.state.progress
        requests, samples = plan.requests(progress, current), plan.sets[current.name]
        return {
            teacher: [samples.describe(requests[turn].draws[clip].sample) for turn, clip in places]
            for teacher, places in result.teachers_failed.items()
        }
