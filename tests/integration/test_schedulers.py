"""The JSON's schedulers, against those of a plain DeepSpeed engine."""

import json

import deepspeed
import pytest
import torch

from mattekd.config.flags import settings_from
from mattekd.engine.ds_config import student_config
from mattekd.engine.schedulers import schedule_of
from tests.support.jobs import assert_same_training
from tests.support.processes import metrics, train

WARMUP = {"warmup_min_lr": 1e-5, "warmup_max_lr": 3e-3, "warmup_num_steps": 4}
CYCLE = {"cycle_min_lr": 1e-4, "cycle_max_lr": 3e-3, "cycle_first_step_size": 3}
HORIZON = 10


def content_of(name, params):
    return {
        "optimizer": {"type": "Adam", "params": {"lr": 2e-3, "torch_adam": True}},
        "scheduler": {"type": name, "params": params},
    }


def plain_engines(content, steps):
    """Return the rate and the betas with which a plain engine takes each step."""
    layer = torch.nn.Linear(1, 1)
    config = content | {"train_batch_size": 1}
    engine, optimizer, *_ = deepspeed.initialize(
        model=layer, model_parameters=layer.parameters(), config=config
    )
    used = []
    for _ in range(steps):
        used.append({key: optimizer.param_groups[0][key] for key in ("lr", "betas")})
        engine.backward(engine(torch.ones(1, device=engine.device)).sum())
        engine.step()
    engine.destroy()
    return used


def ours(folder, content, steps, **flags):
    (folder / "ds.json").write_text(json.dumps(content))
    settings = settings_from({"deepspeed_config": folder / "ds.json", **flags})[None]
    section = student_config(settings, 1, on_gpu=False).scheduler
    rates = {"backbone": settings.learning_rate_backbone, "aspp": settings.learning_rate_aspp}
    schedule = schedule_of(settings, section, rates, HORIZON)
    # Backwards, since a resumed run begins anywhere.
    return [schedule(iteration) for iteration in reversed(range(steps))][::-1]


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupLR", WARMUP),
        ("WarmupLR", {"warmup_num_steps": 3, "warmup_type": "linear", "last_batch_iteration": 0}),
        ("WarmupDecayLR", WARMUP | {"total_num_steps": 12}),
        ("WarmupDecayLR", {"warmup_num_steps": 3, "total_num_steps": 12}),
        ("WarmupCosineLR", {"warmup_num_steps": 3, "total_num_steps": 12, "cos_min_ratio": 0.1}),
        ("OneCycle", CYCLE | {"decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
        ("LRRangeTest", {"lr_range_test_step_size": 3}),
    ],
)
def test_rates_equal_a_plain_engines(cluster, tmp_path, name, params):
    content = content_of(name, params)
    used = [{"betas": (0.9, 0.999)} | each["aspp"] for each in ours(tmp_path, content, 16)]
    assert used == plain_engines(content, 16)
    assert len({each["lr"] for each in used}) > 2


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("WarmupDecayLR", WARMUP | {"warmup_min_lr": 0, "total_num_steps": HORIZON}),
        ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": HORIZON}),
        (
            "OneCycle",
            CYCLE | {"cycle_min_lr": 0, "cycle_first_step_size": 4, "cycle_second_step_size": 6},
        ),
    ],
)
def test_auto_comes_from_the_flags(cluster, tmp_path, name, meant):
    automatic = content_of(name, dict.fromkeys(meant, "auto"))
    used = ours(tmp_path, automatic, 12, lr=3e-3, warmup_steps=4)
    stated = content_of(name, meant)
    stated["optimizer"]["params"]["lr"] = 3e-3
    assert [each["aspp"]["lr"] for each in used] == [e["lr"] for e in plain_engines(stated, 12)]


def test_a_part_with_a_rate_of_its_own_follows_the_same_curve(tmp_path):
    for each in ours(tmp_path, content_of("WarmupLR", WARMUP), 6, learning_rate_backbone=3e-4):
        assert each["backbone"]["lr"] == pytest.approx(each["aspp"]["lr"] / 10)


def test_a_run_counts_iterations_and_resumes_exactly(cluster, flags, tmp_path):
    content = content_of("OneCycle", CYCLE)
    settings = {"config": content, "model_variant": "tiny"}
    output = train(flags("whole", max_steps=3, **settings)).succeed()
    assert "scheduler OneCycle: cycle_min_lr 0.0001" in output
    for steps in (1, 3):
        train(flags("parts", max_steps=steps, resume="auto", **settings)).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "parts")
    logged = [row["learning_rate/decoder"] for row in metrics(tmp_path / "parts")]
    assert logged == [each["lr"] for each in plain_engines(content, 3)]
