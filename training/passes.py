"""A pass is a set, a way to call the network on its batches, and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from mattekd.dataset.loader import Batch
from mattekd.model import Prediction
from mattekd.model.parts import Mode
from mattekd.train_loss import coarse_matting_loss, matting_loss, segmentation_loss
from mattekd.training.settings import Settings

_COARSE_WEIGHT = 0.25


@dataclass(frozen=True)
class Pass(ABC):
    name: str
    """Also the name of its set."""
    batch_size: int
    downsample_ratio: float = 1

    @property
    @abstractmethod
    def mode(self) -> Mode: ...

    @abstractmethod
    def source(self, batch: Batch) -> Tensor:
        """Return the network's input."""

    @abstractmethod
    def loss(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return the named terms, with their sum as `total`."""

    @abstractmethod
    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return clips to look at, by name."""

    def tag(self, name: str) -> str:
        """Return the TensorBoard tag of a term or an image."""
        return f"train_{self.name}_{name}"


class MattingPass(Pass):
    @property
    def mode(self) -> Mode:
        return Mode.of(self.downsample_ratio, segmentation_pass=False)

    def source(self, batch: Batch) -> Tensor:
        return batch["bgr"].lerp(batch["fgr"], batch["pha"])

    def loss(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.fgr is not None
        assert prediction.pha is not None
        truth = batch["fgr"], batch["pha"]
        terms = matting_loss(prediction.fgr, prediction.pha, *truth)
        if prediction.coarse_fgr is not None and prediction.coarse_pha is not None:
            terms["coarse"] = coarse_matting_loss(
                prediction.coarse_fgr, prediction.coarse_pha, *truth
            )
            terms["total"] = terms["total"] + _COARSE_WEIGHT * terms["coarse"]
        return terms

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.fgr is not None
        assert prediction.pha is not None
        return {
            "pred_fgr": prediction.fgr,
            "pred_pha": prediction.pha,
            "true_fgr": batch["fgr"],
            "true_pha": batch["pha"],
            "true_src": self.source(batch),
        }


class SegmentationPass(Pass):
    @property
    def mode(self) -> Mode:
        return Mode.SEGMENTATION

    def source(self, batch: Batch) -> Tensor:
        return batch["img"]

    def loss(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.seg is not None
        return {"total": segmentation_loss(prediction.seg, batch["seg"])}

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.seg is not None
        logits = prediction.seg
        return {"pred_seg": logits.sigmoid(), "true_seg": batch["seg"], "true_img": batch["img"]}

    def tag(self, name: str) -> str:
        return f"{self.name}_{'loss' if name == 'total' else name}"


def iteration_of(settings: Settings, batch_size: int, sets: Collection[str]) -> list[list[Pass]]:
    """Return an iteration's slots. The passes of one slot take turns, an iteration each."""
    slots: list[list[Pass]] = [
        [MattingPass("lr", batch_size)],
        [MattingPass("hr", batch_size, settings.downsample_ratio)],
        [
            SegmentationPass("seg_video", batch_size),
            SegmentationPass("seg_image", batch_size * settings.seq_length_lr),
        ],
    ]
    available = ([each for each in slot if each.name in sets] for slot in slots)
    return [slot for slot in available if slot]
