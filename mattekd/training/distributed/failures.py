"""Turning an exception in a run into one message that names its cause."""

import os
import traceback

import torch.distributed as dist

from mattekd.errors import MattekdError, describe, first_line, is_out_of_memory
from mattekd.training.distributed.watchdog import Watchdog

_LOST_CONTACT = ("gloo/", "Connection closed by peer", "Connection reset by peer")


def explain(error: Exception, watchdog: Watchdog, print_faults: bool = True) -> str:
    """Return the message to exit with. The other ranks are told, unless the fault was theirs."""
    text = str(error)
    if isinstance(error, MattekdError):
        message = text
    elif is_out_of_memory(error):
        message = (
            f"Out of memory while {watchdog.activity}. Add --activation-checkpointing, use fp16 or "
            "bf16, or lower --batch-size-per-gpu (--gradient-accumulation-steps makes up for it), "
            "--seq-length-lr or --resolution-lr; for the hr pass and its validation, "
            "--seq-length-hr or --resolution-hr. --dry-run shows the peak."
        )
    elif "DataLoader worker" in text and ("killed" in text or "exited unexpectedly" in text):
        message = (
            f"{first_line(error)} The node or its /dev/shm may be out of memory: "
            "lower --num-workers."
        )
    elif isinstance(error, dist.DistError) or any(sign in text for sign in _LOST_CONTACT):
        # NCCL's first line is the place in torch's source, and its last is the cause.
        cause = text.strip().splitlines()[-1] if "Last error:\n" in text else first_line(error)
        if "NCCL" in text and "SLURM_GPUS_PER_TASK" in os.environ:
            cause += ". --gpus-per-task hides the other ranks' GPUs: give srun --gpu-bind=none"
        return f"{watchdog.explain_lost_contact()} ({cause[-300:]})"
    elif isinstance(error, OSError):
        message = f"{error.filename or 'A file'}: {first_line(error)}, while {watchdog.activity}."
    elif known := describe(error):
        message = known
    else:
        if print_faults:
            traceback.print_exception(error)
        message = f"{type(error).__name__} while {watchdog.activity}: {first_line(error)}"
    watchdog.report_failure(message)
    return message
