"""A pass is a set, a way to call the network on its batches, and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.dataset.sampling import Crop, Rng
from mattekd.model import Prediction
from mattekd.model.parts import Call
from mattekd.training.passes.sets import SetFinder, Sets

Slots = list[list["Pass"]]
"""An iteration runs one pass of each slot. The passes of a slot take turns."""


@dataclass(frozen=True)
class Pass(ABC):
    """By itself, it has no loss on the network's prediction."""

    family: ClassVar[str]
    """Its word in --passes."""
    name: str
    """Also the name of its set."""
    batch_size: int
    frames: int
    call: Call

    @classmethod
    @abstractmethod
    def open_sets(cls, finder: SetFinder, opened: Sets) -> Sets:
        """Return the family's sets by name, given those that earlier families have opened."""

    @classmethod
    @abstractmethod
    def slots(cls, settings: Settings, batch_size: int, sets: Sets) -> Slots:
        """Return the family's passes. Those that have no set are dropped afterwards."""

    def draw_crop(self, rng: Rng, size: int, few: bool = False) -> Crop:
        return Crop.draw(rng, size, few)

    def longest_stream(self, settings: Settings) -> int:
        """Return the most steps that one of its clips lasts."""
        return 1

    def label(self, batch: Batch, teacher: Callable[[Tensor], Tensor]) -> Batch:
        """Complete a batch, given a function from clips to a teacher's foreground‖alpha."""
        return batch

    def matte(self, batch: Batch) -> Tensor | None:
        """Return the label's alpha or mask, if there is one."""
        return batch.get("pha", batch.get("seg"))

    def source(self, batch: Batch) -> Tensor:
        """Return the network's input."""
        return batch["img"] if "img" in batch else batch["bgr"].lerp(batch["fgr"], batch["pha"])

    def loss(
        self, prediction: Prediction, batch: Batch, hard_share: float = 1
    ) -> dict[str, Tensor]:
        """Return the named terms, with their sum as `total`."""
        return {}

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return clips to look at, by name."""
        return {"true_src": self.source(batch)}

    def tag(self, name: str) -> str:
        """Return the TensorBoard tag of a term or an image."""
        return f"train_{self.name}_{name}"


class ScoredPass(Pass):
    """A pass that can validate."""

    @abstractmethod
    def measure(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return one sample's values, to be averaged over the samples that have them."""

    def scores(self, means: dict[str, float]) -> dict[str, float]:
        return means
