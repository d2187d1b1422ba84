"""A pass is a set, a way to call the network on its batches, and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mattekd import evaluation
from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.model import Prediction
from mattekd.model.parts import Call, Mode
from mattekd.train_loss import coarse_matting_loss, matting_loss, segmentation_loss

_COARSE_WEIGHT = 0.25


@dataclass(frozen=True)
class Pass(ABC):
    name: str
    """Also the name of its set."""
    batch_size: int
    frames: int
    call: Call

    def label(self, batch: Batch, teacher: Callable[[Tensor], Tensor]) -> Batch:
        """Complete a batch, given a function from clips to a teacher's foreground‖alpha."""
        return batch

    def matte(self, batch: Batch) -> Tensor | None:
        """Return the label's alpha or mask, if there is one."""
        return batch.get("pha", batch.get("seg"))

    def source(self, batch: Batch) -> Tensor:
        """Return the network's input."""
        return batch["img"] if "img" in batch else batch["bgr"].lerp(batch["fgr"], batch["pha"])

    @abstractmethod
    def loss(
        self, prediction: Prediction, batch: Batch, hard_share: float = 1
    ) -> dict[str, Tensor]:
        """Return the named terms, with their sum as `total`."""

    @abstractmethod
    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return clips to look at, by name."""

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


class MattingPass(ScoredPass):
    def loss(
        self, prediction: Prediction, batch: Batch, hard_share: float = 1
    ) -> dict[str, Tensor]:
        assert prediction.fgr is not None
        assert prediction.pha is not None
        pha = batch["pha"]
        # With no clean foreground both sides are black, and its terms are 0.
        known = "fgr" in batch
        fgr = batch["fgr"] if known else torch.zeros_like(batch["img"])
        terms = matting_loss(
            prediction.fgr if known else fgr, prediction.pha, fgr, pha, 5, hard_share
        )
        if (small := prediction.coarse_fgr) is not None and prediction.coarse_pha is not None:
            small = small if known else torch.zeros_like(small)
            terms["coarse"] = coarse_matting_loss(small, prediction.coarse_pha, fgr, pha)
            terms["total"] = terms["total"] + _COARSE_WEIGHT * terms["coarse"]
        return terms

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.fgr is not None
        assert prediction.pha is not None
        truth = {f"true_{name}": batch[name] for name in ("fgr", "pha") if name in batch}
        predicted = {"pred_fgr": prediction.fgr, "pred_pha": prediction.pha}
        return {**predicted, **truth, "true_src": self.source(batch)}

    def measure(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.fgr is not None
        assert prediction.pha is not None
        mattes = prediction.pha, batch["pha"]
        values = {
            "loss": self.loss(prediction, batch)["total"],
            "pha_mad": evaluation.pha_mad(*mattes).mean(),
            "pha_mse": evaluation.pha_mse(*mattes).mean(),
            "pha_dtssd": evaluation.pha_dtssd(*mattes).mean(),
        }
        if "fgr" in batch and (peopled := batch["pha"].flatten(2).any(2)).any():
            errors = evaluation.fgr_mse(prediction.fgr, batch["fgr"], batch["pha"])
            values["fgr_mse"] = errors[peopled].mean()
        return values


@dataclass(frozen=True)
class UnlabeledPass(MattingPass):
    """The teacher's matte is the label, on the footage as it is or pasted on another scene."""

    scenes_are_empty: bool

    def label(self, batch: Batch, teacher: Callable[[Tensor], Tensor]) -> Batch:
        img, scene, paste = batch["img"], batch["scene"], batch["paste"]
        fgr, pha = teacher(img).split([3, 1], dim=2)
        src = img.lerp(scene.lerp(fgr, pha), paste)
        if not self.scenes_are_empty:  # Whoever is in the scene is foreground too.
            behind_fgr, behind_pha = teacher(scene).split([3, 1], dim=2)
            showing = paste * (1 - pha) * behind_pha
            fgr = fgr.lerp(behind_fgr, showing / (pha + showing).clamp(min=1e-6))
            pha = pha + showing
        return {"img": src, "fgr": fgr, "pha": pha}


class FeaturePass(Pass):
    """A pass with no loss on the network's own prediction."""

    def loss(
        self, prediction: Prediction, batch: Batch, hard_share: float = 1
    ) -> dict[str, Tensor]:
        return {}

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        return {"true_src": self.source(batch)}


class SegmentationPass(ScoredPass):
    def loss(
        self, prediction: Prediction, batch: Batch, hard_share: float = 1
    ) -> dict[str, Tensor]:
        assert prediction.seg is not None
        return {"total": segmentation_loss(prediction.seg, batch["seg"], _counted(batch["seg"]))}

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.seg is not None
        hit, extra, missed, _ = _outcomes(prediction.seg, batch["seg"])
        tint = torch.cat([extra, hit, missed], dim=2).to(batch["img"].dtype)
        return {
            "pred_seg": prediction.seg.sigmoid(),
            "true_seg": batch["seg"],
            "true_img": batch["img"],
            "overlay": batch["img"].lerp(tint, 0.5 * tint.amax(2, keepdim=True)),
        }

    def measure(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        assert prediction.seg is not None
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


def validation_pass(settings: Settings, sets: Mapping[str, SampleSet]) -> ScoredPass:
    if not isinstance(sets["valid"], MattingSet):
        return SegmentationPass("valid", 1, 1, Call(Mode.SEGMENTATION))
    if "hr" in sets:
        return MattingPass(
            "valid", 1, settings.seq_length_hr, Call.matting(settings.downsample_ratio)
        )
    return MattingPass("valid", 1, settings.seq_length_lr, Call(Mode.MATTING))


def iteration_of(
    settings: Settings, batch_size: int, sets: Mapping[str, SampleSet], has_labeller: bool
) -> list[list[Pass]]:
    """Return an iteration's slots. The passes of one slot take turns, an iteration each."""
    clips = batch_size, settings.seq_length_lr
    stills = batch_size * settings.seq_length_lr, 1
    matting, segmenting = Call(Mode.MATTING), Call(Mode.SEGMENTATION)
    unlabeled: Pass = FeaturePass("unlabeled", *stills, Call(Mode.BACKBONE))
    if has_labeller and isinstance(footage := sets.get("unlabeled"), UnlabeledSet):
        unlabeled = UnlabeledPass("unlabeled", *clips, matting, footage.has_backgrounds)
    refining = Call.matting(settings.downsample_ratio)
    every: list[list[Pass]] = [
        [FeaturePass("codebook", batch_size, 1, matting)],
        [FeaturePass("fusion", *clips, matting)],
        [MattingPass("lr", *clips, matting)],
        [MattingPass("hr", batch_size, settings.seq_length_hr, refining)],
        [unlabeled],
        [
            SegmentationPass("seg_video", *clips, segmenting),
            SegmentationPass("seg_image", *stills, segmenting),
        ],
    ]
    first, *others = filter(None, ([each for each in slot if each.name in sets] for slot in every))
    # The first pass counts the epoch, so it cannot take turns.
    return [*([each] for each in first), *others]
