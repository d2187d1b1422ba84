"""What a batch is worth: the forward pass and the loss of each kind of run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.distill.codebook import colour_concepts
from mattekd.distill.distiller import Link, features_of, same_size, total_loss
from mattekd.distill.views import side_by_side, similarity
from mattekd.errors import MattekdError
from mattekd.model import Prediction
from mattekd.train_loss import hardest_mean
from mattekd.training.engine import Engine
from mattekd.training.passes import Pass
from mattekd.training.schedule import hard_share
from mattekd.training.student import Answer, Lesson, Student
from mattekd.training.teachers import Teachers

Tagged = dict[str, Tensor]


class Moment(NamedTuple):
    """Where a step stands in the run, and what of it will be looked at."""

    iteration: int = 0
    horizon: int = 1
    logged: bool = False
    pictured: bool = False

    @property
    def share(self) -> float:
        return self.iteration / self.horizon


@dataclass(frozen=True)
class Objective:
    """Called on a batch, it returns the loss, the scalars and the images."""

    settings: Settings
    student: Student
    engine: Engine
    teachers: Teachers

    def __call__(
        self, current: Pass, batch: Batch, moment: Moment
    ) -> tuple[Tensor, Tagged, Tagged]:
        forward = {"codebook": self._cluster, "fusion": self._fuse}.get(current.name, self._teach)
        return forward(current, current.label(batch, self.teachers.label), moment)

    def _teach(self, current: Pass, batch: Batch, moment: Moment) -> tuple[Tensor, Tagged, Tagged]:
        src, links = current.source(batch), self.student.links_in(current.name)
        taps: dict[str, list[str]] = {}
        for link in links:
            taps.setdefault(link.teacher, []).append(link.pair.teacher)
        if moment.pictured and self.teachers.labeller in taps:
            taps[self.teachers.labeller] += ["pha", "seg"]
        read = self.teachers.read(src, current.call, taps)
        lesson = Lesson(current.name, read, current.matte(batch))
        answer: Answer = self.engine("answer", src, current.call, lesson)

        terms = current.loss(answer.prediction, batch, hard_share(self.settings, moment.share))
        parts = [terms["total"]] if terms else []
        for stage, logits in answer.auxiliary.items():
            terms[stage] = current.loss(Prediction([], seg=logits), batch)["total"]
            parts.append(self.student.auxiliary_weights[stage] * terms[stage])
        if links:
            terms["distill"] = total_loss(links, answer.losses, moment.share)
            parts.append(self.settings.distill_weight * terms["distill"])
        loss = sum(parts[1:], parts[0])

        scalars = {current.tag(name): value for name, value in ({"total": loss} | terms).items()}
        scalars |= {f"distill_{current.name}/{name}": v for name, v in answer.losses.items()}
        images = {}
        if moment.pictured:
            shown = current.images(answer.prediction, batch)
            images = {current.tag(name): clips.detach() for name, clips in shown.items()}
        if links and (moment.logged or moment.pictured):
            _inspect(links, answer, lesson, scalars, images if moment.pictured else None)
        return loss, scalars, images

    def _cluster(
        self, current: Pass, batch: Batch, moment: Moment
    ) -> tuple[Tensor, Tagged, Tagged]:
        settings, src = self.settings, current.source(batch)
        taps = {name: [settings.codebook_tap] for name in self.teachers.engines}
        (features,) = self.teachers.read(src, current.call, taps).values()
        if settings.codebook_tap not in features:
            raise MattekdError(f"--codebook-tap: {settings.codebook_tap} does not run in matting.")
        maps = features[settings.codebook_tap][:, 0]
        score, concepts = self.engine("cluster", maps, settings.codebook_cell, moment.iteration)
        scalars = {current.tag("total"): -score, current.tag("modularity"): score}
        images = {}
        if moment.pictured:
            colours = F.interpolate(colour_concepts(concepts), src.shape[-2:])[:, None]
            images = {current.tag("true_src"): src, current.tag("concepts"): colours}
        return -score, scalars, images

    def _fuse(self, current: Pass, batch: Batch, moment: Moment) -> tuple[Tensor, Tagged, Tagged]:
        """The truth of each clip's first frame is the correction; the other frames are scored."""
        src, truth = current.source(batch), batch["pha"][:, 1:]
        old, fused = self.engine("fuse", src, batch["pha"][:, :1], batch["lost"], batch["kept"])
        # Going past 0 or 1 is no error where the truth is there, and has a gradient where not.
        right_side = ((fused < 0) & (truth == 0)) | ((fused > 1) & (truth == 1))
        error = torch.where(right_side, 0, fused - truth).abs()
        loss = hardest_mean(error, hard_share(self.settings, moment.share))
        shown = fused.detach().clamp(0, 1)
        terms = {
            "total": loss,
            "old_l1": (old - truth).abs().mean(),
            "l1": (shown - truth).abs().mean(),
        }
        images = {"old_pha": old, "pred_pha": shown, "true_pha": truth, "true_src": src[:, 1:]}
        tagged = (
            {current.tag(k): v for k, v in d.items()}
            for d in (terms, images if moment.pictured else {})
        )
        return loss, next(tagged), next(tagged)


@torch.no_grad()
def _inspect(
    links: Sequence[Link], answer: Answer, lesson: Lesson, scalars: Tagged, images: Tagged | None
) -> None:
    """Add each pair's similarity to the scalars, and both sides of it to the images."""
    name, by_term = lesson.pass_name, dict[str, list[tuple[Tensor, Tensor]]]()
    for link in links:
        pair = same_size(*features_of(link, answer.features, lesson.teachers))
        scalars[f"similarity_{name}/{link.name}"] = similarity(*pair)
        by_term.setdefault(link.spec.name, []).append(pair)
    if images is None:
        return
    images |= {f"distill_{name}/{term}": side_by_side(pairs) for term, pairs in by_term.items()}
    for teacher, features in lesson.teachers.items():
        for tap, shown in (("pha", torch.clone), ("seg", torch.sigmoid)):
            if tap in features and (ours := getattr(answer.prediction, tap)) is not None:
                both = torch.stack([ours.flatten(0, 1), features[tap].flatten(0, 1)])
                images[f"distill_{name}/student_above_{teacher}"] = shown(both)
