"""One pool of worker processes that loads batches of every set."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import tee
from typing import cast

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from mattekd.dataset.sampling import Request, SampleSet, StreamSet, seeded
from mattekd.dataset.unreadable import by_file, require_readable
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)

Batch = dict[str, Tensor]
_Arrays = Mapping[str, Tensor | np.ndarray]
_Loaded = tuple[_Arrays, int, list[str]]
"""The batch, which is empty if it could not be filled; its number of samples; and what failed."""

_TRIES = 8
_GROUP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Turn clips (B, T, H, W, C) uint8 into (B, T, C, H, W) in [0, 1], once they are there."""
    return {
        name: clips.to(device, non_blocking=True).permute(0, 1, 4, 2, 3).contiguous() / 255
        for name, clips in batch.items()
    }


class Loader:
    """Loads requested batches ahead of their use, in order, one series at a time."""

    def __init__(
        self,
        sets: Mapping[str, SampleSet],
        workers: int,
        pin: bool = False,
        most_unreadable: float = 0,
    ) -> None:
        """Unreadable files are passed over, until they are more than this share of the samples."""
        self._most_unreadable, self._taken = most_unreadable, 0
        self._problems: dict[str, str] = {}
        # Workers are the parallelism, and OpenCV's thread pool does not survive a fork.
        cv2.setNumThreads(0)
        self._requests = _Requests()
        self._pool: DataLoader[_Loaded] | None = DataLoader(
            _Batches(sets),
            batch_size=None,
            collate_fn=lambda loaded: loaded,  # The default would turn arrays into tensors.
            sampler=self._requests,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=_prepare_worker,
            pin_memory=pin,
        )

    def load(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """Yield a batch for each request. This ends any earlier series."""
        return (batch for batch, _ in self.load_marked(requests))

    def load_marked(self, requests: Iterable[Request]) -> Iterator[tuple[Batch, bool]]:
        """Yield each batch with whether it is as requested: no sample in it stands for another."""
        if self._pool is None:
            raise ValueError("The loader is closed")
        requests, asked = tee(requests)
        self._requests.pending = _without_repeats(asked)
        # A new worker inherits the mask, so no signal can end it before it ignores them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
        try:
            batches = iter(self._pool)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        streams: dict[Request, tuple[Batch, bool]] = {}
        for request in requests:
            whole, window = request._replace(window=None), request.window
            taken = streams.pop(whole) if whole in streams else self._accept(*next(batches))
            batch, as_requested = taken
            if _goes_on(request):
                streams[whole] = taken
            if window:
                batch = {k: v[:, window.start : window.stop] for k, v in batch.items()}
            yield batch, as_requested

    def _accept(self, loaded: _Arrays, samples: int, problems: list[str]) -> tuple[Batch, bool]:
        self._taken += samples
        new = {file: text for file, text in by_file(problems).items() if file not in self._problems}
        self._problems |= new
        if not loaded:
            require_readable(problems, 0, self._most_unreadable)
        if new:
            require_readable(self._problems.values(), self._taken, self._most_unreadable)
        for problem in new.values():
            log.warning("%s Another sample takes its place, except in validation.", problem)
        return {name: torch.as_tensor(clips) for name, clips in loaded.items()}, not problems

    def close(self) -> None:
        """End the workers."""
        iterator = getattr(self._pool, "_iterator", None)
        self._pool = None
        if iterator is not None:
            # torch's last resort is SIGTERM, which our workers ignore.
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()
                worker.join()


def _goes_on(request: Request) -> bool:
    return request.window is not None and request.window.stop != request.frames


def _without_repeats(requests: Iterable[Request]) -> Iterator[Request]:
    """A stream is loaded whole, when its first window is asked for."""
    loaded: set[Request] = set()
    for request in requests:
        if (whole := request._replace(window=None)) not in loaded:
            yield whole
        (loaded.add if _goes_on(request) else loaded.discard)(whole)


class _Requests:
    def __init__(self) -> None:
        self.pending: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.pending


class _Batches(Dataset[_Loaded]):
    def __init__(self, sets: Mapping[str, SampleSet]) -> None:
        self._sets, self._shares_memory = sets, True

    def __getitem__(self, request: Request) -> _Loaded:
        # Problems are returned: raised here, they would come back inside the worker's traceback.
        name, seed, draws, crop, frames, _ = request
        source, samples, problems = self._sets[name], [], []
        load = partial(cast(StreamSet, source).load, frames=frames) if frames else source.load
        for draw in draws:
            index, rng = draw.sample, seeded(seed, name, *draw)
            for _ in range(_TRIES):
                try:
                    samples.append(load(index, rng, crop))
                    break
                except MattekdError as error:
                    problems.append(str(error))
                    index = int(rng.integers(len(source)))
            else:
                return {}, len(draws), problems
        batch = {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
        return self._for_the_rank(batch), len(draws), problems

    def _for_the_rank(self, batch: dict[str, np.ndarray]) -> _Arrays:
        """Left to the queue's thread, a batch that does not fit in /dev/shm would just be lost."""
        if self._shares_memory and get_worker_info():
            try:
                return {key: torch.from_numpy(each).share_memory_() for key, each in batch.items()}
            except RuntimeError:
                log.warning("/dev/shm is too small for the batches, so they go through a pipe.")
                self._shares_memory = False
        return batch


def _prepare_worker(_worker_id: int) -> None:
    # Schedulers signal the whole process group, and the rank needs data to finish its iteration.
    for number in _GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # A collection would touch, and so copy, every object inherited from the rank.
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
