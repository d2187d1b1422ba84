"""`mattekd fetch`."""

import logging
from typing import Annotated

from mattekd.config.sections import Section
from mattekd.config.values import argument
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


class Options(Section):
    """Download published weights into $TORCH_HOME, to train offline."""

    names: Annotated[list[str], argument("names", nargs="*", metavar="NAME")]
    """Name what to download. mobilenetv3, mobilenetv3_small and resnet50 are ImageNet backbones,
    and teacher is the default teacher; with no name, all four are fetched. A DINOv2 on the Hugging
    Face hub, such as facebook/dinov2-small, goes to $HF_HOME."""


def run(options: Options) -> None:
    from mattekd.distill.teachers.foundation import fetch_foundation
    from mattekd.model import MattingNetwork
    from mattekd.model.pretrained import IMAGENET, RVM_MOBILENETV3

    published = {**IMAGENET, "teacher": RVM_MOBILENETV3}
    if unknown := [name for name in options.names if name not in published and "/" not in name]:
        raise MattekdError(f"'{unknown[0]}' is none of {', '.join(published)}.")
    for name in options.names or published:
        if name.startswith("timm/"):
            MattingNetwork(name, pretrained_backbone=True)
            log.info("%s is in the cache of the model hub.", name)
            continue
        place = published[name].fetch() if name in published else fetch_foundation(name)
        log.info("%s: %s", name, place)
