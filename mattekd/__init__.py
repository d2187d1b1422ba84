"""Train and distil small video matting networks with DeepSpeed."""

from pathlib import Path

from mattekd.errors import MattekdError

__version__ = "0.1.0"
__all__ = ["MattekdError", "__version__"]

# A ZIP or a checkout without links has text files in place of the links to the real folders.
if Path(__file__).with_name("model").is_file():
    __path__.insert(0, str(Path(__file__).parents[1]))
