"""Published weights: where they are, and loading a classifier's into a backbone."""

from os import PathLike
from pathlib import Path

from torch import nn

from mattekd.errors import MattekdError
from mattekd.storage.download import Download
from mattekd.storage.weights import load_strictly, read_weights

_TORCHVISION = "https://download.pytorch.org/models"
_RVM = "https://github.com/PeterL1n/RobustVideoMatting/releases/download/v1.0.0"

IMAGENET = {
    "mobilenetv3": Download(f"{_TORCHVISION}/mobilenet_v3_large-8738ca79.pth", "8738ca79"),
    "mobilenetv3_small": Download(f"{_TORCHVISION}/mobilenet_v3_small-047dcff4.pth", "047dcff4"),
    "resnet50": Download(f"{_TORCHVISION}/resnet50-0676ba61.pth", "0676ba61"),
}
# Its authors publish no checksum. This is the one that github.com/ContentFries/visualfries and
# github.com/NamanVinayak/EditorialCut both pin for this address.
RVM_MOBILENETV3 = Download(
    f"{_RVM}/rvm_mobilenetv3.pth",
    "3c7c1d92033f7c38d6577c481d13a195d7d80a159b960f4f3119ac7b534cf4f8",
    licence="GPL-3.0",
)
OFFLINE_ADVICE = "Run `mattekd fetch` where there is a network, or give"


def load_backbone(backbone: nn.Module, variant: str, file: str | PathLike[str] | None) -> None:
    """Load a classifier's weights, less its head; with no file, torchvision's ImageNet ones."""
    if file is None:
        if variant not in IMAGENET:
            raise MattekdError(
                f"No hub has ImageNet weights for {variant}. Give the path of a file that has them."
            )
        file = IMAGENET[variant].fetch()
    weights = read_weights(Path(file))
    body = {k: v for k, v in weights.items() if not k.startswith(("fc.", "classifier."))}
    # Older classifiers were saved before BatchNorm had this counter.
    counters = {k: v for k, v in backbone.state_dict().items() if k.endswith("batches_tracked")}
    load_strictly(backbone, counters | body, f"{file} does not fit the {variant} backbone")
