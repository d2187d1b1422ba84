"""`mattekd fetch`."""

import argparse
import logging

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    fetch = add("fetch", "Download published weights into $TORCH_HOME, to train offline.", _run)
    fetch.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="Name what to download. mobilenetv3, mobilenetv3_small and resnet50 are ImageNet "
        "backbones, and teacher is the default teacher; with no name, all four are fetched. A "
        "DINOv2 on the Hugging Face hub, such as facebook/dinov2-small, goes to $HF_HOME.",
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.distill.teachers.foundation import fetch_foundation
    from mattekd.model import MattingNetwork
    from mattekd.model.pretrained import IMAGENET, RVM_MOBILENETV3

    published = {**IMAGENET, "teacher": RVM_MOBILENETV3}
    if unknown := [name for name in arguments.names if name not in published and "/" not in name]:
        raise MattekdError(f"'{unknown[0]}' is none of {', '.join(published)}.")
    for name in arguments.names or published:
        if name.startswith("timm/"):
            MattingNetwork(name, pretrained_backbone=True)
            log.info("%s is in the cache of the model hub.", name)
            continue
        place = published[name].fetch() if name in published else fetch_foundation(name)
        log.info("%s: %s", name, place)
