"""The passes on true mattes: `lr`, and `hr` through the refiner."""

import logging

import torch
from torch import Tensor

from mattekd import evaluation
from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.model import Prediction
from mattekd.model.parts import Call
from mattekd.train_loss import coarse_matting_loss, matting_loss
from mattekd.training.passes.base import ScoredPass, Slots
from mattekd.training.passes.sets import SetFinder, Sets

log = logging.getLogger(__name__)

_COARSE_WEIGHT = 0.25


class MattingPass(ScoredPass):
    family = "matting"

    @classmethod
    def open_sets(cls, finder: SetFinder, opened: Sets) -> Sets:
        settings = finder.settings
        name = f"{settings.dataset}_dir"
        # Unlabelled footage is enough, unless the user has pointed at labelled data too.
        if settings.unlabeled and not (settings.passes or finder.existing(name)):
            if folder := finder.paths.get(name):
                log.warning("There is no %s, so no matting pass has true labels.", folder)
            return {}
        sets = finder.matting()
        return sets if settings.disable_validation else sets | finder.validation("hr" in sets)

    @classmethod
    def slots(cls, settings: Settings, batch_size: int, sets: Sets) -> Slots:
        refining = Call.matting(settings.downsample_ratio)
        return [
            [cls("lr", batch_size, settings.seq_length_lr, Call.matting(settings.low_ratio))],
            [cls("hr", batch_size, settings.seq_length_hr, refining)],
        ]

    def longest_stream(self, settings: Settings) -> int:
        return 1 if self.name == "hr" else settings.stream_length

    def loss(
        self, prediction: Prediction, batch: Batch, hard_share: float = 1
    ) -> dict[str, Tensor]:
        pha = batch["pha"]
        # With no clean foreground both sides are black, and its terms are 0.
        known = "fgr" in batch
        fgr = batch["fgr"] if known else torch.zeros_like(batch["img"])
        terms = matting_loss(
            prediction.fgr if known else fgr, prediction.pha, fgr, pha, hard_share=hard_share
        )
        if (small := prediction.coarse_fgr) is not None and prediction.coarse_pha is not None:
            small = small if known else torch.zeros_like(small)
            terms["coarse"] = coarse_matting_loss(small, prediction.coarse_pha, fgr, pha)
            terms["total"] = terms["total"] + _COARSE_WEIGHT * terms["coarse"]
        return terms

    def images(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        truth = {f"true_{name}": batch[name] for name in ("fgr", "pha") if name in batch}
        predicted = {"pred_fgr": prediction.fgr, "pred_pha": prediction.pha}
        return {**predicted, **truth, "true_src": self.source(batch)}

    def measure(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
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
