"""--passes codebook: clustering a teacher's features into concepts."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Batch
from mattekd.distill.codebook import Codebook, colour_concepts, read_codebook, write_codebook
from mattekd.distill.survey import TappedNetwork
from mattekd.distill.taps import TapReader
from mattekd.engine import Engine
from mattekd.errors import MattekdError, blaming
from mattekd.model.parts import Call, Mode, Tappable
from mattekd.paths import user_path
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.runs import RUN_FILE
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.passes import Pass, Slots
from mattekd.training.passes.sets import SetFinder, Sets
from mattekd.training.setup.networks import load_extras
from mattekd.training.tasks.base import Losses, StepInfo, Task, Trainable
from mattekd.training.teachers import Teachers

log = logging.getLogger(__name__)


class CodebookPass(Pass):
    family = "codebook"

    @classmethod
    def open_sets(cls, finder: SetFinder, opened: Sets) -> Sets:
        if finder.settings.unlabeled is not None:
            return {"codebook": finder.unlabeled(labelled=False)}
        return {"codebook": finder.matting_set(frames=1)}

    @classmethod
    def slots(cls, settings: Settings, batch_size: int, sets: Sets) -> Slots:
        return [[cls("codebook", batch_size, 1, Call(Mode.MATTING))]]


class CodebookTask(Task):
    families = (CodebookPass,)
    has_network = False
    shaping_settings = ("codebook_size", "codebook_tap", "codebook_cell")
    how_to_start_anew = "Give --codebook another file to train a new one"

    def __init__(
        self,
        settings: Settings,
        passes: Sequence[Pass],
        teachers: Mapping[str, Tappable],
        resumed: Checkpoint | None,
        extras: Mapping[str, Tensor] | None,
    ) -> None:
        super().__init__(settings, passes, teachers, resumed, extras)
        (teacher,) = teachers.values()
        self._reader = TapReader(teacher)
        with blaming("--codebook-tap: "):
            channels = TappedNetwork(teacher).channels(settings.codebook_tap, "teacher")
        self.codebook = Codebook(settings.codebook_size, channels)
        load_extras(self, extras)

    @classmethod
    def is_done(cls, settings: Settings, cluster: Cluster) -> bool:
        """Return whether any node has the file. If so, all are given it."""
        path = user_path(settings.codebook)
        with cluster.together("reading --codebook"):
            own = read_codebook(path) if cluster.leads_node and path.exists() else None
        holders = cluster.gather(own is not None)
        if not any(holders):
            return False
        vectors = cluster.broadcast(own, holders.index(True))
        assert vectors is not None
        if len(vectors) != settings.codebook_size and not settings.accept_changes:
            raise MattekdError(
                f"{path} has {len(vectors)} vectors, not --codebook-size {settings.codebook_size}. "
                f"{cls.how_to_start_anew}, or keep it with --accept-changes."
            )
        with cluster.together("writing --codebook"):
            if cluster.leads_node and own is None:
                write_codebook(path, vectors)
        log.info("%s exists, so it is not trained again.", settings.codebook)
        return True

    @classmethod
    def result_file(cls, settings: Settings, epoch: int) -> Path:
        return settings.codebook

    @classmethod
    def record_file(cls, settings: Settings) -> Path:
        return settings.codebook.with_suffix(f".{RUN_FILE}")

    @classmethod
    def check(cls, settings: Settings, teachers: Collection[str], resuming: bool) -> None:
        if len(teachers) > 1:
            raise MattekdError(f"A codebook has one teacher, not {' and '.join(teachers)}.")

    def trainables(self) -> Iterator[Trainable]:
        rate = self.settings.learning_rate_codebook * dist.get_world_size()
        yield Trainable(self.codebook.vectors, "codebook", rate, ["codebook"])

    def forward(self, maps: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        return self.codebook(maps, self.settings.codebook_cell, seed)

    def losses(
        self, engine: Engine, teachers: Teachers, current: Pass, batch: Batch, step: StepInfo
    ) -> Losses:
        tap, src = self.settings.codebook_tap, current.source(batch)
        with self._reader.reading([tap], src.shape[:2]):
            teachers.teach(dict.fromkeys(teachers.engines, self._reader), src, current.call, None)
        if tap not in (features := self._reader.features()):
            raise MattekdError(f"--codebook-tap: {tap} does not run in matting.")
        score, concepts = engine(features[tap][:, 0], step.iteration)
        scalars = {current.tag("total"): -score, current.tag("modularity"): score}
        images = {}
        if step.pictured:
            colours = F.interpolate(colour_concepts(concepts), src.shape[-2:])[:, None]
            images = {current.tag("true_src"): src, current.tag("concepts"): colours}
        return Losses(-score, scalars, images)

    def finish(self, engine: Engine, cluster: Cluster) -> None:
        path = self.settings.codebook
        vectors = engine.output_weights()["codebook.vectors"]
        with cluster.together("writing --codebook"):
            if cluster.leads_node:
                write_codebook(path, vectors)
        log.info("The codebook is in %s.", path)
