"""`mattekd.train`, in processes that have no process group until a test makes one."""

import logging
import os
import random
import re
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
import torch.distributed as dist

import mattekd
from mattekd import MattekdError
from mattekd.storage.weights import read_weights
from tests.support.jobs import assert_same_training, changed, latest
from tests.support.processes import ROOT, Ranks, metrics, train

TINY = {
    "model_variant": "tiny",
    "passes": "matting",
    "max_steps": 2,
}


def run(data, folder, **more):
    settings = {
        "prefix": data,
        "log_dir": folder / "log",
        "checkpoint_dir": folder / "ckpt",
        "backbone_weights": "none",
        "resolution_lr": np.int64(64),
        "seq_length_lr": 2,
        "num_workers": 0,
        "seed": 1,
        "log_train_loss_interval": 1,
        "disable_progress_bar": True,
        "disable_validation": True,
    }
    return mattekd.train(**settings | TINY | more)


def fail_in_the_second_step(data, folder):
    """Rank 0 loses its data, which the other ranks learn only when it leaves."""
    if os.environ.get("RANK", "0") == "0":
        data = shutil.copytree(data, folder / "vanishing")
    run(data, folder, callback=lambda *_: shutil.rmtree(data), distributed_timeout=40)


def process_state():
    loggers = [logging.root, logging.getLogger("mattekd"), logging.getLogger("mattekd.storage")]
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
    return {
        "signals": [signal.getsignal(number) for number in numbers],
        "logging": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        "groups": list(dist.distributed_c10d._world.pg_map),
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "opencv": cv2.getNumThreads(),
        "environment": dict(os.environ),
        "excepthook": sys.excepthook,
    }


def three_trainings(data, root):
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    before, threads = process_state(), threading.active_count()
    first = run(data, root / "first", seed=2, deepspeed_config="ds_configs/fp32_zero1_clip.json")
    assert (first.finished, first.step, first.scores) == (True, 2, {})
    with pytest.raises(MattekdError, match="vanishing"):
        fail_in_the_second_step(data, root / "second")
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(run, data, root / "third", num_workers=1).result()
    assert not changed(read_weights(third.weights), latest(root / "third").weights)
    after = process_state()
    assert {name for name in before if before[name] != after[name]} == set()
    assert threading.active_count() <= threads + 1  # tqdm's monitor


def test_a_failure_leaves_the_next_training_as_in_a_fresh_process(data, flags, tmp_path):
    output = Ranks(three_trainings, data, tmp_path).succeed()
    assert output.count("Finished at step 2") == 2
    train(flags("fresh", **TINY)).succeed()
    assert_same_training(tmp_path / "third", tmp_path / "fresh")


def stop_in_every_way(data, folder):
    def go(callback, **more):
        settings = {"max_steps": 12, "resume": "auto", "disable_validation": False}
        return run(data, folder, callback=callback, **settings | more)

    seen = []

    def until_validated(step, values):
        seen.append({"step": step, **values})
        return "valid_pha_mad" in values or 7  # Only True stops.

    result = go(until_validated, validation_interval=2)
    assert seen == metrics(folder)
    assert (result.step, result.finished) == (2, False)
    assert {"step": 2, **result.scores} == seen[-1]
    assert result.best_scores["valid_pha_mad"] == result.scores["valid_pha_mad"]
    for file in (result.weights, result.best_weights["valid_pha_mad"]):
        assert not changed(read_weights(file), latest(folder).weights)

    with pytest.raises(MattekdError, match="already training"):
        go(lambda *_: go(None))
    assert latest(folder).state["progress"]["step"] == 3
    with pytest.raises(KeyboardInterrupt):
        go(lambda *_: signal.raise_signal(signal.SIGINT))
    assert latest(folder).state["progress"]["step"] == 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    signal.signal(signal.SIGTERM, lambda *_: seen.append(latest(folder).state["progress"]["step"]))
    stopped = go(lambda *_: signal.raise_signal(signal.SIGTERM))
    assert seen[-1] == stopped.step == 5
    assert stopped.scores == result.scores

    def dawdle(_step, values):
        time.sleep(1.5 * ("valid_loss" in values))
        return "valid_loss" in values

    ended = go(dawdle, distributed_timeout=1)
    assert (ended.finished, ended.step, ended.weights.name) == (True, 12, "epoch-0.pth")
    assert go(None) == ended


def test_callbacks_and_signals_save_and_stop(data, tmp_path):
    assert "Notice: No progress within" in Ranks(stop_in_every_way, data, tmp_path).succeed()


def on_two_ranks(data, root):
    rank, calls, before = int(os.environ["RANK"]), [], process_state()
    result = run(data, root / "first", callback=lambda *call: not calls.append(call))
    assert (result.step, result.finished, len(calls)) == (1, False, 1 - rank)
    with pytest.raises(MattekdError, match="holds an earlier run"):
        run(data, root / "first")
    with pytest.raises(MattekdError if rank else ZeroDivisionError):
        run(data, root / "first", resume="auto", callback=lambda *_: 1 / 0)
    assert process_state() == before

    dist.init_process_group("gloo")
    before = process_state()
    assert run(data, root / "second").finished
    assert process_state() == before
    dist.all_reduce(total := torch.ones(1))
    assert total == 2
    assert_same_training(root / "first", root / "second")
    dist.barrier()


def test_ranks_train_again_and_again_with_or_without_a_group_of_their_own(data, tmp_path):
    Ranks(on_two_ranks, data, tmp_path, ranks=2).succeed()


def sweep(folder):
    os.chdir(folder)
    runpy.run_path("sweep.py")


def test_the_sweep_of_the_docs(data, tmp_path):
    page = (ROOT / "docs/python.md").read_text()
    (code,) = re.findall(r"```python\n(# sweep\.py.*?)```", page, re.DOTALL)
    (tmp_path / "sweep.py").write_text(code)
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/data").symlink_to(data)
    output = Ranks(sweep, tmp_path).succeed()
    scores = {run.name: metrics(run)[-1]["valid_pha_mad"] for run in tmp_path.glob("sweep/*")}
    best = min(scores, key=scores.get)
    assert len(set(scores.values())) == 3
    assert f"The best rate is {best}, and its weights are sweep/{best}/epoch-1.pth" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_step": 1}, "Did you mean 'max_steps'"),
        ({"max_steps": 0}, "--max-steps must be at least 1"),
        ({"config": {"seed": 1}}, r"as \*\*settings"),
        ({"config": "absent.yaml"}, "Cannot read absent.yaml"),
        ({"callback": 3}, "must be a function"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(MattekdError, match=message):
        mattekd.train(**arguments)


def test_the_name_needs_no_torch():
    code = "import sys; from mattekd import train, TrainingResult; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
