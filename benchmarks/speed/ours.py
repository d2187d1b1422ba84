"""mattekd's side: the trainer's own job, with its default settings."""

import itertools
import json
from contextlib import ExitStack
from pathlib import Path

from work import SAMPLES, TERMS, Action, Side, Work, crop_of, random_clip

from mattekd.config.flags import parse_flags
from mattekd.dataset.loader import to_device
from mattekd.dataset.sampling import Crop
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.launch import read_launch
from mattekd.training.job import Job, build_job
from mattekd.training.tasks import StepInfo


class Ours(Side):
    def __init__(self, prefix: Path) -> None:
        self._flags = [f"--prefix={prefix}", "--backbone-weights=none", "--seed=0"]
        self._cluster = Cluster(read_launch(parse_flags(self._flags)[None]), timeout=86400)
        self._cleanup = ExitStack()

    def step(self, work: Work) -> Action:
        job = self._job(work)
        current, clip = job.plan.slots[0][0], random_clip(work, self._cluster.device)
        info = StepInfo(logged=work.logs, weighed=work.logs)
        return lambda: job.learner.step(current, [clip], info)

    def matting_samples(self, work: Work) -> Action:
        return self._samples(work, "lr")

    def segmentation_samples(self, work: Work) -> Action:
        return self._samples(work, "seg_video")

    def iterations(self, work: Work) -> Action:
        job = self._job(work)
        requests = enumerate(job.plan.requests_from(job.state.progress))
        batches = job.loader.load(
            request._replace(crop=Crop(*crop_of(n // 2, work.size))) for n, request in requests
        )

        def run() -> None:
            for _ in range(work.iterations):
                for current in job.plan.passes(job.state.progress):
                    job.learner.step(current, [to_device(next(batches), self._cluster.device)])
                job.state.progress = job.plan.advance(job.state.progress)

        return run

    def _samples(self, work: Work, name: str) -> Action:
        job = self._job(work)
        requests = (r for r in job.plan.requests_from(job.state.progress) if r.set_name == name)
        batches = job.loader.load(
            request._replace(crop=Crop(*crop_of(n, work.size)))
            for n, request in enumerate(requests)
        )
        return lambda: [
            to_device(batch, self._cluster.device).clear()
            for batch in itertools.islice(batches, SAMPLES)
        ]

    def _job(self, work: Work) -> Job:
        self._cleanup.close()
        flags = [
            *(
                f"--model-variant={work.variant}",
                f"--num-workers={work.workers}",
                "--epoch-end=999",
            ),
            *(f"--seq-length-lr={work.frames}", f"--resolution-lr={work.size}", *work.flags),
        ]
        if work.teacher:
            terms = {
                f"by{w}": {"kind": "standardized", "taps": taps, "weight": w}
                for w, taps in TERMS.items()
            }
            flags += ["--distill", f"--teacher-checkpoint={work.teacher}"]
            flags.append(f"--distill-terms={json.dumps(terms)}")
        settings = parse_flags([*self._flags, *flags])[None]
        return build_job(settings, self._cluster, None, self._cleanup)
