"""A pass is a set, a way to call the network on its batches, and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from mattekd.dataset.loader import Batch
from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.unlabeled import UnlabeledSet
from mattekd.model import Prediction
from mattekd.model.parts import Call, Mode
from mattekd.train_loss import coarse_matting_loss, matting_loss, segmentation_loss
from mattekd.training.settings import Settings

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
        return {"src": src, "fgr": fgr, "pha": pha}

    def source(self, batch: Batch) -> Tensor:
        return batch["src"]


class FeaturePass(Pass):
    """Pictures with no label: all of its loss comes from the teachers' features."""

    def source(self, batch: Batch) -> Tensor:
        return batch["img"] if "img" in batch else batch["bgr"].lerp(batch["fgr"], batch["pha"])

    def loss(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        return {}

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        return {"true_src": self.source(batch)}


class SegmentationPass(Pass):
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
        if name == "distill":
            return super().tag(name)
        return f"{self.name}_{'loss' if name == 'total' else name}"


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
