"""The list of the JSON's keys, against those that the installed DeepSpeed reads."""

import random
import string

import deepspeed
import pytest
from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.monitor.config import DeepSpeedMonitorConfig
from deepspeed.runtime import config as ds
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from deepspeed.runtime.zero import config as zero
from deepspeed.utils.config import DeepSpeedThroughputTimerConfig

from mattekd.engine.ds_config.findings import Findings
from mattekd.engine.ds_config.keys import KEYS, sift

TOP = KEYS["used"] + KEYS["unused"]
A_BATCH = {"train_micro_batch_size_per_gpu": 1}
MONITORS = {name: field.annotation for name, field in DeepSpeedMonitorConfig.model_fields.items()}
MODELS = MONITORS | {
    "fp16": DeepSpeedFP16Config,
    "bf16": DeepSpeedBF16Config,
    "zero_optimization": zero.DeepSpeedZeroConfig,
    "zero_optimization.offload_optimizer": zero.DeepSpeedZeroOffloadOptimizerConfig,
    "zero_optimization.offload_param": zero.DeepSpeedZeroOffloadParamConfig,
    "comms_logger": CommsLoggerConfig,
    "timers.throughput": DeepSpeedThroughputTimerConfig,
    "tensor_parallel": TPTrainingConfig,
}


class Watched(dict):
    """Notes the keys that are looked up. The older sections have no other schema."""

    def __init__(self, content):
        super().__init__(content)
        self.asked = set()

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)

    def keys(self):
        return self


def assert_listed(listed, installed):
    assert installed <= set(listed)
    if deepspeed.__version__ != "0.20.3":  # The list is that of the later release.
        assert set(listed) <= installed


def test_the_keys_at_the_top():
    ds.DeepSpeedConfig(top := Watched(A_BATCH))
    # `deepspeed.initialize` itself reads the last.
    assert_listed(TOP, top.asked | {*MONITORS, "sequence_parallel_size", "data_parallel_size"})


@pytest.mark.parametrize("name", KEYS["closed"])
def test_a_closed_section(name):
    fields = MODELS[name].model_fields
    keys = {*fields, *(field.alias for field in fields.values() if field.alias)}
    removed = ds._REMOVED_ZERO_CONFIG_KEYS if name == "zero_optimization" else ()
    assert_listed(KEYS["closed"][name], keys | {*removed})
    assert MODELS[name].model_config["extra"] == "forbid"


@pytest.mark.parametrize("name", sorted(KEYS["open"].keys() - {"amp"}))  # That one is dropped.
def test_an_open_section(name):
    section = Watched({"type": "Adam"} if name in ("optimizer", "scheduler") else {"other": 1})
    ds.DeepSpeedConfig(A_BATCH | {name: section})
    assert_listed(KEYS["open"][name], section.asked)


def test_any_one_slip_in_a_key_is_an_error():
    draw = random.Random(0)
    for where, keys in ({"": TOP} | KEYS["closed"] | KEYS["open"]).items():
        for key in keys:
            at, letter = draw.randrange(len(key) - 1), draw.choice(string.ascii_lowercase)
            head, this, following, tail = key[:at], key[at], key[at + 1], key[at + 2 :]
            middles = following, letter + following, following + this, this + letter + following
            for slip in {head + middle + tail for middle in middles} - {*keys}:
                config, findings = {slip: 1}, Findings(None)
                for outer in filter(None, reversed(where.split("."))):
                    config = {outer: config}
                sift(config, findings)
                assert slip in findings.problems[0], slip
