"""Building the network that a weights file belongs to."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from torch import Tensor

from mattekd.errors import MattekdError, listing
from mattekd.model.network import TWINS, MattingNetwork
from mattekd.storage.weights import load_strictly, read_weights

_TELLTALE_KEYS = {
    "mobilenetv3": "backbone.features.0.0.weight",
    "resnet50": "backbone.conv1.weight",
    "bimobilenet": "backbone.feature.0.conv1.weight",
}


def variant_of(weights: Mapping[str, Tensor]) -> str | None:
    """Recognise the variant from a state dict's keys."""
    if "bits" in weights:
        return TWINS.get(tuple(weights["bits"].flatten().tolist()))
    return next((variant for variant, key in _TELLTALE_KEYS.items() if key in weights), None)


def for_twin(weights: Mapping[str, Tensor], network: MattingNetwork) -> dict[str, Tensor]:
    """Return weights of `bimobilenet` or a twin as another of them loads them; others unchanged."""
    if not {variant_of(weights), network.variant} <= set(TWINS.values()):
        return dict(weights)
    shared = {key: value for key, value in weights.items() if key != "bits"}
    return shared | dict(network.named_buffers(recurse=False))


def load_network(path: str | PathLike[str]) -> MattingNetwork:
    """Return the network stored in a weights file or an engine checkpoint, in eval mode."""
    weights = read_weights(Path(path))
    variant = variant_of(weights)
    if variant is None:
        raise MattekdError(
            f"{path} holds none of the networks {', '.join(_TELLTALE_KEYS)}. "
            f"Its keys are {listing(weights, limit=4)}."
        )
    deep = any(key.startswith("refiner.") for key in weights)
    network = MattingNetwork(variant, "deep_guided_filter" if deep else "fast_guided_filter")
    load_strictly(network, weights, f"{path} does not fit {variant}")
    return network.eval()
