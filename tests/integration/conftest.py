import pytest
import torch

from mattekd.model import MattingNetwork
from mattekd.storage.weights import write_weights
from tests.support.keyer import write_footage, write_keyer


@pytest.fixture(scope="session")
def constant(tmp_path_factory):
    """Return the file of a network whose foreground is its input, and whose alpha is constant."""

    def write(alpha):
        weights = MattingNetwork("mobilenetv3").state_dict()
        weights["project_mat.conv.weight"].zero_()
        weights["project_mat.conv.bias"].copy_(torch.tensor([0, 0, 0, alpha]))
        write_weights(path := tmp_path_factory.mktemp("constant") / "weights.pth", weights)
        return path

    return {alpha: write(alpha) for alpha in (0, 0.001, 0.6, 1)}


@pytest.fixture(scope="session")
def keyer(tmp_path_factory):
    return write_keyer(tmp_path_factory.mktemp("keyer") / "keyer.pth")


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """Three videos and six photographs of figures that `keyer` finds."""
    return write_footage(tmp_path_factory.mktemp("people") / "footage")
