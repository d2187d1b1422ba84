"""A run's teachers: which they are, what they teach by default, and their engines."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mattekd.config.ds_config import EngineConfig
from mattekd.config.recipes import read_recipe, shipped
from mattekd.config.sections import flag
from mattekd.config.sections.distillation import PICTURE_TEACHER_SETTINGS, DistillationSettings
from mattekd.config.settings import Settings
from mattekd.config.terms import TermSpec, parse_terms
from mattekd.distill.taps import TapReader
from mattekd.distill.teachers.failures import Failures
from mattekd.distill.teachers.frozen import Teacher
from mattekd.distill.teachers.kinds import TEACHER_KINDS, TeacherKind, kind_of_teacher
from mattekd.distill.teachers.onnx import PictureTeacher
from mattekd.distill.teachers.opaque import OpaqueTeacher
from mattekd.distill.teachers.plugged import TEACHERS
from mattekd.errors import blaming, require
from mattekd.model import MattingNetwork
from mattekd.model.architectures import architecture_of
from mattekd.model.parts import Call, Mode, Prediction, Tappable
from mattekd.model.pretrained import OFFLINE_ADVICE, RVM_MOBILENETV3
from mattekd.registry import code_of
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.digests import digest_of_file, digest_of_text
from mattekd.training.stopwatch import Stopwatch
from mattekd.training.streams import States, carrying_on, remember

log = logging.getLogger(__name__)

DEFAULT_TERMS = "the default of --distill-terms"
"""Their name in a run's `made_from`."""


class TeacherSource(NamedTuple):
    setting: str
    location: str | Path | None
    """None is the published RVM."""
    kind_name: str = "matting"

    @property
    def kind(self) -> TeacherKind:
        return TEACHER_KINDS[self.kind_name]

    @property
    def title(self) -> str:
        return f"The teacher {self.location or 'RVM MobileNetV3'}"

    def fetch(self) -> Path:
        """Return where it lies on this node, after downloading it if need be."""
        if self.location is None:
            with blaming("", f" {OFFLINE_ADVICE} --teacher-checkpoint FILE."):
                return RVM_MOBILENETV3.fetch()
        with blaming(f"{self.setting}: ", f" {OFFLINE_ADVICE} a folder."):
            return self.kind.fetch(str(self.location))

    def files(self) -> list[str]:
        """Return checksums of what makes the teacher beside its state dict: a graph, or code."""
        if self.kind_name == "onnx":
            path = self.fetch()
            graph = require("onnx", "onnx").load(path, load_external_data=False).graph
            entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
            beside = sorted({entry.value for entry in entries if entry.key == "location"})
            return [digest_of_file(path.parent / name) for name in (path.name, *beside)]
        if self.kind_name != "plugin":
            return []
        build = TEACHERS[str(self.location)]
        if (module := inspect.getmodule(build)) and module.__name__ != "__main__":
            return [code_of(module)]
        try:  # Not the whole script, which also holds the run's settings.
            return [digest_of_text(inspect.getsource(build))]
        except (OSError, TypeError):
            return []

    def load(self, settings: DistillationSettings, device: torch.device) -> Tappable:
        if self.location is None:
            log.info("The teacher is the published RVM MobileNetV3 (%s).", RVM_MOBILENETV3.licence)
        path = self.fetch()
        with blaming(f"{self.setting}: "):
            return self.kind.load(path, settings, device)


def teacher_sources(settings: Settings) -> dict[str, TeacherSource]:
    """Return the teachers by name. A term that names none learns from the first."""
    if not settings.needs_teacher:
        return {}
    sources = {}
    if settings.foundation_teacher:
        sources["foundation"] = TeacherSource(
            "--foundation-teacher", settings.foundation_teacher, "foundation"
        )
    for name, path in (settings.extra_teachers or {}).items():
        sources[name] = TeacherSource(f"extra_teachers: {name}", path, kind_of_teacher(path))
    named = any(term.teacher == "matting" for term in parse_terms(settings.distill_terms or {}))
    if settings.teacher_checkpoint or named or not sources:
        given = settings.teacher_checkpoint
        kind = kind_of_teacher(given) if given else "matting"
        kind = kind if TEACHER_KINDS[kind].can_label else "matting"
        sources = {"matting": TeacherSource("--teacher-checkpoint", given, kind), **sources}
    return sources


def load_teachers(
    sources: Mapping[str, TeacherSource], settings: Settings, device: torch.device
) -> dict[str, Tappable]:
    networks = {name: source.load(settings, device) for name, source in sources.items()}
    unused: list[str] = []
    if not any(isinstance(each, PictureTeacher) for each in networks.values()):
        unused += PICTURE_TEACHER_SETTINGS
    if all(isinstance(each, OpaqueTeacher) for each in networks.values()):
        unused.append("teacher_deepspeed_config")
    for name in unused:
        if getattr(settings, name):
            log.warning("%s is not used: it is for another kind of teacher.", flag(name))
    return networks


def labeller_of(sources: Mapping[str, TeacherSource]) -> str | None:
    """Return the teacher whose mattes are the labels of unlabelled footage."""
    return next((name for name, source in sources.items() if source.kind.can_label), None)


def terms_of(
    settings: Settings, teachers: Mapping[str, Tappable], resumed: Checkpoint | None
) -> list[TermSpec]:
    """Return the recipe's terms or, with none, the shipped ones for each teacher."""
    if settings.distill_terms is not None:
        return parse_terms(settings.distill_terms)
    stored = resumed.state.get("settings", {}) if resumed else {}
    if resumed and stored.get("distill") and stored.get("distill_terms") is None:
        # A run that began when a plugin's teacher gave only mattes keeps those terms.
        earlier = _default_terms(settings, teachers, for_plugins="outputs")
        record = resumed.state.get("made_from", {}).get(DEFAULT_TERMS)
        if record is None or record["checksum"] == checksum_of_terms(earlier):
            return earlier
    return _default_terms(settings, teachers)


def checksum_of_terms(terms: list[TermSpec]) -> str:
    return digest_of_text(*(vars(term) | {"passes": sorted(term.passes or ())} for term in terms))


def _default_terms(
    settings: Settings, teachers: Mapping[str, Tappable], for_plugins: str = "any"
) -> list[TermSpec]:
    terms = []
    for teacher, source in teacher_sources(settings).items():
        by_kind = {"foundation": "foundation", "onnx": "outputs", "plugin": for_plugins}
        is_whole = architecture_of(settings.model_variant).is_whole
        are_ours = isinstance(teachers[teacher], MattingNetwork) and not is_whole
        name = by_kind.get(source.kind_name, "matting" if are_ours else "any")
        suffix = "" if teacher in ("matting", "foundation") else f"_{teacher}"
        for term in parse_terms(
            read_recipe(shipped(f"recipes/distill/{name}.yaml"))["distill_terms"]
        ):
            terms.append(replace(term, name=term.name + suffix, teacher=teacher))
    return terms


class Teachers:
    """Runs the teachers' engines, with their states carried and their failures noted."""

    def __init__(
        self,
        engines: Mapping[str, Any],
        sources: Mapping[str, TeacherSource],
        config: EngineConfig,
        stopwatch: Stopwatch,
    ) -> None:
        self.engines, self.sources, self.config, self._timing = engines, sources, config, stopwatch
        self.in_deepspeed = [name for name, x in engines.items() if not isinstance(x, Teacher)]
        self.failures = Failures()
        """Those of the batch at hand. What a teacher gives for such a clip is all zeros."""

    def teach(
        self, readers: Mapping[str, TapReader], src: Tensor, call: Call, states: States | None
    ) -> None:
        """Run the teachers whose taps are being read, each as far as its last tap."""
        for name, reader in readers.items():
            if reader.taps:
                short = call._replace(last_stage=self.engines[name].network.last_stage(reader.taps))
                self._run(name, src, short, states, f"teacher-{name}", reader)

    def predict(self, name: str, src: Tensor, call: Call) -> Prediction:
        """Run a teacher whole and not compiled, for something that is only looked at."""
        return self.engines[name](src, call, compiled=False)

    def label(self, src: Tensor, states: States | None = None, role: str = "label") -> Tensor:
        """Return foreground‖alpha."""
        name = labeller_of(self.sources)
        assert name is not None
        prediction = self._run(name, src, Call(Mode.MATTING), states, role)
        return torch.cat([prediction.fgr, prediction.pha], dim=2)

    def runs_in_fp16(self, name: str) -> bool:
        return "fp16" in self.config.precision and name in self.in_deepspeed

    def close(self) -> None:
        for name in self.in_deepspeed:
            self.engines[name].destroy()

    def _run(
        self,
        name: str,
        src: Tensor,
        call: Call,
        states: States | None,
        role: str,
        reader: TapReader | None = None,
    ) -> Prediction:
        with self._timing("teacher"):
            rec, *images = prediction = self.engines[name](src, carrying_on(call, states, role))
            features = reader.features().values() if reader else ()
            if outputs := [*features, *(x for x in images if x is not None), *rec]:
                self.failures.screen(name, outputs)
        remember(prediction, states, role)
        return prediction
