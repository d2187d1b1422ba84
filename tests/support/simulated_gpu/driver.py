"""Answering what torch and DeepSpeed would ask the CUDA driver."""

import ctypes
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor

from tests.support.simulated_gpu import counts

_GPUS = 2
"""Whichever of them a rank takes, its tensors are on `cuda:0`."""


class _Stream:
    """Also an event. Everything has finished by the time that it is asked."""

    def __init__(self, *_, **__):
        self.record()

    def synchronize(self, *_):
        counts.note_wait("synchronize")

    def query(self):
        return True

    def record(self, *_):
        self.at = time.perf_counter()

    def record_event(self, event=None):
        return event or _Stream()

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)

    def wait(self, *_, **__):
        pass

    wait_stream = wait_event = wait


def _always(value):
    return lambda *_, **__: value


def _claim_a_context():
    """Autograd calls CUDAHooks::hasPrimaryContext, which is virtual function 4. Make it say yes."""
    torch._C._ensureCUDADeviceGuardSet()
    getter = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    getter.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, yes = getter(), ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    # The table begins two pointers before its first function.
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(hooks[0] - 16, 1024))
    table[2 + 4] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + 16
    return table, yes


def install():
    """Return what the caller must keep alive."""
    stream = _Stream()
    card = SimpleNamespace(
        name="Simulated GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132
    )
    memory = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    orders = ("_lazy_init", "set_device", "set_stream", "empty_cache", "reset_peak_memory_stats")
    answers = {
        **dict.fromkeys(memory, 0),
        **dict.fromkeys((*orders, "manual_seed_all", "set_rng_state")),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "is_available": True,
        "device_count": _GPUS,
        "current_device": 0,
        "current_stream": stream,
        "default_stream": stream,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "memory_stats": {},
        "stream": nullcontext(),
    }
    for name, value in answers.items():
        setattr(torch.cuda, name, _always(value))
    torch.cuda.Stream = torch.cuda.Event = _Stream
    torch.cuda.synchronize = torch.accelerator.synchronize = stream.synchronize
    torch.accelerator.current_device_index = _always(0)
    torch.accelerator.set_device_index = _always(None)
    torch.accelerator.current_stream = _always(SimpleNamespace(is_capturing=_always(False)))
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = Tensor.record_stream = _always(None)
    Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
    Tensor.is_pinned = _always(False)
    for name in ("empty", "zeros", "empty_like"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    Tensor.new_empty = _unpinned(Tensor.new_empty)
    return _claim_a_context()


def _unpinned(allocate):
    return lambda *args, pin_memory=False, **kwargs: allocate(*args, **kwargs)
