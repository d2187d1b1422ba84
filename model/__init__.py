"""The matting networks of RobustVideoMatting and BiMatting."""

from mattekd.model.network import MattingNetwork, Prediction
from mattekd.model.weights import load_network

__all__ = ["MattingNetwork", "Prediction", "load_network"]
