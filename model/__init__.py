"""The matting networks of RobustVideoMatting and BiMatting."""

from mattekd.model.architectures.base import Backbone, register_architecture
from mattekd.model.network import MattingNetwork
from mattekd.model.parts import Prediction
from mattekd.model.plugged import register_network
from mattekd.model.weights import load_network
from mattekd.short_names import share_modules

__all__ = [
    "Backbone",
    "MattingNetwork",
    "Prediction",
    "load_network",
    "register_architecture",
    "register_network",
]

share_modules(__name__)
