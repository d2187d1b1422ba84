"""The pass on footage that has no labels."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.dataset.sampling import Crop, Rng
from mattekd.dataset.sets.labelled import LabelledFootage, draw_whole_frame
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.errors import MattekdError
from mattekd.model import Prediction
from mattekd.model.parts import Call, Mode
from mattekd.training.passes.base import Pass, Slots
from mattekd.training.passes.matting import MattingPass
from mattekd.training.passes.sets import SetFinder, Sets
from mattekd.training.teachers import labeller_of, teacher_sources


def has_labeller(settings: Settings) -> bool:
    """Whether one of the run's teachers can matte the unlabelled footage."""
    return labeller_of(teacher_sources(settings)) is not None


class FootagePass(Pass):
    """With no teacher that can label, stills teach the backbone alone."""

    family = "unlabeled"

    @classmethod
    def open_sets(cls, finder: SetFinder, opened: Sets) -> Sets:
        settings, labelled = finder.settings, has_labeller(finder.settings)
        if settings.labels and not labelled:
            raise MattekdError("--labels needs a teacher that mattes. Add --teacher-checkpoint.")
        sets: Sets = {"unlabeled": finder.unlabeled(labelled)}
        if labelled and not ("lr" in opened or settings.labels or settings.disable_validation):
            sets |= finder.validation(refined=False)
        return sets

    @classmethod
    def slots(cls, settings: Settings, batch_size: int, sets: Sets) -> Slots:
        frames, footage = settings.seq_length_lr, sets.get("unlabeled")
        call = Call.matting(settings.low_ratio)
        if isinstance(footage, LabelledFootage):
            return [[StoredLabelPass("unlabeled", batch_size, frames, call)]]
        if isinstance(footage, UnlabeledSet) and (scenes := footage.backgrounds) is not None:
            return [[PseudoLabelPass("unlabeled", batch_size, frames, call, bool(scenes))]]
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


class StoredLabelPass(MattingPass):
    """The labels are the teacher's mattes of whole frames, made before the first step."""

    family = FootagePass.family

    def draw_crop(self, rng: Rng, size: int, few: bool = False) -> Crop:
        return draw_whole_frame(rng, size)

    def measure(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        values = super().measure(prediction, batch)
        if batch["pha"].shape[1] == 1:
            return {f"stills_{name}": values[name] for name in ("loss", "pha_mad")}
        return {f"clips_{name}": value for name, value in values.items()}

    def scores(self, means: dict[str, float]) -> dict[str, float]:
        """The few clips count as much as the many stills."""
        names = "loss", "pha_mad"
        return {n: fmean(v for k, v in means.items() if k.endswith(n)) for n in names} | means
