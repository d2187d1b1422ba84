"""Building the student from a run's settings."""

import logging
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from mattekd.config.settings import Settings
from mattekd.errors import MattekdError, blaming
from mattekd.model import MattingNetwork
from mattekd.model.pretrained import IMAGENET, OFFLINE_ADVICE, RVM_MOBILENETV3, load_backbone
from mattekd.model.weights import for_twin, variant_of
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import load_strictly, read_adapters, read_weights

log = logging.getLogger(__name__)

_PUBLISHED = "published"


def download_start(settings: Settings) -> None:
    """Fetch the published weights that a fresh run starts from into this node's cache."""
    if settings.checkpoint == _PUBLISHED:
        with blaming("", f" {OFFLINE_ADVICE} --checkpoint FILE."):
            RVM_MOBILENETV3.fetch()
    wanted = settings.checkpoint is None and _backbone_weights(settings) == "imagenet"
    if wanted and settings.model_variant in IMAGENET:
        with blaming("", f" {OFFLINE_ADVICE} --backbone-weights FILE or --backbone-weights none."):
            IMAGENET[settings.model_variant].fetch()


def start_network(settings: Settings, resumed: Checkpoint | None) -> MattingNetwork:
    """Return the student with the weights that training starts from."""
    network = MattingNetwork(settings.model_variant)
    if resumed is not None:
        _load(network, resumed.weights, "--resume: the checkpoint")
    elif (path := _checkpoint(settings)) is not None:
        with blaming("--checkpoint: "):
            _load(network, for_twin(read_weights(path), network), str(path))
    elif (source := _backbone_weights(settings)) != "none":
        with blaming("--backbone-weights: "):
            file = None if source == "imagenet" else Path(source).expanduser()
            load_backbone(network.backbone, network.variant, file)
    elif settings.backbone_weights is None and not settings.foundation_teacher:
        log.warning(
            "The binary backbone starts from random weights, since no hub has ImageNet ones. "
            "Pre-train it with recipes/pretrain.yaml, or give BiMatting's as --backbone-weights."
        )
    return network


def load_extras(task: nn.Module, settings: Settings, resumed: Checkpoint | None) -> int:
    """Load what was trained beside the network. Return how many tensors were not saved with it."""
    if resumed is not None:
        saved = resumed.adapters
    elif (path := _checkpoint(settings)) is not None:
        with blaming("--checkpoint: "):
            saved = read_adapters(path)
    else:
        return 0
    own = split_weights(task.state_dict())[1]
    fitting = {k: v for k, v in saved.items() if k in own and own[k].shape == v.shape}
    task.load_state_dict(fitting, strict=False)
    return len(own) - len(fitting)


def split_weights(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split a task's state dict into the network's, and the rest under their full names."""
    network = {k.removeprefix("network."): v for k, v in state.items() if k.startswith("network.")}
    return network, {key: v for key, v in state.items() if not key.startswith("network.")}


def _checkpoint(settings: Settings) -> Path | None:
    if settings.checkpoint == _PUBLISHED:
        return RVM_MOBILENETV3.path
    return None if settings.checkpoint is None else Path(settings.checkpoint).expanduser()


def _backbone_weights(settings: Settings) -> str:
    return settings.backbone_weights or (
        "imagenet" if settings.model_variant in IMAGENET else "none"
    )


def _load(network: MattingNetwork, weights: Mapping[str, Tensor], source: str) -> None:
    other = variant_of(weights)
    complaint = f"{source} does not fit --model-variant {network.variant}"
    if other not in (None, network.variant):
        complaint += f": it holds a {other}"
        if weights.keys() == network.state_dict().keys():
            raise MattekdError(f"{complaint}.")
    load_strictly(network, weights, complaint)
