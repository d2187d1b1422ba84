"""The passes on masks: `seg_video` and `seg_image`, which take turns."""

import torch
from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.model import Prediction
from mattekd.model.parts import Call, Mode
from mattekd.train_loss import segmentation_loss
from mattekd.training.passes.base import ScoredPass, Slots
from mattekd.training.passes.sets import SetFinder, Sets


class SegmentationPass(ScoredPass):
    family = "segmentation"

    @classmethod
    def open_sets(cls, finder: SetFinder, opened: Sets) -> Sets:
        return finder.segmentation(validated=not opened)

    @classmethod
    def slots(cls, settings: Settings, batch_size: int, sets: Sets) -> Slots:
        frames, call = settings.seq_length_lr, Call(Mode.SEGMENTATION)
        clips = cls("seg_video", batch_size, frames, call)
        stills = cls("seg_image", batch_size * frames, 1, call)
        return [[clips, stills]]

    def loss(
        self, prediction: Prediction, batch: Batch, hard_share: float = 1
    ) -> dict[str, Tensor]:
        return {"total": segmentation_loss(prediction.seg, batch["seg"], _counted(batch["seg"]))}

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        hit, extra, missed, _ = _outcomes(prediction.seg, batch["seg"])
        tint = torch.cat([extra, hit, missed], dim=2).to(batch["img"].dtype)
        return {
            "pred_seg": prediction.seg.sigmoid(),
            "true_seg": batch["seg"],
            "true_img": batch["img"],
            "overlay": batch["img"].lerp(tint, 0.5 * tint.amax(2, keepdim=True)),
        }

    def measure(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        hit, extra, missed, clear = (x.sum() for x in _outcomes(prediction.seg, batch["seg"]))
        loss = self.loss(prediction, batch)["total"]
        return {"loss": loss, "hit": hit, "wrong": extra + missed, "clear": clear}

    def scores(self, means: dict[str, float]) -> dict[str, float]:
        person, scene = (
            100 * means[right] / max(means[right] + means["wrong"], 1e-9)
            for right in ("hit", "clear")
        )
        return {"loss": means["loss"], "seg_iou": person, "seg_miou": (person + scene) / 2}

    def tag(self, name: str) -> str:
        if name == "distill":
            return super().tag(name)
        return f"{self.name}_{'loss' if name == 'total' else name}"


def _counted(mask: Tensor) -> Tensor:
    return (mask - 0.5).abs() > 0.25  # The ignore label is loaded as grey.


def _outcomes(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the true and the false positives, then the false and the true negatives."""
    said, inside, outside = logits > 0, mask > 0.75, mask < 0.25
    return said & inside, said & outside, ~said & inside, ~said & outside
