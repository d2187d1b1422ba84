"""Building the network that a weights file belongs to."""

from os import PathLike
from pathlib import Path

from mattekd.errors import MattekdError, blaming, listing
from mattekd.model.architectures import ARCHITECTURES
from mattekd.model.description import description_of
from mattekd.model.network import MattingNetwork
from mattekd.storage.weights import load_strictly, read_weights


def load_network(path: str | PathLike[str]) -> MattingNetwork:
    """Return the network stored in a weights file or an engine checkpoint, in eval mode."""
    weights = read_weights(Path(path))
    with blaming(f"{path}: "):
        described = description_of(weights)
    if described is None:
        raise MattekdError(
            f"{path} holds none of the networks {', '.join(ARCHITECTURES)}. "
            f"Its keys are {listing(weights, limit=4)}."
        )
    variant, widths, frame_size = described
    deep = any(key.startswith("refiner.") for key in weights)
    refiner = "deep_guided_filter" if deep else "fast_guided_filter"
    with blaming(f"{path}: "):
        network = MattingNetwork(variant, refiner, widths=widths, frame_size=frame_size)
    load_strictly(network, weights | network.markers(), f"{path} does not fit {variant}")
    return network.eval()
