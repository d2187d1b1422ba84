"""Building the student from a run's settings."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mattekd.config.settings import Settings, flag
from mattekd.errors import MattekdError, blaming
from mattekd.model import MattingNetwork, description
from mattekd.model.architectures import DEFAULT_VARIANT, architecture_of
from mattekd.model.architectures.base import LEAN_SUFFIX, backbone_widths
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.description import description_of
from mattekd.model.network import Network
from mattekd.model.parts import matches
from mattekd.model.plugged import build_network
from mattekd.model.pretrained import OFFLINE_ADVICE, RVM_MOBILENETV3
from mattekd.model.weights import load_pruned, read_network
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import TEACHER, load_strictly, read_adapters

log = logging.getLogger(__name__)

_PUBLISHED = "published"
_NEED_OUR_LAYERS = ("widths", "inherit", "backbone_weights", "auxiliary_weights")


def resolve_network(settings: Settings, resumed: Checkpoint | None) -> Settings:
    """Check the variant and the widths, and fill them in from weights that describe themselves."""
    weights = resumed.weights if resumed else {}
    if not weights and isinstance(settings.checkpoint, Path):
        with blaming("--checkpoint: "):
            weights = read_network(settings.checkpoint)
    variant, widths = settings.model_variant, settings.widths or {}
    quantize: Any = settings.quantize
    if saved := description_of(weights):
        if description.KEY in weights and variant == DEFAULT_VARIANT != saved.variant:
            log.info("The checkpoint holds a %s, so that is the variant.", saved.variant)
            variant = saved.variant
        if variant == saved.variant:
            widths, quantize = saved.widths | widths, quantize or saved.quantize
    with blaming("--model-variant: "):
        architecture = architecture_of(variant)
    for name in _NEED_OUR_LAYERS if architecture.is_whole else ():
        if getattr(settings, name) not in (None, False, "none"):
            raise MattekdError(
                f"{flag(name)} is for our decoder, and '{variant}' is a whole network."
            )
    with blaming("--widths: "):
        widths, defaults = architecture.all_widths(widths), architecture.all_widths({})
    changed = {layer: width for layer, width in widths.items() if width != defaults.get(layer)}
    return replace(settings, model_variant=variant, widths=changed or None, quantize=quantize)


def refiner_rate(settings: Settings) -> float:
    """Unless told otherwise, a refiner that runs is trained as the decoder is."""
    if settings.learning_rate_refiner is not None:
        return settings.learning_rate_refiner
    return settings.learning_rate_decoder if _refines(settings) else 0


def download_start(settings: Settings) -> None:
    """Fetch the published weights that a fresh run starts from into this node's cache."""
    download = architecture_of(settings.model_variant).download
    if settings.checkpoint == _PUBLISHED:
        with blaming("", f" {OFFLINE_ADVICE} --checkpoint FILE."):
            RVM_MOBILENETV3.fetch()
    elif settings.checkpoint is None and download and backbone_start(settings) == "imagenet":
        with blaming("", f" {OFFLINE_ADVICE} --backbone-weights FILE or --backbone-weights none."):
            download()


def start_network(settings: Settings, resumed: Checkpoint | None, frozen: bool = False) -> Network:
    """Return the student with the weights that training starts from."""
    network = build_network(settings.model_variant, settings.widths, settings.frame_size)
    if resumed is not None:
        _load(network, resumed.weights, "--resume: the checkpoint", twins_fit=False)
    elif (path := _checkpoint(settings)) is not None:
        with blaming("--checkpoint: "):
            _load(network, read_network(path), str(path), twins_fit=True)
    elif not isinstance(network, MattingNetwork):
        pass  # A user's module loads its own first weights.
    elif (source := backbone_start(settings)) != "none":
        with blaming("--backbone-weights: "):
            file = None if source == "imagenet" else source
            network.backbone.load_pretrained(network.variant.removesuffix(LEAN_SUFFIX), file)
    elif settings.backbone_weights is None and not settings.foundation_teacher:
        log.warning(
            "The backbone starts from random weights, since no hub has ImageNet ones that fit it. "
            "Pre-train it with recipes/pretrain.yaml, or give a classifier as --backbone-weights."
        )
    with blaming("--quantize: "):
        network.round(settings.quantize)
    _freeze(network, settings.freeze or ())
    learns = refiner_rate(settings) and any(p.requires_grad for p in network.refiner.parameters())
    stays = _refines(settings) and (frozen or not learns)
    if stays and isinstance(deep := network.refiner, DeepGuidedFilter) and deep.is_untrained():
        # The network will be run with the plain filter, so it learns with that. The keys stay.
        network.refiner = FastGuidedFilter()
        for name, layer in deep.named_children():
            network.refiner.add_module(name, layer)
    return network


def saved_extras(
    settings: Settings, resumed: Checkpoint | None, checksums: Mapping[str, str]
) -> dict[str, Tensor] | None:
    """Return what was saved beside the weights that the run starts from, if it starts from any.

    What --checkpoint had fitted to a teacher that is not among the `checksums` is left out.
    """
    if resumed is not None:
        return resumed.adapters
    if (path := _checkpoint(settings)) is None:
        return None
    with blaming("--checkpoint: "):
        return read_adapters(path, [v for k, v in checksums.items() if k.startswith(TEACHER)])


def load_extras(task: nn.Module, saved: Mapping[str, Tensor] | None) -> int:
    """Load what was trained beside the network. Return how many tensors were not saved with it."""
    if saved is None:
        return 0
    own = split_weights(task.state_dict())[1]
    fitting = {k: v for k, v in saved.items() if k in own and own[k].shape == v.shape}
    task.load_state_dict(fitting, strict=False)
    return len(own) - len(fitting)


def split_weights(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split a task's state dict into the network's, and the rest under their full names."""
    network = {k.removeprefix("network."): v for k, v in state.items() if k.startswith("network.")}
    return network, {key: v for key, v in state.items() if not key.startswith("network.")}


def _freeze(network: Network, patterns: Sequence[str]) -> None:
    """A pattern names parameters, or layers with all that is in them."""
    parameters = dict(network.root.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        names = [n for n in parameters if matches(n, pattern) or matches(n, f"{pattern}.**")]
        if not names:
            raise MattekdError(
                f"--freeze: '{pattern}' matches no parameter of {network.variant}, and no layer "
                "that has any. `mattekd taps` lists the layers."
            )
        for name in names:
            parameters[name].requires_grad_(False)


def _refines(settings: Settings) -> bool:
    shrinks = settings.low_ratio < 1 or settings.train_hr
    return shrinks or architecture_of(settings.model_variant).lean


def _checkpoint(settings: Settings) -> Path | None:
    given = settings.checkpoint
    return RVM_MOBILENETV3.path if isinstance(given, str) else given


def backbone_start(settings: Settings) -> str | Path:
    resized = backbone_widths(settings.widths or {})
    published = architecture_of(settings.model_variant).download and not resized
    return settings.backbone_weights or (
        "imagenet" if published and not settings.inherit else "none"
    )


def _load(network: Network, weights: Mapping[str, Tensor], source: str, twins_fit: bool) -> None:
    saved = description_of(weights)
    complaint = f"{source} does not fit --model-variant {network.variant}"
    if saved is not None and saved.variant != network.variant:
        complaint += f": it holds a {saved.variant}"
        twins = all(architecture_of(name).binary for name in (saved.variant, network.variant))
        if twins and not twins_fit:
            raise MattekdError(f"{complaint}.")
    elif saved is not None:
        complaint += " at these --widths"
    network.frame_size = network.frame_size or (saved.frame_size if saved else None)
    layers = {key: value for key, value in weights.items() if key not in ("bits", description.KEY)}
    if description.KEY not in weights:
        layers = network.with_own_keys(layers)
    is_same = (
        saved
        and saved.variant == network.variant
        and architecture_of(saved.variant).all_widths(saved.widths) == network.widths
    )
    (load_pruned if is_same else load_strictly)(network, layers | network.markers(), complaint)
