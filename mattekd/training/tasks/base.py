"""What a kind of run has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.engine import Engine, ParameterGroup
from mattekd.errors import MattekdError
from mattekd.model.network import Network
from mattekd.model.parts import Tappable
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.runs import RUN_FILE
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.passes import Families, Pass
from mattekd.training.streams import States
from mattekd.training.teachers import Teachers

Tagged = dict[str, Tensor]
"""Scalars or clips by TensorBoard tag."""


class StepInfo(NamedTuple):
    """Where a step stands in the run, and what of it will be looked at."""

    iteration: int = 0
    horizon: int = 1
    logged: bool = False
    pictured: bool = False
    weighed: bool = False
    """Whether to find each term's share of the gradient."""
    states: States | None = None
    """What the networks remember of the batch's clips, if these are part of a stream."""

    @property
    def share(self) -> float:
        return self.iteration / self.horizon


def hard_share(settings: Settings, done: float) -> float:
    """Return the share of pixels that count: all until a fifth is done, and fewest from half."""
    return 1 + (settings.hard_pixel_share - 1) * min(max((done - 0.2) / 0.3, 0), 1)


class Losses(NamedTuple):
    total: Tensor
    scalars: Tagged
    images: Tagged
    parts: tuple[Tensor, Tagged] | None = None
    """If they are to be weighed: the task's part in the total, and each distillation term's."""


class Trainable(NamedTuple):
    """A parameter, with its group's name and rate and the passes that give it a gradient."""

    parameter: nn.Parameter
    group: str
    rate: float
    passes: Collection[str]


class Task(nn.Module, ABC):
    """The module that the engine wraps. It holds all that learns, since only that is synchronised.

    The names of its submodules are keys in checkpoints.
    """

    families: ClassVar[Families]
    has_network: ClassVar[bool] = True
    """Whether it holds the student, as `network`."""
    network: Network
    trains_network: ClassVar[bool] = False
    """If not, BatchNorm is frozen, and the next stage does not start from this one."""
    output_files: ClassVar[tuple[str, ...]] = ()
    """What `write` names otherwise than by its stem."""
    shaping_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that a finished run's result depends on, if those are only a few."""
    how_to_start_anew: ClassVar[str] = "Choose another --checkpoint-dir to start anew"

    def __init__(
        self,
        settings: Settings,
        passes: Sequence[Pass],
        teachers: Mapping[str, Tappable],
        resumed: Checkpoint | None,
        extras: Mapping[str, Tensor] | None,
    ) -> None:
        """Build the modules, with the weights that training starts from and the `extras` beside."""
        super().__init__()
        self.settings, self.passes = settings, passes

    @classmethod
    def is_done(cls, settings: Settings, cluster: Cluster) -> bool:
        """Return whether the stage can be skipped. A collective."""
        return False

    @classmethod
    def result_file(cls, settings: Settings, epoch: int) -> Path:
        """Return what a finished run leaves."""
        return settings.checkpoint_dir / next(iter(cls.output_files), f"epoch-{epoch}.pth")

    @classmethod
    def record_file(cls, settings: Settings) -> Path:
        """Return where a finished run notes what its result is made from."""
        return settings.checkpoint_dir / RUN_FILE

    @classmethod
    def check(cls, settings: Settings, teachers: Collection[str], resuming: bool) -> None:
        """Refuse what cannot work, before anything slow is done."""

    @abstractmethod
    def trainables(self) -> Iterator[Trainable]:
        """Yield what may learn. The rest is frozen."""

    @abstractmethod
    def losses(
        self, engine: Engine, teachers: Teachers, current: Pass, batch: Batch, step: StepInfo
    ) -> Losses:
        """Score a batch. Calling `engine` runs `forward`, in the run's precision."""

    def parameter_groups(self) -> list[ParameterGroup]:
        """Return the groups that have a rate and a use."""
        names = {parameter: name for name, parameter in self.named_parameters()}
        groups: dict[str, ParameterGroup] = {}
        for parameter, name, rate, passes in self.trainables():
            if rate > 0 and passes and parameter.requires_grad:
                group = groups.setdefault(name, ParameterGroup(name, rate, passes, {}))
                group.parameters[names[parameter]] = parameter
        if not groups:
            raise MattekdError("Every part that the passes use is frozen, or its rate is 0.")
        return list(groups.values())

    def describe(self) -> str:
        """Return what the run should print about the task as it starts."""
        return ""

    @classmethod
    def write(cls, folder: Path, stem: str, checkpoint: Checkpoint) -> None:
        """Write the files that a user takes away, such as `<stem>.pth`."""

    def finish(self, engine: Engine, cluster: Cluster) -> None:
        """Write what only a finished run leaves. A collective."""
