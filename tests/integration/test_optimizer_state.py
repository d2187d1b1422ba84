"""What the engine makes of a checkpoint's optimiser state."""

import pytest
import torch

from mattekd import MattekdError
from mattekd.config.settings import Settings
from mattekd.engine import Engine, ParameterGroup
from mattekd.engine.ds_config import student_config
from mattekd.storage.checkpoint import Checkpoint
from mattekd.training.learner import _state_that_fits

SAVED = {
    "exp_avg/weight": torch.full((2, 3), 0.5),
    "exp_avg_sq/weight": torch.full((2, 3), 0.25),
    "step/weight": torch.tensor(7.0),
}


def held(saved, inputs=3):
    layer = torch.nn.Linear(inputs, 2)
    groups = [ParameterGroup("all", 0.1, ["lr"], dict(layer.named_parameters()))]
    config = student_config(Settings(), 1, on_gpu=False)
    fitting = _state_that_fits(layer, Checkpoint({}, {"weight": torch.ones(2, 3)}, saved, {}))
    return Engine(layer, groups, config, fitting).optimizer_state()


def test_only_a_new_or_reshaped_parameter_starts_afresh(cluster):
    state = held(SAVED)
    assert all(torch.equal(state[key], value) for key, value in SAVED.items())
    assert state["step/bias"] == state["exp_avg/bias"].abs().sum() == 0
    assert not any(value.any() for value in held(SAVED, inputs=2).values())


def test_a_part_of_a_parameters_state_is_refused(cluster):
    with pytest.raises(MattekdError, match="for weight the checkpoint has exp_avg, and the optim"):
        held({"exp_avg/weight": SAVED["exp_avg/weight"]})
