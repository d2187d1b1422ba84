"""gloo in place of NCCL. A group that asked for NCCL refuses what NCCL would."""

import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from tests.support.simulated_gpu.kernels import CPU, nested_map, on_host

_COLLECTIVES = ("all", "reduce", "broadcast", "barrier", "gather", "scatter")
_asked_for_gloo = weakref.WeakSet()


def _checked(name, method):
    def call(group, *args, **kwargs):
        def down(x):
            if isinstance(x, dist.BarrierOptions):
                x.device = CPU
            if not isinstance(x, Tensor):
                return x
            if group not in _asked_for_gloo:
                if not x.is_cuda:
                    raise RuntimeError(f"No backend type associated with device type cpu: {name}")
                if not torch._prims_common.is_non_overlapping_and_dense_or_false(x):
                    raise ValueError(f"Tensors must be contiguous, in {name}")
            return on_host(x) if x.is_cuda else x

        named = {key: nested_map(down, value) for key, value in kwargs.items()}
        work = method(group, *nested_map(down, args), **named)
        work.wait()
        return work

    return call


def install():
    init, new, backend_of = dist.init_process_group, dist.new_group, dist.get_backend

    def new_group(*args, backend=None, **kwargs):
        group = new(*args, **kwargs)
        if backend == "gloo":
            _asked_for_gloo.add(group)
        return group

    dist.init_process_group = lambda _backend, *a, device_id=None, **k: init("gloo", *a, **k)
    dist.new_group = new_group
    dist.get_backend = lambda group=None: backend_of(group) if group in _asked_for_gloo else "nccl"
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(_COLLECTIVES):
            setattr(dist.ProcessGroup, name, _checked(name, getattr(dist.ProcessGroup, name)))
