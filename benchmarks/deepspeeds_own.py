"""Save a variant as a plain DeepSpeed program does: python deepspeeds_own.py VARIANT FOLDER"""

import os
import socket
import sys

import deepspeed
import torch

from mattekd.model import MattingNetwork

if __name__ == "__main__":
    variant, folder = sys.argv[1:]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    network = MattingNetwork(variant)
    config = {"train_batch_size": 1, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.Adam(network.parameters())
    engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=config)
    engine.backward(engine(torch.rand(2, 3, 64, 64), downsample_ratio=0.5)[1].mean())
    engine.step()
    engine.save_checkpoint(folder)
