"""Building the student from a run's settings."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from mattekd.config.settings import Settings
from mattekd.distill.codebook import Codebook
from mattekd.distill.distiller import Distiller, PassShape
from mattekd.distill.pairs import Surveyed
from mattekd.errors import MattekdError, blaming
from mattekd.model import MattingNetwork
from mattekd.model.keyframes.fusion import FusionNetwork
from mattekd.model.pretrained import IMAGENET, OFFLINE_ADVICE, RVM_MOBILENETV3, load_backbone
from mattekd.model.weights import for_twin, variant_of
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import load_strictly, read_adapters, read_weights
from mattekd.training.passes import Pass
from mattekd.training.student import Student, split_weights
from mattekd.training.teachers import terms_of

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


def build_student(
    settings: Settings,
    seed: int,
    teachers: Mapping[str, nn.Module],
    passes: Sequence[Pass],
    resumed: Checkpoint | None,
) -> Student:
    """Return the student with the weights that training starts from."""
    torch.manual_seed(seed % 2**63)
    student = Student(network := MattingNetwork(settings.model_variant))
    if settings.trains_codebook:
        (teacher,) = teachers.values()
        with blaming("--codebook-tap: "):
            channels = Surveyed(teacher).tap(settings.codebook_tap, "teacher").shape[0]
        student.codebook = Codebook(settings.codebook_size, channels)
    elif settings.trains_fusion:
        student.fusion = FusionNetwork()
    elif settings.distill:
        shapes = {each.name: PassShape(each.call.mode, each.frames) for each in passes}
        student.distiller = Distiller(terms_of(settings), network, teachers, shapes)
    if settings.auxiliary_weights:
        student.add_auxiliary_heads(settings.numbers("auxiliary_weights", float))
    if resumed is not None:
        _load(network, resumed.weights, "--resume: the checkpoint")
        _load_adapters(student, resumed.adapters)
    elif settings.checkpoint is not None:
        published = settings.checkpoint == _PUBLISHED
        path = RVM_MOBILENETV3.path if published else Path(settings.checkpoint).expanduser()
        with blaming("--checkpoint: "):
            _load(network, for_twin(read_weights(path), network), str(path))
            _load_adapters(student, read_adapters(path))
    elif (source := _backbone_weights(settings)) != "none":
        with blaming("--backbone-weights: "):
            file = None if source == "imagenet" else Path(source).expanduser()
            load_backbone(network.backbone, network.variant, file)
    elif settings.backbone_weights is None and not (
        student.codebook or settings.foundation_teacher
    ):
        log.warning(
            "The binary backbone starts from random weights, since no hub has ImageNet ones. "
            "Pre-train it with recipes/pretrain.yaml, or give BiMatting's as --backbone-weights."
        )
    return student


def _backbone_weights(settings: Settings) -> str:
    default = "imagenet" if settings.model_variant in IMAGENET else "none"
    return "none" if settings.trains_codebook else settings.backbone_weights or default


def _load(network: MattingNetwork, weights: Mapping[str, Tensor], source: str) -> None:
    other = variant_of(weights)
    complaint = f"{source} does not fit --model-variant {network.variant}"
    if other not in (None, network.variant):
        complaint += f": it holds a {other}"
        if weights.keys() == network.state_dict().keys():
            raise MattekdError(f"{complaint}.")
    load_strictly(network, weights, complaint)


def _load_adapters(student: Student, saved: Mapping[str, Tensor]) -> None:
    own = split_weights(student.state_dict())[1]
    fitting = {k: v for k, v in saved.items() if k in own and own[k].shape == v.shape}
    student.load_state_dict(fitting, strict=False)
    if len(fitting) < len(own) and not (student.fusion or student.codebook):
        log.warning(
            "%d of %d adapters start afresh: they were not saved with these weights and terms.",
            len(own) - len(fitting),
            len(own),
        )
