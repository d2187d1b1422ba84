"""What the commands share. Each imports what it needs when it runs, so that all start fast."""

import argparse
from collections.abc import Callable

Run = Callable[[argparse.Namespace], None]
AddCommand = Callable[[str, str, Run | None], argparse.ArgumentParser]
"""Takes a command's name, its description and what runs it."""

MODEL_HELP = "Weights, an engine checkpoint, or an exported file."
RATIO_HELP = "The scale at which the network sees the frames. By default, to a long side of 512."
DEVICE_HELP = "By default cuda if there is one, else cpu."
