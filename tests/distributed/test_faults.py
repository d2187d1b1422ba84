"""Every way to end early: asked to, or by a fault."""

import os
import resource
import signal

import psutil
import pytest

from mattekd.storage.weights import read_weights, write_weights
from mattekd.training import command
from mattekd.training.trainer import Trainer
from tests.support.jobs import latest
from tests.support.processes import Ranks, metrics, running, train, wait_until, zero

ENDLESS = {"epoch_end": 9999}


def under_way(flags, tmp_path, **settings):
    job = train(flags(**ENDLESS, **settings), ranks=2)
    job.wait_for(lambda: metrics(tmp_path / "run"))
    return job


@pytest.mark.parametrize(("number", "rank"), [("SIGTERM", 1), ("SIGINT", 0), ("SIGUSR1", 1)])
@pytest.mark.tiny
def test_a_signal_to_one_ranks_process_group_saves_and_stops_all(flags, tmp_path, number, rank):
    job = under_way(flags, tmp_path, num_workers=1)
    (worker,) = psutil.Process(job.processes[rank].pid).children()
    job.signal(signal.Signals[number], rank)
    assert f"rank {rank} received {number}" in job.succeed()
    assert latest(tmp_path / "run").state["progress"]["step"] == len(metrics(tmp_path / "run"))
    assert not running(worker)


@pytest.mark.tiny
def test_max_minutes(flags, tmp_path):
    assert "--max-minutes" in train(flags(max_minutes=0.001, **ENDLESS), ranks=2).succeed()
    assert latest(tmp_path / "run").state["progress"]["step"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefix": "nowhere"}, "--prefix: nowhere is not a folder"),
        ({"seq_length_lr": "x"}, "--seq-length-lr must be a whole number"),
        ({"deepspeed_config": "nowhere.json"}, "Cannot read nowhere.json"),
        ({"config": {"fp16": {"enable": True}}}, '"fp16.enable" is not a key'),
        ({"checkpoint": "nowhere.pth"}, "--checkpoint: Cannot read nowhere.pth"),
        ({"checkpoint": __file__}, "is damaged, or is not a weights file"),
        ({"resume": "nowhere"}, "--resume: nowhere is not an engine checkpoint"),
        ({"distill": True}, "or give --teacher-checkpoint"),
        ({"log_dir": f"{__file__}/log"}, "--log-dir: Cannot write into"),
        ({"checkpoint_dir": f"{__file__}/ckpt"}, "--checkpoint-dir"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
@pytest.mark.tiny
def test_bad_input_gives_one_message_on_every_rank(flags, settings, message):
    # One of each kind: found by the flags, by all ranks, by a node's first, and by rank 0 alone.
    ranks = 2 if settings.keys() & {"seq_length_lr", "checkpoint", "distill", "log_dir"} else 1
    job = train(flags(**settings), ranks=ranks)
    for rank in range(ranks):
        assert message in job.fail(rank)


def test_a_checkpoint_of_another_variant_is_named(flags, teacher):
    message = train(flags(model_variant="bimobilenet", checkpoint=teacher)).fail()
    assert "it holds a mobilenetv3. Missing: backbone.feature.0.conv1.weight" in message


def train_with_own_data(flags, prefixes):
    command.main([*flags, f"--prefix={prefixes[int(os.environ['RANK'])]}"])


@pytest.mark.tiny
def test_data_that_one_node_lacks_ends_the_job_on_all(flags, data, own_data):
    (own_data / "YouTubeVIS/train/instances.json").unlink()
    for prefix, message in (("nowhere", "On rank 1: --prefix"), (own_data, "nodes' data differ")):
        job = Ranks(train_with_own_data, flags(), [data, prefix], ranks=2)
        for rank in range(2):
            assert message in job.fail(rank)


@pytest.mark.tiny
def test_one_ranks_unreadable_file_is_named_by_all(flags, data, own_data):
    for frame in own_data.glob("YouTubeVIS/train/JPEGImages/*/*"):
        frame.write_text("not a picture")
    job = Ranks(train_with_own_data, flags(), [data, own_data], ranks=2)
    for rank in range(2):
        assert f"Cannot read {own_data}/YouTubeVIS" in job.fail(rank)


@pytest.mark.parametrize(("precision", "skips"), [("fp32", 2), ("fp16", 4)])
@pytest.mark.tiny
def test_a_run_of_non_finite_steps_ends_the_job(flags, teacher, tmp_path, precision, skips):
    weights = read_weights(teacher)
    weights["project_seg.conv.weight"].fill_(3e38)  # Finite, or the file would be refused.
    write_weights(tmp_path / "huge.pth", weights)
    config = zero(1, precision)
    config["fp16"] = config.get("fp16", {}) | {"initial_scale_power": 2}
    settings = {"checkpoint": tmp_path / "huge.pth", "max_skipped_steps": 2}
    message = train(flags(config=config, **settings)).fail()
    assert "The seg_video pass had a non-finite loss or gradient 2 times in a row" in message
    assert "YouTubeVIS/train/JPEGImages/" in message
    # In fp16 the scale first falls from 4 to 1, and only the skips after that count.
    assert metrics(tmp_path / "run")[-1]["skipped_steps"] == skips


@pytest.mark.tiny
def test_a_rank_that_dies_is_named(flags, tmp_path):
    job = under_way(flags, tmp_path)
    job.signal(signal.SIGKILL, rank=1)
    assert "Rank 1 on" in job.fail(0)


def train_on_a_disk_that_stalls(flags, prefixes):
    """It stalls once the data is listed, which reads some files too."""
    run = Trainer.run

    def stall_and_run(trainer):
        for frame in prefixes[1].glob("YouTubeVIS/train/JPEGImages/*/*"):
            if os.environ["RANK"] == "1":
                frame.unlink()
                os.mkfifo(frame)
        run(trainer)

    Trainer.run = stall_and_run
    train_with_own_data(flags, prefixes)


@pytest.mark.slow
@pytest.mark.tiny
def test_a_read_that_hangs_ends_every_rank_and_worker(flags, data, own_data):
    settings = flags(distributed_timeout=10, num_workers=1)
    job = Ranks(train_on_a_disk_that_stalls, settings, [data, own_data], ranks=2)
    (worker,) = job.wait_for(psutil.Process(job.processes[1].pid).children)
    for rank in range(2):
        assert "rank 1 on" in job.fail(rank)
        assert "loading data for the seg_video pass of step 0" in job.fail(rank)
    wait_until(lambda: not running(worker))


@pytest.mark.parametrize(
    ("present", "message"), [(0, "Rank(s) 1 of 2 did not join"), (1, "Rank 0 did not answer")]
)
def test_a_node_that_never_joins_is_named(flags, present, message):
    assert message in train(flags(distributed_timeout=1), ranks=2, only=[present]).fail(present)


@pytest.mark.tiny
def test_a_killed_worker_is_reported(flags, tmp_path):
    job = train(flags(num_workers=1, **ENDLESS))
    job.wait_for(lambda: metrics(tmp_path / "run"))
    psutil.Process(job.processes[0].pid).children()[0].kill()
    assert "lower --num-workers" in job.fail()


def train_in_little_memory(flags):
    limit = psutil.Process().memory_info().vms + (1500 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    command.main(flags)


def test_out_of_memory_says_what_to_lower(flags):
    message = Ranks(train_in_little_memory, flags(resolution_lr=2048, seq_length_lr=4)).fail()
    assert "Out of memory while running the lr pass of step 0" in message
    assert "--seq-length-lr" in message


@pytest.mark.slow
def test_memory_stays_flat_over_1000_iterations(flags, distilling, tmp_path):
    settings = {"num_workers": 1, "disable_validation": False, "validation_interval": 100}
    job = train(
        flags(
            max_steps=1000,
            batch_size_per_gpu=1,
            seq_length_lr=2,
            epoch_end=999,
            log_train_images_interval=50,
            **settings,
            **distilling,
        )
    )
    rank, used = psutil.Process(job.processes[0].pid), {}
    for step in range(50, 1000, 50):
        job.wait_for(
            lambda step=step: any(r["step"] >= step for r in metrics(tmp_path / "run")[-2:])
        )
        used[step] = sum(p.memory_full_info().pss for p in (rank, *rank.children())) / 2**20
    job.succeed()
    peaks = [row["peak_memory_mib"] for row in metrics(tmp_path / "run") if "loss_scale" in row]
    print(f"MiB in use by step: {used}; peak at steps 250 and 999: {peaks[250]}, {peaks[999]}")
    assert peaks[999] < 1.05 * peaks[250]
