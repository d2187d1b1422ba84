"""A run continues only what it should, and replaces nothing of another's."""

import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mattekd import MattekdError, cli
from mattekd.console import show_messages
from mattekd.storage.checkpoint import update_state
from mattekd.storage.weights import read_weights
from mattekd.training.reporting.log_files import LogFile
from tests.support.jobs import changed
from tests.support.processes import ROOT, metrics, wait_until, zero
from tests.support.runs import run_here


@pytest.fixture
def run(flags, cluster, capsys):
    """Return a function that trains in this process, and returns what was printed."""

    def run(*words, **settings):
        show_messages()
        own = {"passes": "matting", "max_steps": 1, "model_variant": "tiny"}
        run_here(cluster, [*flags(**own | settings), *words])
        return capsys.readouterr().out

    return run


def test_a_later_stage_starts_again_when_an_earlier_one_has_changed(run, tmp_path):
    (stages := tmp_path / "stages").mkdir()
    (stages / "2.yaml").write_text("max_steps: 1")
    folder, counter = tmp_path / "run/ckpt", "aspp.aspp1.1.num_batches_tracked"

    def train(first_steps):
        (stages / "1.yaml").write_text(f"max_steps: {first_steps}")
        output = run(f"--stages={stages}", resume="auto", max_steps=None)
        cli.main(["convert", str(folder), str(tmp_path / "w.pth")])
        assert read_weights(tmp_path / "w.pth")[counter] == first_steps + 1
        return "the result of stage 1 has changed" in output

    assert [train(1), train(1), train(2)] == [False, False, True]
    assert read_weights(folder / "2/earlier-1")[counter] == 2
    # The release recorded no checksums.
    last = folder / "2/step-00000001"
    update_state(last, {"layout": {}})
    assert train(3)

    shutil.copytree(folder / "1", folder / "other")
    with pytest.raises(MattekdError, match="holds several runs: 1, 2, other"):
        read_weights(folder)


def test_a_run_spares_the_files_of_another(run, tmp_path):
    folder, logs = tmp_path / "run/ckpt", tmp_path / "run/log"
    run()
    weights = read_weights(folder)
    with pytest.raises(MattekdError, match="another kind of run"):
        run(passes="fusion", resume="auto", checkpoint=folder / "epoch-0.pth", max_steps=5)
    for teacher in (folder, folder / "epoch-0.pth", folder / "step-00000001"):
        with pytest.raises(MattekdError, match=r"is an input \(--teacher-checkpoint\)"):
            run(distill=True, teacher_checkpoint=teacher, resume="auto", max_steps=2)
    assert not changed(read_weights(folder), weights)

    assert "another run" not in run(resume="auto", max_steps=2)
    lines = (logs / "metrics.jsonl").read_text()
    assert "logs of another run" in run(checkpoint_dir=tmp_path / "second")
    assert (logs / "earlier-1/metrics.jsonl").read_text() == lines
    (row,) = metrics(tmp_path / "run")
    board = EventAccumulator(str(logs)).Reload()
    assert [event.value for event in board.Scalars("loss_scale")] == [row["loss_scale"]]
    assert board.Tags()["images"]


@pytest.mark.parametrize("name", ["ckpt/epoch-0.pth", "ckpt/best-loss.pth", "log/settings.yaml"])
def test_a_run_replaces_no_link(run, tmp_path, name):
    (link := tmp_path / "run" / name).parent.mkdir(parents=True)
    link.symlink_to("elsewhere")
    with pytest.raises(MattekdError, match=f"{name} is a link"):
        run(resume="auto")
    assert link.is_symlink()


def test_a_run_prints_what_differs_and_then_its_notices(run):
    output = run(lr_schedule="cosine", schedule_steps=1, max_steps=2, unlabeled="unused")
    assert output.startswith("Settings that differ from the defaults:")
    assert "  --lr-schedule cosine\n" in output
    assert "--lr-power" not in output
    assert output.index("Versions:") < output.index("Notice: --unlabeled is not used")
    assert "the last 1 of this run have a learning rate of 0" in output


def test_the_bar_of_a_timed_run_never_counts_its_endless_epochs(flags, cluster, capsys):
    own = {"passes": "matting", "model_variant": "tiny", "disable_progress_bar": False}
    run_here(cluster, flags(schedule_minutes=1e-4, epoch_end=10**6, **own))
    assert set(re.findall(r"\d+/\d+", capsys.readouterr().err)) == {"1/1"}


def test_a_step_that_fp16_skips_is_said(run):
    config = zero(0, "fp16")
    config["fp16"]["initial_scale_power"] = 30
    assert "fp16 overflowed, so the lr pass skips step 0" in run(config=config)


def test_a_full_log_disk_drops_whole_entries(tmp_path):
    file, limits = LogFile(tmp_path / "log"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        file.write(b"first\n")
        with pytest.raises(OSError, match="No space left"):
            file.write(b"second\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.write(b"last\n")
    assert (tmp_path / "log").read_bytes() == b"first\nlast\n"


def test_ctrl_c_while_torch_loads_gives_one_line(flags):
    command = [sys.executable, "train_ds.py", *flags()]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: "libtorch_cpu" in Path(f"/proc/{process.pid}/maps").read_text())
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == "mattekd: stopped by SIGINT.\n"


def test_the_demo_spares_a_users_weights(tmp_path):
    (tmp_path / "teacher.pth").touch()
    with pytest.raises(SystemExit, match=r"teacher\.pth is not an earlier result"):
        cli.main(["demo", f"--output={tmp_path}"])
