"""The loop: load, step, log, save, validate."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from mattekd.console import ProgressBar
from mattekd.dataset.loader import Batch, to_device
from mattekd.errors import MattekdError, listing
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.digests import digest_of_text, digest_of_weights
from mattekd.training.bad_teachers import BadTeachers
from mattekd.training.checkpoints.run_folder import RunFolder
from mattekd.training.checkpoints.state import WATCHED_SCORES
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.job import Job
from mattekd.training.learner import StepResult
from mattekd.training.passes import Pass, validation_pass
from mattekd.training.reporting.logs import Logs
from mattekd.training.reporting.monitor import Monitor
from mattekd.training.reporting.status import TEACHERS_SCORE, Status, Workload
from mattekd.training.result import Callback
from mattekd.training.setup.networks import split_weights
from mattekd.training.tasks import StepInfo
from mattekd.training.validation import ValidationResult, improvements, score_teacher, validate

log = logging.getLogger(__name__)


class Trainer:
    """Runs a job to its end, or until it is asked to stop."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        stopper: Stopper,
        cleanup: ExitStack,
        report: Callback = lambda step, values: None,
        later: Sequence[Workload] = (),
    ) -> None:
        self._report = report
        self._job, self._folder, self._stopper = job, folder, stopper
        self._settings, self._plan, self._state = job.settings, job.plan, job.state
        self._logs, self._monitor = Logs(job, cleanup), Monitor(job)
        self._status = Status(job, later)
        self._teachers_score: float | None = None
        self._batches: Iterator[Batch] | None = None
        self._skips_in_a_row: Counter[str] = Counter()
        self._bad_teachers = BadTeachers(job)
        done = job.state.progress.iterations
        # A run that goes by the clock knows its length only after a step.
        total = None if job.settings.schedule_minutes else done + job.schedule.remaining
        hidden = job.settings.disable_progress_bar or job.cluster.rank > 0
        self._bar = cleanup.enter_context(ProgressBar(done, total, hidden))

    def run(self) -> None:
        settings, plan, state = self._settings, self._plan, self._state
        schedule = self._job.schedule
        self._recover_best_weights()
        self._validate_if_due()
        while schedule.remaining and self._stopper.reason is None:
            epoch = state.progress.epoch
            self._iterate()
            state.progress = progress = plan.advance(state.progress)
            state.last_epoch = epoch
            schedule.tick(self._job.cluster.broadcast)
            self._bar.total = progress.iterations + schedule.remaining

            last, epoch_ended = not schedule.remaining, progress.epoch > epoch
            every = settings.validation_interval
            state.validation_due = last or (progress.step % every == 0 if every else epoch_ended)
            on_interval = progress.step % settings.checkpoint_save_interval == 0
            saving = self._should_stop() or last or epoch_ended or on_interval
            if saving:
                self._save()
            self._validate_if_due()
            if not saving and self._stopper.reason is not None:  # Asked during validation.
                self._save()
        self._bar.close()
        if self._bad_teachers.verdict:
            raise MattekdError(self._bad_teachers.verdict)
        if self._stopper.reason is not None:
            self._folder.remove_stop_file()
            again = "The same command" if settings.resume == "auto" else "--resume auto"
            log.info(
                "Stopped at step %d: %s. %s carries on.",
                *(state.progress.step, self._stopper.reason, again),
            )
            return
        learner = self._job.learner
        learner.task.finish(learner.engine, self._job.cluster)
        self._folder.record_result(state, learner.task.result_file(settings, state.last_epoch))
        log.info("Finished at step %d. Weights are in %s.", state.progress.step, self._folder.path)

    def _iterate(self) -> None:
        job, settings, progress = self._job, self._settings, self._state.progress
        rates = job.learner.engine.set_rates(job.schedule.rates())

        def due(interval: int, turns: int, at_the_end: bool = True) -> bool:
            # Passes that take turns are each logged at their first turn in an interval.
            is_last = at_the_end and job.schedule.remaining <= turns
            return interval > 0 and (progress.step % interval < turns or is_last)

        results, logged, in_full = {}, {}, due(settings.log_train_loss_interval, 1)
        with self._monitor.timing(in_full):
            for slot, current in zip(self._plan.slots, self._plan.passes(progress), strict=True):
                info = StepInfo(
                    job.schedule.position,
                    self._state.horizon,
                    logged=due(settings.log_train_loss_interval, len(slot)),
                    pictured=due(settings.log_train_images_interval, len(slot)),
                    weighed=due(settings.log_gradient_interval, len(slot), at_the_end=False),
                )
                results[current] = self._step(current, info)
                self._logs.images(progress.step, results[current].images)
                if info.logged or info.weighed:
                    logged[current] = results[current]
            with job.learner.stopwatch("optimizer"):
                job.learner.engine.end_iteration(progress.iterations)
        self._monitor.count(results)
        if logged:
            scalars = self._monitor.losses(logged)
            if in_full:
                scalars |= self._monitor.health(rates)
                losses = self._status.losses(scalars, job.schedule.pace)
                self._bar.set_postfix_str(losses, refresh=False)
            self._logs.scalars(progress.step, scalars)
            self._report(progress.step, scalars)
        self._logs.end_iteration()
        self._bar.update()

    def _step(self, current: Pass, info: StepInfo) -> StepResult:
        learner = self._job.learner
        curable = learner.engine.loss_scale.can_fall
        batches = (self._next_batch(current) for _ in range(self._plan.accumulation))
        goes_on = not self._plan.place(self._state.progress, current).is_last
        result = learner.step(current, batches, info, goes_on)
        self._bad_teachers.report(current, result)
        if self._bad_teachers.verdict:
            self._stopper.request("a teacher fails")
        if not result.skipped:
            self._skips_in_a_row[current.name] = 0
            return result
        self._state.skipped_steps += 1
        if curable:
            log.warning(
                "fp16 overflowed, so the %s pass skips step %d. The loss scale is now %g.",
                *(current.name, self._state.progress.step, learner.engine.loss_scale.value),
            )
        else:
            self._skips_in_a_row[current.name] += 1
            self._report_skip(current)
        return result

    def _next_batch(self, current: Pass) -> Batch:
        job, progress = self._job, self._state.progress
        job.cluster.watchdog.note(
            f"loading data for the {current.name} pass of step {progress.step}"
        )
        if self._batches is None:
            self._batches = job.loader.load(self._plan.requests_from(progress))
        with job.learner.stopwatch("data"):
            batch = to_device(next(self._batches), job.cluster.device)
        job.cluster.watchdog.note(f"running the {current.name} pass of step {progress.step}")
        return batch

    def _report_skip(self, current: Pass) -> None:
        progress, samples = self._state.progress, self._plan.sets[current.name]
        requests = self._plan.requests(progress, current)
        own = [samples.describe(draw.sample) for request in requests for draw in request.draws]
        names = listing([name for names in self._job.cluster.gather(own) for name in names], 16)
        what = f"The {current.name} pass had a non-finite loss or gradient"
        if (count := self._skips_in_a_row[current.name]) < self._settings.max_skipped_steps:
            log.warning("%s at step %d, and was skipped. Samples: %s", what, progress.step, names)
            return
        raise MattekdError(
            f"{what} {count} times in a row (--max-skipped-steps), last at step {progress.step}, "
            f"on {names}. Lower the rates, or try bf16 or --disable-mixed-precision."
        )

    def _should_stop(self) -> bool:
        return self._stopper.agree(self._folder.stop_file)

    def _validate_if_due(self) -> None:
        state = self._state
        if not state.validation_due or "valid" not in self._plan.sets:
            return
        result = self._validate()
        if result is None:
            return
        step, improved = state.progress.step, improvements(result.scores, state.best)
        logged = dict(result.scores)
        if self._teachers_score is None:
            self._teachers_score = score_teacher(self._job, self._should_stop)
            if self._teachers_score is not None:
                logged[TEACHERS_SCORE] = self._teachers_score
        self._status.scores(result.scores, self._teachers_score)
        self._logs.scalars(step, logged)
        self._logs.images(step, result.images)
        state.best, state.scores, state.validation_due = state.best | improved, result.scores, False
        checkpoint = self._checkpoint()
        state.best_checksums |= dict.fromkeys(improved, self._as_validated(checkpoint.weights))
        self._folder.save_scores(replace(checkpoint, state=state.to_json()), improved, step)
        self._report(step, logged)
        if self._job.schedule.remaining:  # The callback may have asked to stop.
            self._should_stop()

    def _validate(self, weights: Mapping[str, Tensor] | None = None) -> ValidationResult | None:
        self._batches = None  # Validation takes the loader over.
        with self._job.learner.engine.using_output_weights(weights):
            return validate(self._job, interrupted=self._should_stop)

    def _recover_best_weights(self) -> None:
        """Give each best-*.pth its true score, so that only better weights replace it.

        It may be newer than the checkpoint, or the validation may have changed.
        """
        state, own = self._state, self._job.learner.task.state_dict().keys()
        for name, (tag, _) in WATCHED_SCORES.items() if "valid" in self._plan.sets else ():
            best = self._folder.best_weights(name)
            weights = (
                {f"network.{key}": value for key, value in best.weights.items()} if best else {}
            )
            if best is None or not weights.keys() <= own:
                state.best.pop(name, None)
                continue
            if state.best_checksums.get(name) != (checksum := self._as_validated(best.weights)):
                if (result := self._validate(weights)) is None or tag not in result.scores:
                    continue
                state.best[name], state.best_checksums[name] = result.scores[tag], checksum
            self._folder.keep_best(name, best)

    def _as_validated(self, weights: Mapping[str, Tensor]) -> str:
        return digest_of_text(digest_of_weights(weights), self._validation)

    @cached_property
    def _validation(self) -> str:
        """All but the weights that a score depends on."""
        samples = self._plan.sets["valid"]
        current = validation_pass(self._settings, self._plan.sets)
        own = samples.fingerprint(), samples.size, current.frames, current.call.downsample_ratio
        return self._job.cluster.broadcast(digest_of_text(*own, self._settings.quantize))

    def _save(self) -> None:
        self._folder.save(self._checkpoint(), self._state.progress.step, self._state.last_epoch)
        self._logs.record_settings()

    def _checkpoint(self) -> Checkpoint:
        job, state, engine = self._job, self._state, self._job.learner.engine
        job.cluster.watchdog.note("gathering the weights")
        job.learner.statistics.take_from_first_rank()
        state.loss_scale = engine.loss_scale.state()
        state.saved_at, state.seconds = job.cluster.broadcast((time.time(), state.seconds))
        weights, adapters = split_weights(engine.output_weights())
        optimizer = engine.optimizer_state()
        if self._settings.stream_length > 1:
            optimizer |= job.learner.carried.gather()
        return Checkpoint(weights, adapters, optimizer, state.to_json())
