"""What the server that forks the simulated GPU's ranks does once."""

import ctypes
import gc
import os
import warnings
from importlib import import_module

from tests.support.simulated_gpu import driver, kernels, nccl

os.environ["DS_ACCELERATOR"] = "cuda"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real GPU stays out of it.
gc.disable()
for name in ("torch._dynamo", "torchvision"):  # They look at CUDA as they load.
    import_module(name)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    installed = driver.install(), kernels.install(), nccl.install()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(installed))  # C++ uses them after Python has ended.

for name in ("mattekd.cli", "mattekd.training.session", "tests.support.processes", "av", "pytest"):
    import_module(name)
gc.freeze()
gc.enable()
