"""A run's teachers: which they are, what they teach by default, and their engines."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from mattekd.config.ds_config import EngineConfig
from mattekd.config.recipes import read_recipe, shipped
from mattekd.config.settings import Settings
from mattekd.config.terms import TermSpec, parse_terms
from mattekd.distill.taps import Features
from mattekd.distill.teachers.foundation import Foundation, fetch_foundation, is_foundation
from mattekd.distill.teachers.frozen import Teacher
from mattekd.errors import MattekdError, blaming
from mattekd.model import MattingNetwork, load_network
from mattekd.model.parts import Call, Mode
from mattekd.model.pretrained import OFFLINE_ADVICE, RVM_MOBILENETV3
from mattekd.training.batchnorm import BatchNormPolicy, convert_batchnorm
from mattekd.training.engine import frozen_engine

log = logging.getLogger(__name__)


class TeacherSource(NamedTuple):
    setting: str
    location: str | None
    """None is the published RVM."""
    is_foundation: bool = False

    def fetch(self) -> Path:
        """Return where it lies on this node, after downloading it if need be."""
        if self.location is None:
            with blaming("", f" {OFFLINE_ADVICE} --teacher-checkpoint FILE."):
                return RVM_MOBILENETV3.fetch()
        if self.is_foundation:
            with blaming(f"{self.setting}: ", f" {OFFLINE_ADVICE} a folder."):
                return fetch_foundation(self.location)
        return Path(self.location).expanduser()

    def load(self) -> nn.Module:
        if self.location is None:
            log.info("The teacher is the published RVM MobileNetV3 (%s).", RVM_MOBILENETV3.licence)
        path = self.fetch()
        with blaming(f"{self.setting}: "):
            return Foundation(path) if self.is_foundation else load_network(path)


def teacher_sources(settings: Settings) -> dict[str, TeacherSource]:
    """Return the teachers by name. A term that names none learns from the first."""
    if not settings.needs_teacher:
        return {}
    sources = {}
    if settings.foundation_teacher:
        sources["foundation"] = TeacherSource(
            "--foundation-teacher", settings.foundation_teacher, True
        )
    for name, path in (settings.extra_teachers or {}).items():
        foundation = is_foundation(Path(path).expanduser())
        sources[name] = TeacherSource(f"extra_teachers: {name}", path, foundation)
    named = any(term.teacher == "matting" for term in parse_terms(settings.distill_terms or {}))
    if settings.teacher_checkpoint or named or not sources:
        matting = TeacherSource("--teacher-checkpoint", settings.teacher_checkpoint)
        sources = {"matting": matting, **sources}
    if settings.trains_codebook and len(sources) > 1:
        raise MattekdError(f"A codebook has one teacher, not {' and '.join(sources)}.")
    return sources


def terms_of(settings: Settings) -> list[TermSpec]:
    """Return the recipe's terms or, with none, the shipped ones for each teacher."""
    if settings.distill_terms is not None:
        return parse_terms(settings.distill_terms)
    terms = []
    for teacher, source in teacher_sources(settings).items():
        kind = "foundation" if source.is_foundation else "matting"
        recipe = read_recipe(shipped(f"recipes/distill/{kind}.yaml"))
        suffix = "" if teacher == kind else f"_{teacher}"
        for term in parse_terms(recipe["distill_terms"]):
            terms.append(replace(term, name=term.name + suffix, teacher=teacher))
    return terms


class Teachers:
    """Each teacher in a DeepSpeed engine of its own."""

    def __init__(self, networks: Mapping[str, nn.Module], config: EngineConfig) -> None:
        self.engines = {}
        for name, network in networks.items():
            convert_batchnorm(network, BatchNormPolicy())
            self.engines[name] = frozen_engine(Teacher(network), config)
        matting = (name for name, n in networks.items() if isinstance(n, MattingNetwork))
        self.labeller = next(matting, None)
        """The one whose mattes are the labels of unlabelled footage."""

    def read(
        self, src: Tensor, call: Call, taps: Mapping[str, Collection[str]]
    ) -> dict[str, Features]:
        """Run the teachers that have taps to be read."""
        return {name: self.engines[name](src, call, own) for name, own in taps.items()}

    def label(self, src: Tensor) -> Tensor:
        """Return foreground‖alpha."""
        assert self.labeller is not None
        return self.engines[self.labeller](src, Call(Mode.MATTING), ["rgba"])["rgba"]

    def close(self) -> None:
        for engine in self.engines.values():
            engine.destroy()
