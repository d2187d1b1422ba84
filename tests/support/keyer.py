"""A tiny teacher that really finds the generated figures, and footage for it."""

import numpy as np
import torch
from PIL import Image

from mattekd.dataset.sampling import seeded
from mattekd.dataset.sources import synthetic
from mattekd.inference.in_torch import to_floats
from mattekd.model import MattingNetwork
from mattekd.storage.weights import write_weights
from tests.support import tiny, videos  # noqa: F401  (It registers the architecture.)

CPU = torch.device("cpu")


def write_keyer(path):
    torch.manual_seed(0)
    network = MattingNetwork("tiny")
    clips, masks = zip(*(synthetic._composite(seeded(n), 64, 2) for n in range(24)), strict=True)
    src = to_floats(np.concatenate(clips), CPU).unflatten(0, (-1, 2))
    pha = torch.from_numpy(np.stack(masks)).float().unsqueeze(2)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for step in range(90):
        chosen = slice(step % 8, None, 8)
        predicted = network(src[chosen], downsample_ratio=0.5 if step % 3 == 1 else 1)[1]
        optimizer.zero_grad()
        (predicted - pha[chosen]).abs().mean().backward()
        optimizer.step()
    write_weights(path, network.state_dict())
    return path


def write_footage(folder, videos_count=3, photographs=6, size=(96, 64), frames=12):
    folder.mkdir(parents=True)
    for number in range(videos_count):
        videos.write_video(folder / f"{number}.mp4", synthetic.example_clip(size, frames, number))
    for number in range(photographs):
        picture = synthetic.example_clip(size, 1, 100 + number)[0]
        Image.fromarray(picture).save(folder / f"{number}.jpg")
    return folder
