"""Train and distil small video matting networks with DeepSpeed."""

from pathlib import Path
from typing import TYPE_CHECKING

from mattekd.errors import MattekdError

if TYPE_CHECKING:
    from mattekd.training.api import train
    from mattekd.training.result import TrainingResult

__version__ = "0.2.0"
__all__ = ["MattekdError", "TrainingResult", "__version__", "train"]

# A ZIP or a checkout without links has text files in place of the links to the real folders.
if Path(__file__).with_name("model").is_file():
    __path__.insert(0, str(Path(__file__).parents[1]))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On first use, so that a program that only runs a network does not load the settings.
        if name in ("train", "TrainingResult"):
            from mattekd.training import api

            return getattr(api, name)
        raise AttributeError(f"module 'mattekd' has no attribute '{name}'")
