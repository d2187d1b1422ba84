"""Random networks that give a lively matte, and what PyTorch makes of them."""

import torch

from mattekd.dataset.sources.synthetic import example_clip
from mattekd.inference.in_torch import to_floats
from mattekd.model import MattingNetwork, load_network
from mattekd.storage.weights import write_weights

CPU = torch.device("cpu")


def calibrated(variant, folder, gain=1):
    """A file whose statistics fit its random weights, and whose alpha is not clamped away."""
    network = MattingNetwork(variant)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            if gain != 1 and name.startswith("backbone."):
                module.weight.data.fill_(gain)
                module.bias.data.fill_(1 - gain)
            if name.endswith("bn3"):
                module.weight.data.fill_(0.1)  # Or a random ResNet amplifies every rounding.
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.ndim == 4 and name.endswith("bias"):
                parameter.normal_(0, 0.1)
        network.refiner.box_filter.weight.mul_(0.99)
        network.project_mat.conv.bias[3] = 0.5
        clips = [to_floats(example_clip((128, 128), 2, seed), CPU) for seed in range(4)]
        network(torch.stack(clips), downsample_ratio=0.5)
    write_weights(folder / f"{variant}.pth", network.state_dict())
    return folder / f"{variant}.pth"


@torch.no_grad()
def in_pytorch(weights, src, ratio, dtype=torch.float32):
    network, rec, images = load_network(weights).to(dtype), [None] * 4, []
    for frame in src.to(dtype):
        fgr, pha, *rec = network(frame[None], *rec, ratio)
        images.append(torch.cat([fgr, pha], dim=1))
    return torch.cat(images)
