"""Building the network that a weights file belongs to."""

from os import PathLike
from pathlib import Path

from torch import Tensor

from mattekd.errors import MattekdError, blaming, listing
from mattekd.model.architectures import ARCHITECTURES
from mattekd.model.description import description_of
from mattekd.model.network import MattingNetwork
from mattekd.storage.weights import load_strictly, read_weights, without_wrappers


def load_network(path: str | PathLike[str], *, key_prefix: str | None = None) -> MattingNetwork:
    """Return the network stored in a weights file or a checkpoint, in eval mode.

    Of several networks that were saved in one module, `key_prefix` names one, such as "student".
    """
    weights = read_network(Path(path), key_prefix)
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


def read_network(path: Path, key_prefix: str | None = None) -> dict[str, Tensor]:
    """Return one network's state dict, also from inside a module that holds more than that."""
    weights = read_weights(path)
    prefixes = sorted(_holders_of("backbone", weights) & _holders_of("project_mat", weights))
    names = listing([f"'{prefix.rstrip('.')}'" for prefix in prefixes]) or "no prefix"
    if key_prefix is not None:
        wanted = without_wrappers(f"{key_prefix.rstrip('.')}.").lstrip(".")
        inside = [prefix for prefix in prefixes if prefix.startswith(wanted)]
        if not (prefixes := [wanted] if wanted in inside else inside):
            raise MattekdError(f"{path} holds no network under '{key_prefix}'. It has {names}.")
    elif prefixes in ([], [""]):
        return weights
    if len(prefixes) > 1:
        raise MattekdError(
            f"{path} holds several networks, under {names}. "
            "Take one out with mattekd convert --key-prefix NAME."
        )
    (prefix,) = prefixes
    own = {key.removeprefix(prefix): v for key, v in weights.items() if key.startswith(prefix)}
    nested = tuple(filter(None, _holders_of("project_mat", own)))
    return {key: value for key, value in own.items() if not key.startswith(nested)}


def _holders_of(part: str, weights: dict[str, Tensor]) -> set[str]:
    """Return what stands in the keys before a submodule of this name."""
    return {key[:at] for key in weights if (at := f".{key}".find(f".{part}.")) >= 0}
