"""What both sides of the speed benchmark are asked to do, and how it is measured."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Action = Callable[[], object]
Crop = tuple[int, int]


class Work(NamedTuple):
    variant: str = "bimobilenet"
    frames: int = 6
    size: int = 256
    clips: int = 1
    workers: int = 0
    iterations: int = 4
    rate: float = 1
    """A factor on the published rates, for the published side."""
    teacher: Path | None = None
    """A mobilenetv3's weights, to distil with the terms of `TERMS`."""
    logs: bool = False
    """Whether mattekd's step also finds the similarities and each term's share of the gradient."""
    flags: tuple[str, ...] = ()
    """More flags, for mattekd's side."""


TERMS = {3: ("f2", "f3"), 2: ("aspp", *(f"decoder.decode{n}" for n in (4, 3, 2, 1)))}
"""The taps that are compared as `standardized`, by their term's weight."""

SMALL = Work(frames=2, size=128, clips=4)
"""What both sides train on, to measure their time to an error. Four GPUs take four clips too."""

ON_GPU = torch.cuda.is_available()
STEP = Work(frames=15, size=512) if ON_GPU else Work()
"""A GPU gets the clips of the published stage 1, and a CPU what it can do in seconds."""
LOOP = STEP._replace(workers=8, iterations=40) if ON_GPU else Work(frames=15)
"""On a GPU it has more iterations than the loaders can prepare ahead."""


class Side(ABC):
    """One trainer. Each method prepares something that can be done again and again."""

    @abstractmethod
    def step(self, work: Work) -> Action:
        """Forward, loss, backward and Adam on one clip that is already on the device."""

    @abstractmethod
    def matting_samples(self, work: Work) -> Action:
        """Load `SAMPLES` samples, up to the floats that the network is given."""

    @abstractmethod
    def segmentation_samples(self, work: Work) -> Action: ...

    @abstractmethod
    def iterations(self, work: Work) -> Action:
        """Run iterations of stage 1 with their loading, and with the crops of `crop_of`."""


SAMPLES = 8


def crop_of(number: int, size: int) -> Crop:
    """Return crops that cover the random ones evenly, so that both sides get the same."""
    eighths = ((0, 3), (3, 2), (1, 0), (2, 1))[number % 4]
    height, width = ((size // 2 + size * (2 * n + 1) // 16) // 16 * 16 for n in eighths)
    return height, width


def random_clip(work: Work, device: torch.device) -> dict[str, Tensor]:
    torch.manual_seed(0)
    shapes = {"fgr": 3, "pha": 1, "bgr": 3}
    return {
        k: torch.rand(1, work.frames, c, work.size, work.size).to(device) for k, c in shapes.items()
    }


def seconds(action: Action) -> float:
    start = time.perf_counter()
    action()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def mebibytes(action: Action) -> float:
    """Return the peak of the tensors that the action makes."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return torch.tensor([change for _, change in changes]).cumsum(0).max().item() / 2**20


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators = self.kernels = self.collectives = self.bytes_sent = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += 1
        self.kernels += not operator.is_view
        if operator.namespace == "c10d":
            self.collectives += 1
            first = args[0] if isinstance(args[0], list) else args[:1]
            self.bytes_sent += sum(x.nbytes for x in first if isinstance(x, Tensor))
        return operator(*args, **kwargs or {})


def counts(action: Action) -> dict[str, int]:
    with _Counter() as counter:
        action()
    names = ("operators", "kernels", *(("collectives", "bytes_sent") * dist.is_initialized()))
    return {name: getattr(counter, name) for name in names}
