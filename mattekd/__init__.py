"""Train and distil small video matting networks with DeepSpeed."""

from mattekd.errors import MattekdError

__version__ = "0.1.0"
__all__ = ["MattekdError", "__version__"]
