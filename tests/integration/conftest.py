import pytest
import torch

from mattekd.model import MattingNetwork
from mattekd.storage.weights import write_weights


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
