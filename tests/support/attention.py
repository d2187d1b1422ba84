"""timm's vision transformer as a whole network. It takes multiples of 16 only."""

import timm
from torch import nn

from mattekd.model import register_network


@register_network("vit")
class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"depth": 4, "img_size": 64, "dynamic_img_size": True}
        self.vit = timm.create_model("vit_tiny_patch16_224", **options)
        self.head = nn.Sequential(nn.Conv2d(192, 16 * 16, 1), nn.PixelShuffle(16), nn.Sigmoid())

    def forward(self, src):
        (maps,) = self.vit.forward_intermediates(src.flatten(0, 1), 1, norm=True)[1]
        return self.head(maps).unflatten(0, src.shape[:2])
