"""The module that the engine trains: the network, and whatever learns beside it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mattekd.config.settings import Settings
from mattekd.distill.codebook import Codebook
from mattekd.distill.distiller import Distiller, Link
from mattekd.distill.taps import Features, read_taps, survey
from mattekd.model import MattingNetwork, Prediction
from mattekd.model.blocks.ops import resize
from mattekd.model.keyframes.carrying import Appearance, carry
from mattekd.model.keyframes.fusion import FusionNetwork
from mattekd.model.parts import PARTS, Call, Mode, part_of
from mattekd.training.engine import ParameterGroup
from mattekd.training.passes import Pass

_CUES = ("f2", "f3", "aspp")


class Lesson(NamedTuple):
    """What the teachers make of one batch of a pass."""

    pass_name: str
    teachers: Mapping[str, Features]
    matte: Tensor | None


class Answer(NamedTuple):
    prediction: Prediction
    features: Features
    losses: dict[str, Tensor]
    """By link."""
    auxiliary: dict[str, Tensor]
    """Segmentation logits at full size, by the decoder's stage."""


class Student(nn.Module):
    """Adapters are in here because DeepSpeed synchronises only what its engine wraps."""

    def __init__(self, network: MattingNetwork) -> None:
        super().__init__()
        self.network = network
        self.distiller: Distiller | None = None
        self.codebook: Codebook | None = None
        self.fusion: FusionNetwork | None = None
        self.auxiliary, self.auxiliary_weights = nn.ModuleDict(), dict[str, float]()

    def add_auxiliary_heads(self, weights: Sequence[float]) -> None:
        """Give the decoder's stages, from stride 2 on, segmentation heads for training alone."""
        taps = survey(self.network)
        for stage, weight in ((f"decode{n}", w) for n, w in enumerate(weights, 1) if w):
            self.auxiliary[stage] = nn.Conv2d(taps[f"decoder.{stage}"].shape[0], 1, 1)
            self.auxiliary_weights[stage] = weight

    def links_in(self, pass_name: str) -> list[Link]:
        return [] if self.distiller is None else self.distiller.links_in(pass_name)

    def forward(self, method: str, *arguments: object) -> object:
        """Call a method by name, since an engine calls nothing but `forward`."""
        return getattr(self, method)(*arguments)

    def answer(self, src: Tensor, call: Call, lesson: Lesson | None = None) -> Answer:
        links = self.links_in(lesson.pass_name) if lesson else []
        stages = list(self.auxiliary) if lesson and call.mode is Mode.SEGMENTATION else []
        taps = [*(link.pair.student for link in links), *(f"decoder.{stage}" for stage in stages)]
        prediction, features = read_taps(self.network, src, call, taps)
        losses, logits = {}, {}
        if self.distiller is not None and lesson is not None:
            losses = self.distiller(lesson.pass_name, features, lesson.teachers, lesson.matte)
        for stage in stages:
            small = self.auxiliary[stage](features[f"decoder.{stage}"].flatten(0, 1))
            logits[stage] = resize(small.to(src.dtype), src.shape[-2:]).unflatten(0, src.shape[:2])
        return Answer(prediction, features, losses, logits)

    def cluster(self, maps: Tensor, cell: int, seed: int) -> tuple[Tensor, Tensor]:
        assert self.codebook is not None
        return self.codebook(maps, cell, seed)

    def fuse(
        self, src: Tensor, corrected: Tensor, lost: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the alpha of all frames but the first, before and after the first's correction.

        `lost` and `kept` mark mistakes to make on purpose, beside the network's own.
        """
        assert self.fusion is not None
        clips, frames = src.shape[:2]
        with torch.no_grad():
            prediction, features = read_taps(self.network, src, Call(Mode.MATTING), _CUES)
        assert prediction.pha is not None
        old = torch.maximum(prediction.pha * (1 - lost), kept)
        carried = []
        for clip in range(clips):
            seen = Appearance.of(src[clip], old[clip], [features[tap][clip] for tap in _CUES])
            carried.append(carry(seen.at(slice(1)), corrected[clip], seen.at(slice(1, None))))
        distances = torch.arange(1, frames, device=src.device).repeat(clips) / frames
        others = (x[:, 1:].flatten(0, 1) for x in (src, old))
        change = self.fusion(*others, torch.cat(carried), distances).unflatten(0, (clips, -1))
        return old[:, 1:], old[:, 1:] + change

    def groups(
        self, settings: Settings, passes: Sequence[Pass], ranks: int
    ) -> list[tuple[ParameterGroup, frozenset[str]]]:
        """Return the groups that have a rate and a use, each with the passes that train it."""
        names = {parameter: name for name, parameter in self.named_parameters()}
        groups: dict[str, tuple[ParameterGroup, frozenset[str]]] = {}
        for group, rate, used_in, parameter in self._members(settings, passes, ranks):
            if rate > 0 and used_in and parameter.requires_grad:
                members, _ = groups.setdefault(group, (ParameterGroup(group, rate, {}), used_in))
                members.parameters[names[parameter]] = parameter
        return list(groups.values())

    def _members(
        self, settings: Settings, passes: Sequence[Pass], ranks: int
    ) -> Iterator[tuple[str, float, frozenset[str], nn.Parameter]]:
        everywhere = frozenset(each.name for each in passes)
        if self.codebook is not None:
            rate = settings.learning_rate_codebook * ranks
            yield "codebook", rate, everywhere, self.codebook.vectors
            return
        if self.fusion is not None:
            for parameter in self.fusion.parameters():
                yield "fusion", settings.learning_rate_fusion, everywhere, parameter
            return
        rates = dict.fromkeys(PARTS, settings.learning_rate_decoder) | {
            "backbone": settings.learning_rate_backbone,
            "aspp": settings.learning_rate_aspp,
            "refiner": settings.learning_rate_refiner,
        }
        for path, parameter in self.network.named_parameters():
            part = part_of(path)
            used_in = frozenset(each.name for each in passes if each.call.mode in PARTS[part])
            yield part, rates[part], used_in, parameter
        segmenting = frozenset(p.name for p in passes if p.call.mode is Mode.SEGMENTATION)
        for parameter in self.auxiliary.parameters():
            yield "auxiliary", settings.learning_rate_adapters, segmenting, parameter
        if self.distiller is not None:
            for link in self.distiller.links:
                suffix = "" if link.passes == everywhere else f"_{'+'.join(sorted(link.passes))}"
                for parameter in self.distiller.adapter(link).parameters():
                    yield (
                        f"adapters{suffix}",
                        settings.learning_rate_adapters,
                        link.passes,
                        parameter,
                    )


def split_weights(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split a Student's state dict into the network's, and the rest under their full names."""
    network = {k.removeprefix("network."): v for k, v in state.items() if k.startswith("network.")}
    return network, {key: v for key, v in state.items() if not key.startswith("network.")}
