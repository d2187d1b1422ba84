"""Putting back what a training changes in the process of the program that called it."""

import gc
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch

from mattekd.console import showing_messages
from mattekd.engine import own_process_groups
from mattekd.errors import MattekdError
from mattekd.memory import release_freed_memory

_VARIABLES = (
    "LOCAL_RANK",
    "GLOO_SOCKET_IFNAME",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
    "NCCL_LAUNCH_ORDER_IMPLICIT",
)
_training = threading.Lock()


@contextmanager
def borrowed_process(rank: int) -> Iterator[None]:
    """Give the block the state that a fresh process has, and restore the caller's afterwards."""
    if not _training.acquire(blocking=False):
        raise MattekdError("This process is already training. Runs at once need a process each.")
    with ExitStack() as undo:
        undo.callback(_training.release)
        undo.callback(release_freed_memory)
        undo.callback(torch.cuda.empty_cache)
        undo.callback(gc.collect)  # An engine is full of cycles, and holds its GPU memory.
        for name in _VARIABLES:
            undo.callback(_set_variable, name, os.environ.get(name))
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch.distributed wraps it.
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng(range(gpus)))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(showing_messages(rank))
        undo.enter_context(own_process_groups())
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
