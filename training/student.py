"""The module that the engine trains: the network and, when distilling, the adapters."""

from collections.abc import Mapping

from torch import Tensor, nn

from mattekd.distill.hooks import Outputs, collect
from mattekd.distill.loss import LayerLoss
from mattekd.model import MattingNetwork, Prediction
from mattekd.model.parts import PARTS, Mode, part_of
from mattekd.training.engine import ParameterGroup
from mattekd.training.settings import Settings


class Student(nn.Module):
    """Adapters are in here because DeepSpeed synchronises only what its engine wraps."""

    def __init__(self, network: MattingNetwork, layer_loss: LayerLoss | None) -> None:
        super().__init__()
        self.network, self.layer_loss = network, layer_loss

    def forward(
        self,
        src: Tensor,
        downsample_ratio: float,
        segmentation_pass: bool,
        targets: Outputs | None = None,
    ) -> tuple[Prediction, dict[str, Tensor]]:
        """Return the prediction and, given the teacher's outputs, each pair's loss."""
        options = (None,) * 4, downsample_ratio, segmentation_pass
        if self.layer_loss is None or targets is None:
            return self.network.predict(src, *options), {}
        mode = Mode.of(downsample_ratio, segmentation_pass)
        with collect(self.network, [p.student for p in self.layer_loss.pairs_in(mode)]) as outputs:
            prediction = self.network.predict(src, *options)
        return prediction, self.layer_loss(outputs, targets, mode, len(src))

    def groups(self, settings: Settings) -> dict[str, tuple[ParameterGroup, frozenset[Mode]]]:
        """Return the groups whose rate is above 0, each with the kinds of call that train it."""
        rates = dict.fromkeys(PARTS, settings.learning_rate_decoder) | {
            "backbone": settings.learning_rate_backbone,
            "aspp": settings.learning_rate_aspp,
            "refiner": settings.learning_rate_refiner,
        }
        names = {parameter: name for name, parameter in self.named_parameters()}
        groups: dict[str, tuple[ParameterGroup, frozenset[Mode]]] = {}

        def add(group: str, rate: float, modes: frozenset[Mode], parameter: nn.Parameter) -> None:
            if rate > 0 and parameter.requires_grad:
                members, _ = groups.setdefault(group, (ParameterGroup(group, rate, {}), modes))
                members.parameters[names[parameter]] = parameter

        for path, parameter in self.network.named_parameters():
            part = part_of(path)
            add(part, rates[part], PARTS[part], parameter)
        if self.layer_loss is not None:
            for pair in self.layer_loss.pairs:
                part = part_of(pair.student)
                group = "adapters" if PARTS[part] == frozenset(Mode) else f"{part}_adapters"
                for parameter in self.layer_loss.adapter(pair).parameters():
                    add(group, settings.learning_rate_adapters, PARTS[part], parameter)
        return groups


def split_weights(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split a Student's state dict into the network's and the adapters'."""
    network, adapters = (
        {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        for prefix in ("network.", "layer_loss.")
    )
    return network, adapters
