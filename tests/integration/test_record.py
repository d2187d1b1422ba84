"""A run knows what it is made from, and all that it reuses is checked against that."""

import errno
import json
import resource
import shutil
from unittest import mock

import pytest
import torch
import yaml

from mattekd import MattekdError
from mattekd.console import show_messages
from mattekd.model import MattingNetwork
from mattekd.storage import atomic
from mattekd.storage.checkpoint import checkpoints_in
from mattekd.storage.weights import read_adapters, read_weights, write_weights
from mattekd.training import schedule
from tests.support import tiny
from tests.support.jobs import changed, latest
from tests.support.processes import metrics, tiny_flags
from tests.support.runs import run_here


@pytest.fixture
def run(data, cluster, tmp_path):
    def run(*words, stop_at=None, **settings):
        show_messages()
        own = {"model_variant": "tiny", "passes": "matting", "max_steps": 2, "resume": "auto"}
        flags = tiny_flags(settings.pop("prefix", data), tmp_path, **own | settings)
        return run_here(cluster, [*flags, f"--plugin={tiny.__file__}", *words], stop_at)

    return run


def network(path, seed):
    torch.manual_seed(seed)
    write_weights(path, MattingNetwork("tiny").state_dict())
    return path


def clean(folder):
    for checkpoint in list(folder.rglob("step-*")):
        shutil.rmtree(checkpoint)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.pth")}


@pytest.mark.parametrize("setting", ["teacher_checkpoint", "checkpoint"])
def test_a_file_is_known_by_its_content(run, tmp_path, setting):
    own = {"distill": setting != "checkpoint", "max_steps": 9}
    run(**own, **{setting: network(tmp_path / "a.pth", 1)}, stop_at=1)
    own[setting] = (tmp_path / "a.pth").rename(tmp_path / "moved.pth")
    assert run(**own, stop_at=2).step == 2
    network(own[setting], 2)
    with pytest.raises(MattekdError, match=r"has changed \(.*moved\.pth\).*--accept-changes"):
        run(**own)
    assert run(**own, accept_changes=True, stop_at=3).step == 3
    assert any("moved.pth" in said for step, said in latest(tmp_path).state["changes"] if step == 2)


def test_a_plugin_is_known_by_its_code_and_by_what_it_imports(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_bits.py").write_text("BITS = 4")
    (tmp_path / "mine.py").write_text("import torch\nfrom my_bits import BITS")
    run(f"--plugin={tmp_path / 'mine.py'}", stop_at=1)
    assert "mine.py" in (tmp_path / "log/starts.jsonl").read_text()
    (tmp_path / "my_bits.py").write_text("BITS = 1")
    with pytest.raises(MattekdError, match=r"--plugin has changed \(.*mine\.py"):
        run(f"--plugin={tmp_path / 'mine.py'}")


def test_labels_are_made_again_when_a_plugged_teachers_code_changes(run, data, tmp_path):
    code = (
        "import torch\nfrom mattekd.distill.teachers import register_teacher\n"
        "@register_teacher('mine')\nclass Mine(torch.nn.Module):\n"
        "    def forward(self, src): return torch.full_like(src[:, :, :1], {})"
    )
    footage = {"unlabeled": data / "SuperviselyPersonDataset/img", "labels": tmp_path / "labels"}
    for number, alpha in enumerate((0.8, 0.9, 0.9)):
        (tmp_path / "mine.py").write_text(code.format(alpha))
        places = {"checkpoint_dir": tmp_path / str(number), "teacher_checkpoint": "mine"}
        run(
            f"--plugin={tmp_path / 'mine.py'}", passes="unlabeled", max_steps=1, **footage, **places
        )
    assert len(list((tmp_path / "labels").iterdir())) == 2


def test_a_set_that_is_no_longer_found_stops_a_resume(run, own_data):
    run(prefix=own_data, passes=None, stop_at=1)
    shutil.rmtree(own_data / "YouTubeVIS")
    with pytest.raises(MattekdError, match="set seg_video is no longer found"):
        run(prefix=own_data, passes=None)


@pytest.mark.parametrize("cleaned", [False, True])
def test_a_finished_run_is_neither_trained_anew_nor_passed_off_as_another(run, tmp_path, cleaned):
    first, teacher = run(disable_validation=False), network(tmp_path / "teacher.pth", 1)
    before = contents(tmp_path)
    if cleaned:
        clean(tmp_path)
    assert run(disable_validation=False, batch_size_per_gpu=2) == first
    with pytest.raises(MattekdError, match="finished run, and since then --distill was False"):
        run(distill=True, teacher_checkpoint=teacher)
    assert run(distill=True, teacher_checkpoint=teacher, accept_changes=True).finished
    assert not yaml.safe_load((tmp_path / "log/settings.yaml").read_text())["distill"]
    assert not changed(read_weights(tmp_path / "ckpt"), read_weights(first.weights))
    if cleaned:
        with pytest.raises(MattekdError, match="checkpoints are gone"):
            run(max_steps=3)
        (tmp_path / "ckpt/run.json").unlink()  # As the releases left it.
        with pytest.raises(MattekdError, match=r"holds epoch-0\.pth, but no checkpoint"):
            run()
    assert contents(tmp_path) == before


def test_stages_go_on_from_a_cleaned_one_and_keep_their_adapters(run, tmp_path, capsys):
    (stages := tmp_path / "stages").mkdir()
    (stages / "1.yaml").write_text("epoch_end: 1")
    own = {"distill": True, "teacher_checkpoint": network(tmp_path / "t.pth", 1), "max_steps": 1}
    first = run(f"--stages={stages}", **own).weights
    clean(tmp_path)
    (stages / "2.yaml").write_text("epoch_start: 1\nlearning_rate_adapters: 0")
    second = run(f"--stages={stages}", **own).weights
    assert not changed(read_adapters(first), read_adapters(second))
    before = contents(tmp_path)
    clean(tmp_path / "ckpt/2")
    assert run(f"--stages={stages}", **own).weights == second
    assert contents(tmp_path) == before
    assert not checkpoints_in(tmp_path / "ckpt/2")
    assert not changed(read_weights(tmp_path / "ckpt"), read_weights(second))
    run(f"--stages={stages}", **own, dry_run=True, checkpoint_dir=tmp_path / "dry")
    assert "adapters start afresh" not in capsys.readouterr().out


def test_a_codebook_is_reused_only_for_its_teacher_and_its_tap(run, tmp_path):
    teacher = network(tmp_path / "teacher.pth", 1)
    own = {"passes": "codebook", "codebook": tmp_path / "book.npy", "teacher_checkpoint": teacher}
    run(**own, codebook_size=4)
    own |= {"checkpoint_dir": tmp_path / "other", "seed": 5}
    assert run(**own, codebook_size=4).finished
    assert not (tmp_path / "other").exists()
    with pytest.raises(MattekdError, match="has 4 vectors"):
        run(**own, codebook_size=5)
    with pytest.raises(MattekdError, match="--codebook-tap was f4, and is f3"):
        run(**own, codebook_size=4, codebook_tap="f3")
    network(teacher, 2)
    with pytest.raises(MattekdError, match="the teacher 'matting' has changed"):
        run(**own, codebook_size=4)


def test_best_weights_that_no_checkpoint_knows_of_are_kept(run, tmp_path):
    own = {"disable_validation": False, "validation_interval": 1, "lr": 1e-2, "keep_checkpoints": 9}
    early = run(**own, max_steps=1)
    late = run(**own, max_steps=6)
    assert late.best_scores["valid_pha_mad"] < early.best_scores["valid_pha_mad"]
    best = read_weights(late.best_weights["valid_pha_mad"])
    shutil.rmtree(tmp_path / "ckpt/step-00000006")
    (tmp_path / "ckpt/run.json").unlink()
    resumed = run(**own | {"lr": 1e-9}, max_steps=2)
    assert resumed.best_scores == pytest.approx(late.best_scores)
    assert not changed(read_weights(resumed.best_weights["valid_pha_mad"]), best)
    moved = run(
        **own | {"lr": 1e-9}, max_steps=3, resume=tmp_path / "ckpt", checkpoint_dir=tmp_path / "new"
    )
    assert not changed(read_weights(moved.best_weights["valid_pha_mad"]), best)


@pytest.mark.parametrize("length", [None, 6])
@pytest.mark.parametrize(("first", "then"), [(4, 2), (4, 12)])
def test_another_batch_size_ends_on_the_same_schedule(run, tmp_path, first, then, length):
    own = {"lr_schedule": "polynomial", "lr_power": 1, "lr": 6e-4, "epoch_end": 2}
    own |= {"max_steps": None, "schedule_steps": length}
    run(**own, batch_size_per_gpu=first, stop_at=3)
    run(**own, batch_size_per_gpu=then)
    rates = [round(row["learning_rate/aspp"] * 1e4) for row in metrics(tmp_path)]
    assert rates == [6, 5, 4, *([3, 3, 2, 2, 1, 1] if then == 2 else [3])]


def test_a_schedule_in_minutes_ends_with_them_across_a_resume(run, tmp_path):
    """Each iteration takes a minute by this clock."""
    clock = mock.Mock(monotonic=lambda: 60.0 * len(metrics(tmp_path)))
    own = {"lr_schedule": "polynomial", "lr_power": 1, "lr": 5e-4, "max_steps": None}
    with mock.patch.object(schedule, "time", clock), mock.patch("mattekd.training.job.time", clock):
        assert not run(**own, schedule_minutes=5, stop_at=2).finished
        assert run(**own, schedule_minutes=5).finished
    assert [round(row["learning_rate/aspp"] * 1e4) for row in metrics(tmp_path)] == [5, 4, 3, 2, 1]


def test_only_the_newest_epochs_are_kept_if_asked_for(run, tmp_path):
    run(batch_size_per_gpu=12, max_steps=4, keep_epochs=2)
    assert sorted(path.name for path in contents(tmp_path)) == ["epoch-2.pth", "epoch-3.pth"]


def test_a_new_run_leaves_nothing_of_the_old_one_beside_its_own(run, tmp_path):
    run(batch_size_per_gpu=12, disable_validation=False)
    run(max_steps=1, resume=None, checkpoint=network(tmp_path / "start.pth", 1))
    assert [path.name for path in (tmp_path / "ckpt").glob("*.pth")] == ["epoch-0.pth"]
    assert len(contents(tmp_path / "ckpt/earlier-1")) == 4


def test_a_full_log_disk_blocks_no_resume_and_is_said_once(run, tmp_path, capsys):
    run(max_steps=1)
    limit, before = 1 << 22, resource.getrlimit(resource.RLIMIT_FSIZE)
    for log in (tmp_path / "log").glob("*.jsonl"):
        log.write_bytes(log.read_bytes().rjust(limit - 10))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        assert run(max_steps=2).finished
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert capsys.readouterr().out.count("--log-dir failed: No space left") == 1
    run(max_steps=3)
    starts = map(json.loads, (tmp_path / "log/starts.jsonl").read_text().splitlines())
    assert [start["step"] for start in starts] == [0, 2]
    assert [row["step"] for row in metrics(tmp_path)] == [0, 2]


def test_logs_that_cannot_be_set_aside_are_left_whole(run, tmp_path):
    run(max_steps=1)
    before = {path: path.read_bytes() for path in (tmp_path / "log").iterdir()}
    with mock.patch.object(atomic, "new_archive", side_effect=OSError(errno.ENOSPC, "Full")):
        assert run(checkpoint_dir=tmp_path / "second").finished
    assert {path: path.read_bytes() for path in (tmp_path / "log").iterdir()} == before
