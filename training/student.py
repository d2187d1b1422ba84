"""The module that the engine trains: the network, and whatever learns beside it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from mattekd.distill.codebook import Codebook
from mattekd.distill.distiller import Distiller, Link
from mattekd.distill.taps import Features, read_taps
from mattekd.model import MattingNetwork, Prediction
from mattekd.model.parts import PARTS, Call, part_of
from mattekd.training.engine import ParameterGroup
from mattekd.training.passes import Pass
from mattekd.training.settings import Settings


class Lesson(NamedTuple):
    """What the teachers make of one batch of a pass."""

    pass_name: str
    teachers: Mapping[str, Features]
    matte: Tensor | None


class Answer(NamedTuple):
    prediction: Prediction
    features: Features
    losses: dict[Link, Tensor]


class Student(nn.Module):
    """Adapters are in here because DeepSpeed synchronises only what its engine wraps."""

    def __init__(self, network: MattingNetwork) -> None:
        super().__init__()
        self.network = network
        self.distiller: Distiller | None = None
        self.codebook: Codebook | None = None

    def links_in(self, pass_name: str) -> list[Link]:
        return [] if self.distiller is None else self.distiller.links_in(pass_name)

    def forward(self, method: str, *arguments: object) -> object:
        """Call a method by name, since an engine calls nothing but `forward`."""
        return getattr(self, method)(*arguments)

    def answer(self, src: Tensor, call: Call, lesson: Lesson | None = None) -> Answer:
        links = self.links_in(lesson.pass_name) if lesson else []
        taps = dict.fromkeys(link.pair.student for link in links)
        prediction, features = read_taps(self.network, src, call, taps)
        if self.distiller is None or lesson is None:
            return Answer(prediction, features, {})
        losses = self.distiller(lesson.pass_name, features, lesson.teachers, lesson.matte)
        return Answer(prediction, features, losses)

    def cluster(self, maps: Tensor, cell: int, seed: int) -> tuple[Tensor, Tensor]:
        assert self.codebook is not None
        return self.codebook(maps, cell, seed)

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
        rates = dict.fromkeys(PARTS, settings.learning_rate_decoder) | {
            "backbone": settings.learning_rate_backbone,
            "aspp": settings.learning_rate_aspp,
            "refiner": settings.learning_rate_refiner,
        }
        for path, parameter in self.network.named_parameters():
            part = part_of(path)
            used_in = frozenset(each.name for each in passes if each.call.mode in PARTS[part])
            yield part, rates[part], used_in, parameter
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
