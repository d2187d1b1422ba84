"""The pass on footage that has no labels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.model.parts import Call, Mode
from mattekd.training.data import SetFinder, Sets
from mattekd.training.passes.base import Pass, Slots
from mattekd.training.passes.matting import MattingPass


class FootagePass(Pass):
    """With no teacher that can label, stills teach the backbone alone."""

    family = "unlabeled"

    @classmethod
    def open_sets(cls, finder: SetFinder, opened: Sets, has_labeller: bool) -> Sets:
        sets: Sets = {"unlabeled": finder.unlabeled(has_labeller)}
        if has_labeller and "lr" not in opened and not finder.settings.disable_validation:
            sets |= finder.validation(refined=False)
        return sets

    @classmethod
    def slots(cls, settings: Settings, batch_size: int, sets: Sets, has_labeller: bool) -> Slots:
        frames, footage = settings.seq_length_lr, sets.get("unlabeled")
        if has_labeller and isinstance(footage, UnlabeledSet):
            call = Call(Mode.MATTING)
            return [
                [PseudoLabelPass("unlabeled", batch_size, frames, call, footage.has_backgrounds)]
            ]
        return [[cls("unlabeled", batch_size * frames, 1, Call(Mode.BACKBONE))]]


@dataclass(frozen=True)
class PseudoLabelPass(MattingPass):
    """The teacher's matte is the label, on the footage as it is or pasted on another scene."""

    family = FootagePass.family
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
