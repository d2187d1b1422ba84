"""--passes fusion: learning to carry a keyframe's correction, beside a frozen network."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.distill.taps import read_taps
from mattekd.engine import Engine
from mattekd.errors import MattekdError
from mattekd.model.keyframes.carrying import Appearance, carry
from mattekd.model.keyframes.fusion import FusionNetwork
from mattekd.model.network import with_our_decoder
from mattekd.model.parts import Call, Mode, Tappable
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import write_beside
from mattekd.train_loss import hardest_mean
from mattekd.training.passes import Pass, Slots
from mattekd.training.passes.sets import SetFinder, Sets
from mattekd.training.setup.networks import load_extras, start_network
from mattekd.training.tasks.base import Losses, StepInfo, Task, Trainable, hard_share
from mattekd.training.teachers import Teachers

_CUES = ("f2", "f3", "aspp")
_FILE = "fusion.safetensors"


class FusionPass(Pass):
    family = "fusion"

    @classmethod
    def open_sets(cls, finder: SetFinder, opened: Sets) -> Sets:
        return {"fusion": finder.matting_set(with_mistakes=True)}

    @classmethod
    def slots(cls, settings: Settings, batch_size: int, sets: Sets) -> Slots:
        return [[cls("fusion", batch_size, settings.seq_length_lr, Call(Mode.MATTING))]]


class FusionTask(Task):
    """The truth of each clip's first frame is the correction, and the other frames are scored."""

    families = (FusionPass,)
    output_files = (_FILE,)

    def __init__(
        self,
        settings: Settings,
        passes: Sequence[Pass],
        teachers: Mapping[str, Tappable],
        resumed: Checkpoint | None,
        extras: Mapping[str, Tensor] | None,
    ) -> None:
        super().__init__(settings, passes, teachers, resumed, extras)
        self.network = with_our_decoder(
            start_network(settings, resumed, frozen=True), "--passes fusion"
        )
        self.fusion = FusionNetwork()
        load_extras(self, extras)

    @classmethod
    def check(cls, settings: Settings, teachers: Collection[str], resuming: bool) -> None:
        if settings.checkpoint is None and not resuming:
            raise MattekdError(
                "--passes fusion learns from the mistakes of a trained, frozen network. "
                "Give it as --checkpoint."
            )

    def trainables(self) -> Iterator[Trainable]:
        for parameter in self.fusion.parameters():
            yield Trainable(parameter, "fusion", self.settings.learning_rate_fusion, ["fusion"])

    def forward(
        self, src: Tensor, corrected: Tensor, lost: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the alpha of all frames but the first, before and after the first's correction.

        `lost` and `kept` mark mistakes to make on purpose, beside the network's own.
        """
        clips, frames = src.shape[:2]
        with torch.no_grad():
            prediction, features = read_taps(self.network, src, Call(Mode.MATTING), _CUES)
        old = torch.maximum(prediction.pha * (1 - lost), kept)
        carried = []
        for clip in range(clips):
            seen = Appearance.of(src[clip], old[clip], [features[tap][clip] for tap in _CUES])
            carried.append(carry(seen.at(slice(1)), corrected[clip], seen.at(slice(1, None))))
        distances = torch.arange(1, frames, device=src.device).repeat(clips) / frames
        others = (x[:, 1:].flatten(0, 1) for x in (src, old))
        change = self.fusion(*others, torch.cat(carried), distances).unflatten(0, (clips, -1))
        return old[:, 1:], old[:, 1:] + change

    def losses(
        self, engine: Engine, teachers: Teachers, current: Pass, batch: Batch, step: StepInfo
    ) -> Losses:
        src, truth = current.source(batch), batch["pha"][:, 1:]
        old, fused = engine(src, batch["pha"][:, :1], batch["lost"], batch["kept"])
        # Going past 0 or 1 is no error where the truth is there, and has a gradient where not.
        right_side = ((fused < 0) & (truth == 0)) | ((fused > 1) & (truth == 1))
        error = torch.where(right_side, 0, fused - truth).abs()
        loss = hardest_mean(error, hard_share(self.settings, step.share))
        shown = fused.detach().clamp(0, 1)
        scalars = {
            current.tag("total"): loss,
            current.tag("old_l1"): (old - truth).abs().mean(),
            current.tag("l1"): (shown - truth).abs().mean(),
        }
        clips = {"old_pha": old, "pred_pha": shown, "true_pha": truth, "true_src": src[:, 1:]}
        images = {current.tag(name): clip for name, clip in clips.items() if step.pictured}
        return Losses(loss, scalars, images)

    @classmethod
    def write(cls, folder: Path, stem: str, checkpoint: Checkpoint) -> None:
        write_beside(folder / _FILE, checkpoint.adapters)
