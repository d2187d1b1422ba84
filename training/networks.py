"""Building the student and the teacher from a run's settings."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from mattekd.distill.loss import LayerLoss
from mattekd.distill.pairs import find_pairs
from mattekd.errors import MattekdError
from mattekd.model import MattingNetwork, load_network
from mattekd.model.pretrained import IMAGENET, RVM_MOBILENETV3, load_backbone
from mattekd.model.weights import variant_of
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import load_strictly, read_adapters, read_weights
from mattekd.training.settings import Settings
from mattekd.training.student import Student

log = logging.getLogger(__name__)

_OFFLINE = "Run `mattekd fetch` where there is a network, or give"


def download_weights(settings: Settings, resumed: bool) -> None:
    """Fetch the published files that the run needs into this node's cache."""
    fresh = not resumed and settings.checkpoint is None
    if fresh and _backbone_weights(settings) == "imagenet" and settings.model_variant in IMAGENET:
        with _blaming("", f" {_OFFLINE} --backbone-weights FILE or --backbone-weights none."):
            IMAGENET[settings.model_variant].fetch()
    if settings.distill and settings.teacher_checkpoint is None:
        with _blaming("", f" {_OFFLINE} --teacher-checkpoint FILE."):
            RVM_MOBILENETV3.fetch()


def load_teacher(settings: Settings) -> MattingNetwork | None:
    if not settings.distill:
        return None
    if settings.teacher_checkpoint is None:
        log.info("The teacher is the published RVM MobileNetV3 (%s).", RVM_MOBILENETV3.licence)
    with _blaming("--teacher-checkpoint: "):
        return load_network(Path(settings.teacher_checkpoint or RVM_MOBILENETV3.path).expanduser())


def build_student(
    settings: Settings, seed: int, teacher: MattingNetwork | None, resumed: Checkpoint | None
) -> Student:
    """Return the student with the weights that training starts from."""
    torch.manual_seed(seed % 2**63)
    network = MattingNetwork(settings.model_variant)
    layer_loss = None if teacher is None else LayerLoss(find_pairs(network, teacher))
    if resumed is not None:
        _load(network, resumed.weights, "--resume: the checkpoint")
        _load_adapters(layer_loss, resumed.adapters)
    elif settings.checkpoint is not None:
        path = Path(settings.checkpoint).expanduser()
        with _blaming("--checkpoint: "):
            _load(network, read_weights(path), str(path))
            _load_adapters(layer_loss, read_adapters(path))
    elif (source := _backbone_weights(settings)) != "none":
        with _blaming("--backbone-weights: "):
            file = None if source == "imagenet" else Path(source).expanduser()
            load_backbone(network.backbone, network.variant, file)
    elif settings.backbone_weights is None:
        log.warning(
            "The binary backbone starts from random weights, since no hub has ImageNet ones. "
            "If you have BiMatting's, give --backbone-weights FILE."
        )
    return Student(network, layer_loss)


def _backbone_weights(settings: Settings) -> str:
    default = "imagenet" if settings.model_variant in IMAGENET else "none"
    return settings.backbone_weights or default


def _load(network: MattingNetwork, weights: Mapping[str, Tensor], source: str) -> None:
    other = variant_of(weights)
    hint = f": it holds a {other}" if other not in (None, network.variant) else ""
    load_strictly(
        network, weights, f"{source} does not fit --model-variant {network.variant}{hint}"
    )


def _load_adapters(layer_loss: LayerLoss | None, saved: Mapping[str, Tensor]) -> None:
    if layer_loss is None or not layer_loss.adapters:
        return
    own = layer_loss.state_dict()
    fitting = {k: v for k, v in saved.items() if k in own and own[k].shape == v.shape}
    layer_loss.load_state_dict(own | fitting)
    if len(fitting) < len(own):
        log.warning(
            "%d of %d adapters start afresh: they were not saved with these weights and teacher.",
            len(own) - len(fitting),
            len(own),
        )


@contextmanager
def _blaming(before: str, after: str = "") -> Iterator[None]:
    try:
        yield
    except MattekdError as error:
        raise MattekdError(f"{before}{error}{after}") from error
