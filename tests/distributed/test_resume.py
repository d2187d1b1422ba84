import random
import re
import resource
import signal
import time
from contextlib import ExitStack

import psutil
import pytest

from mattekd.config.flags import parse_flags
from mattekd.storage import atomic
from mattekd.storage.checkpoint import Checkpoint, checkpoints_in, read_checkpoint, write_checkpoint
from mattekd.storage.weights import read_weights
from mattekd.training import command
from mattekd.training.checkpoints.resume import find_resumed
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.launch import read_launch
from mattekd.training.job import build_job
from mattekd.training.setup.networks import split_weights
from tests.support.jobs import assert_same_training, changed, latest, relative_error, section
from tests.support.marks import slow
from tests.support.processes import Ranks, metrics, running, train, wait_until, zero


def stop_after_one_iteration(run):
    (run / "ckpt").mkdir(parents=True, exist_ok=True)
    (run / "ckpt/STOP").touch()


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.mark.parametrize(
    ("stage", "precision", "ranks"),
    [
        slow(0, "fp32", 2),
        (1, "fp32", 2),
        slow(2, "fp32", 2),
        (3, "fp32", 2),
        (0, "fp16", 1),
        slow(2, "bf16", 1),
    ],
)
@pytest.mark.tiny
def test_a_resumed_run_is_bit_identical(flags, distilling, tmp_path, stage, precision, ranks):
    config = zero(stage, precision, gradient_clipping=1)
    config["fp16"] = config.get("fp16", {}) | {"loss_scale_window": 2}  # So that the scale moves.
    settings = {
        "model_variant": "bimobilenet" if precision == "fp32" else "mobilenetv3",
        "config": config,
        "num_workers": 1,
        "max_steps": 3,
        "lr_schedule": "cosine",
        "epoch_end": 3,
        "resume": "auto",
        **distilling,
    }
    train(flags("whole", **settings), ranks=ranks).succeed()
    stop_after_one_iteration(tmp_path / "parts")
    output = train(flags("parts", **settings), ranks=ranks).succeed()
    assert re.search("Stopped at step 1: .* The same command carries on", output)
    output = train(flags("parts", **settings, seed=None), ranks=ranks).succeed()
    assert "Changed since" not in output
    assert_same_training(tmp_path / "whole", tmp_path / "parts")


def save_at_once(flags, path):
    """Resume, and write down what the engine then holds."""
    settings = parse_flags(flags)[None]
    cluster = Cluster(read_launch(settings), 600)
    with ExitStack() as cleanup:
        engine = build_job(
            settings, cluster, find_resumed(settings, cluster), cleanup
        ).learner.engine
        held = Checkpoint(*split_weights(engine.weights()), engine.optimizer_state(), {})
        if cluster.rank == 0:
            write_checkpoint(path / "ckpt", 0, held)
    cluster.close()


@pytest.mark.tiny
def test_a_checkpoint_resumes_on_any_layout(flags, distilling, tmp_path):
    settings = {"train_hr": True, "learning_rate_refiner": 1e-4, **distilling}
    train(flags(config=zero(2), max_steps=1, **settings), ranks=2).succeed()
    saved = latest(tmp_path / "run")
    assert saved.optimizer["step/network.refiner.conv.0.weight"] == 1
    assert saved.optimizer["step/network.aspp.aspp1.0.weight"] == 3
    settings |= {"resume": tmp_path / "run/ckpt", "max_steps": 2}

    moments = []
    for stage, precision, ranks in ((2, "fp32", 2), (0, "fp32", 1), (3, "fp32", 2), (1, "bf16", 1)):
        layout = flags(f"z{stage}", config=zero(stage, precision), **settings)
        Ranks(save_at_once, layout, tmp_path / f"held{stage}", ranks=ranks).succeed()
        held = latest(tmp_path / f"held{stage}")
        assert not changed(held.optimizer | held.weights, saved.optimizer | saved.weights)
        if precision == "fp32":
            output = train([*layout, f"--batch-size-per-gpu={2 // ranks}"], ranks=ranks).succeed()
            moments.append(section(latest(tmp_path / f"z{stage}").optimizer, "exp_avg_sq"))
            assert ("the number of ranks was 2, and is 1" in output) == (ranks == 1)
    # Adam goes on from that state, and does not merely store it.
    assert all(relative_error(other, moments[0]) < 0.05 for other in moments[1:])


@pytest.mark.tiny
def test_new_rates_and_a_later_end_apply(flags, tmp_path):
    settings = {"lr_schedule": "polynomial", "lr_power": 1, "resume": "auto"}
    train(flags(max_steps=1, epoch_end=1, **settings)).succeed()
    output = train(flags(max_steps=2, epoch_end=5, learning_rate_aspp=0.012, **settings)).succeed()
    assert "--learning-rate-aspp was 0.0002, and is 0.012" in output
    assert metrics(tmp_path / "run")[1]["learning_rate/aspp"] == pytest.approx(0.012 * 59 / 60)


@pytest.mark.tiny
def test_a_validation_that_a_stop_put_off_is_made_up_and_best_scores_last(flags, tmp_path):
    run, settings = tmp_path / "run", {"disable_validation": False, "validation_interval": 1}
    stop_after_one_iteration(run)
    train(flags(max_steps=1, **settings)).succeed()
    assert not (run / "ckpt/best-loss.pth").exists()
    train(flags(max_steps=1, resume="auto", **settings)).succeed()
    good = latest(run)
    train(flags(max_steps=2, resume="auto", learning_rate_decoder=1, **settings)).succeed()
    first, second = (row["valid_loss"] for row in metrics(run) if "valid_loss" in row)
    assert latest(run).state["best"]["loss"] == first < second
    assert not changed(read_weights(run / "ckpt/best-loss.pth"), good.weights)


@pytest.mark.tiny
def test_an_earlier_run_is_never_overwritten_silently(flags, tmp_path):
    folder = tmp_path / "run/ckpt"
    train(flags(max_steps=1, epoch_start=1)).succeed()
    earlier = read_weights(folder / "epoch-1.pth")
    assert "holds an earlier run" in train(flags(max_steps=1)).fail()

    carry_on = flags(checkpoint=folder / "epoch-1.pth", epoch_start=1, max_steps=1)
    assert "are kept in" in train(carry_on).succeed()
    assert names(folder / "earlier-1") == ["epoch-1.pth", "run.json", "step-00000013"]
    assert not changed(read_weights(folder / "earlier-1/epoch-1.pth"), earlier)
    assert changed(read_weights(folder / "epoch-1.pth"), earlier)

    # A job script passes --resume auto to the next stage too, whose steps count lower.
    stage = flags(checkpoint=folder, epoch_start=2, seq_length_lr=6, max_steps=1, resume="auto")
    train(stage).succeed()
    assert names(folder) == [
        "earlier-1",
        "earlier-2",
        "epoch-1.pth",
        "epoch-2.pth",
        "run.json",
        "step-00000009",
        "zero_to_fp32.py",
    ]
    assert latest(tmp_path / "run").optimizer["step/network.project_seg.conv.bias"] == 1


@pytest.mark.tiny
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(flags, tmp_path):
    settings = flags(max_steps=2, checkpoint_save_interval=1, resume="auto")
    train(settings).succeed()
    expected, folder = latest(tmp_path / "run"), tmp_path / "run/ckpt"
    (folder / "step-00000002/optimizer.safetensors").write_bytes(b"")
    output = train(settings).succeed()
    assert "step-00000002 is damaged" in output
    assert "at step 1" in output
    assert not changed(latest(tmp_path / "run").weights, expected.weights)

    for checkpoint in checkpoints_in(folder):
        (checkpoint / "checkpoint.json").unlink()
    assert "No whole checkpoint is left" in train(settings).fail()


def train_on_a_full_disk(flags, limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    command.main(flags)


@pytest.mark.tiny
def test_a_full_disk_leaves_the_last_checkpoint_alone(flags, tmp_path):
    settings, folder = {"keep_checkpoints": 1, "resume": "auto"}, tmp_path / "run/ckpt"
    train(flags(max_steps=1, **settings)).succeed()
    # The weights fit, and Adam's state does not.
    limit = (folder / "step-00000001/optimizer.safetensors").stat().st_size * 9 // 10
    ranks = Ranks(train_on_a_full_disk, flags(max_steps=2, **settings), limit, ranks=2)
    for rank in range(2):
        assert "Cannot write" in ranks.fail(rank)
    assert sorted(p.name for p in folder.iterdir()) == [
        ".lock",
        "epoch-0.pth",
        "run.json",
        "step-00000001",
        "zero_to_fp32.py",
    ]
    assert read_checkpoint(folder / "step-00000001").state["progress"]["step"] == 1


@pytest.mark.tiny
def test_two_jobs_cannot_share_a_folder(flags, tmp_path):
    first = train(flags(resume="auto", epoch_end=999))
    first.wait_for(lambda: metrics(tmp_path / "run"))
    assert "Another running job" in train(flags(resume="auto")).fail()


def train_into_a_save(flags, folder, name):
    """Stand still in a save that is not the first, once its file of this name is written."""
    write = atomic._write_through

    def write_and_stand_still(path, content):
        write(path, content)
        if path.name == name and checkpoints_in(folder):
            signal.raise_signal(signal.SIGSTOP)

    atomic._write_through = write_and_stand_still
    command.main(flags)


@pytest.mark.parametrize(
    ("variant", "teacher", "steps", "kills", "ranks"),
    [("tiny_binary", "tiny", 8, 2, 1), slow("bimobilenet", "full", 24, 20, 2)],
    ids=["short", "long"],
    indirect=["teacher"],
)
def test_sigkills_at_random_moments_change_nothing(
    flags, distilling, tmp_path, variant, steps, kills, ranks
):
    """Every other kill lands in a save; the rest anywhere from start-up on."""
    settings = {
        "model_variant": variant,
        "config": zero(2),
        "num_workers": 1,
        "max_steps": steps,
        "checkpoint_save_interval": 1,
        "keep_checkpoints": 2,
        "resume": "auto",
        **distilling,
    }
    started = time.monotonic()
    train(flags("whole", **settings), ranks=ranks).succeed()
    iteration = (time.monotonic() - started) / steps

    rng, folder = random.Random(0), tmp_path / "killed/ckpt"
    killed = flags("killed", **settings)
    for kill in range(kills):
        rows, in_a_save = len(metrics(tmp_path / "killed")), kill % 2 == 0
        if in_a_save:
            name = rng.choice(["weights.safetensors", "optimizer.safetensors"])
            job = Ranks(train_into_a_save, killed, folder, name, ranks=ranks)
            saver = psutil.Process(job.processes[0].pid)
            job.wait_for(lambda saver=saver: saver.status() == psutil.STATUS_STOPPED)
        elif kill % 4 == 1:
            job = train(killed, ranks=ranks)
            job.wait_for(lambda rows=rows: len(metrics(tmp_path / "killed")) > rows)
            time.sleep(rng.uniform(0.3, 1) * iteration)
        else:
            job = train(killed, ranks=ranks)
            time.sleep(rng.uniform(0.2, 2) * iteration)
        victims = [psutil.Process(p.pid) for p in job.processes.values() if p.is_alive()]
        workers = [child for victim in victims for child in victim.children()]
        for victim in victims:
            victim.send_signal(signal.SIGKILL)
        wait_until(lambda gone=victims + workers: not any(map(running, gone)))
        if in_a_save:
            assert any(folder.glob(f".partial-*/{name}"))
        for checkpoint in checkpoints_in(folder):
            read_checkpoint(checkpoint)

    train(killed, ranks=ranks).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "killed")
    assert names(folder) == names(tmp_path / "whole/ckpt")
    assert not any(folder.glob(".partial-*"))
    for plain in folder.glob("*.pth"):
        assert not changed(read_weights(plain), read_weights(tmp_path / "whole/ckpt" / plain.name))
