"""One pool of worker processes that loads batches of every set."""

import gc
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mattekd.dataset.sampling import Request, SampleSet, seeded
from mattekd.errors import MattekdError

Batch = dict[str, Tensor]

_GROUP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Turn clips (B, T, H, W, C) uint8 into (B, T, C, H, W) in [0, 1], once they are there."""
    return {
        name: clips.to(device, non_blocking=True).permute(0, 1, 4, 2, 3).contiguous() / 255
        for name, clips in batch.items()
    }


class Loader:
    """Loads requested batches ahead of their use, in order, one series at a time."""

    def __init__(self, sets: Mapping[str, SampleSet], workers: int, pin: bool = False) -> None:
        # Workers are the parallelism, and OpenCV's thread pool does not survive a fork.
        cv2.setNumThreads(0)
        self._requests = _Requests()
        self._pool: DataLoader[Batch | MattekdError] | None = DataLoader(
            _Batches(sets),
            batch_size=None,
            sampler=self._requests,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=_prepare_worker,
            pin_memory=pin,
        )

    def load(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """Yield a batch for each request. This ends any earlier series."""
        if self._pool is None:
            raise ValueError("The loader is closed")
        self._requests.pending = iter(requests)
        # A new worker inherits the mask, so no signal can end it before it ignores them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
        try:
            batches = iter(self._pool)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for batch in batches:
            if isinstance(batch, MattekdError):
                raise batch
            yield batch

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


class _Requests:
    def __init__(self) -> None:
        self.pending: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.pending


class _Batches(Dataset[Batch | MattekdError]):
    def __init__(self, sets: Mapping[str, SampleSet]) -> None:
        self._sets = sets

    def __getitem__(self, request: Request) -> Batch | MattekdError:
        name, seed, draws, crop = request
        try:
            samples = [
                self._sets[name].load(draw.sample, seeded(seed, name, *draw), crop)
                for draw in draws
            ]
        except MattekdError as error:
            return error  # Raised here, it would come back wrapped in the worker's traceback.
        return {key: torch.from_numpy(np.stack([s[key] for s in samples])) for key in samples[0]}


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
