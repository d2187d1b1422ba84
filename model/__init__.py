"""The matting networks of RobustVideoMatting and BiMatting."""

from mattekd.model.network import MattingNetwork, Prediction
from mattekd.model.weights import load_network
from mattekd.short_names import share_modules

__all__ = ["MattingNetwork", "Prediction", "load_network"]

share_modules(__name__)
