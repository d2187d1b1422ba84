"""Building the network that a weights file belongs to."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from mattekd.errors import MattekdError, blaming, listing
from mattekd.model.architectures import ARCHITECTURES, architecture_of
from mattekd.model.architectures.base import set_widths
from mattekd.model.blocks.refiners import FastGuidedFilter
from mattekd.model.description import KEY, description_of
from mattekd.model.network import Network
from mattekd.model.plugged import build_network
from mattekd.storage.weights import load_strictly, read_weights, without_wrappers


def load_network(path: str | PathLike[str], *, key_prefix: str | None = None) -> Network:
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
    with blaming(f"{path}: "):
        network = build_network(*described)
    if not any(key.startswith("refiner.") for key in weights):
        network.refiner = FastGuidedFilter()
    load_pruned(network, weights | network.markers(), f"{path} does not fit {network.variant}")
    return network.eval()


@torch.no_grad()
def load_pruned(network: Network, weights: Mapping[str, Tensor], complaint: str) -> None:
    """Load strictly. A published variant may have lost channels where it has no named width."""
    try:
        load_strictly(network, weights, complaint)
    except MattekdError as misfit:
        if not architecture_of(network.variant).width_layers:
            raise
        try:
            for path, layer in network.named_modules():
                if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                    outputs, *inputs = weights[f"{path}.weight"].shape
                    is_dense = getattr(layer, "groups", None) == 1
                    set_widths(layer, inputs[0] if is_dense else outputs, outputs)
            network.load_state_dict(weights)
            for segmenting in (False, True):  # Do the layers still fit each other?
                network.eval().predict(torch.zeros(1, 3, 64, 64), (), 0.5, segmenting)
        except (LookupError, RuntimeError, ValueError):
            raise misfit from None
        network.train().has_other_widths = True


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
    elif prefixes in ([], [""]) or (KEY in weights and "" not in prefixes):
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
