"""deepspeed train_ds.py --plugin examples/own_network.py --model-variant lraspp --distill ..."""

from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from mattekd.model import register_network


@register_network("lraspp")
class LRASPP(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = lraspp_mobilenet_v3_large(num_classes=1, weights_backbone=None)

    def forward(self, src):  # (B, T, 3, H, W), RGB in [0, 1]
        logits = self.model(2 * src.flatten(0, 1) - 1)["out"]
        return logits.sigmoid().unflatten(0, src.shape[:2])  # (B, T, 1, H, W), in [0, 1]
