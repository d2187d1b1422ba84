"""What the server that forks the ranks does once, so that no rank has to."""

import gc
from importlib import import_module

import PIL.Image

for name in ("mattekd.cli", "mattekd.training.session", "torchvision", "av", "pytest"):
    import_module(name)
import_module("tests.support.tiny")
import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # ZeRO does, and it loads the compiler.
import_module("transformers.models.dinov2.modeling_dinov2")
import_module("tests.support.processes").parse_flags([])
PIL.Image.init()

# Otherwise each full collection visits, and so copies, every object of these imports.
gc.collect()
gc.freeze()
