"""What the commands share. Each imports what it needs when it runs, so that all start fast."""

import argparse
from collections.abc import Callable

Run = Callable[[argparse.Namespace], None]
AddCommand = Callable[[str, str, Run | None], argparse.ArgumentParser]
"""Takes a command's name, its description and what runs it."""

MODEL_HELP = "Run this network: a weights file, a training checkpoint or an exported file."
RATIO_HELP = (
    "The network sees each frame shrunk by this factor, and its matte is refined to full size. By "
    "default larger frames are shrunk to a long side of 512."
)
DEVICE_HELP = "Run on this device, such as cpu or cuda:1. By default a GPU is used if there is one."
