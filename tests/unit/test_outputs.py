import os
import signal

import pytest

from mattekd import MattekdError
from mattekd.exiting import one_line_failures
from mattekd.storage import atomic
from mattekd.storage.outputs import check_outputs


def test_no_name_of_an_input_may_be_an_output(tmp_path):
    (photo := tmp_path / "me.png").touch()
    (tmp_path / "soft.png").symlink_to(photo)
    (tmp_path / "hard.png").hardlink_to(photo)
    (tmp_path / "here").symlink_to(tmp_path)
    for name in ("me.png", "soft.png", "hard.png", "here/me.png", "new/../me.png"):
        with pytest.raises(MattekdError, match=r"--out: .* is an input \(--in\)"):
            check_outputs({"--out": tmp_path / name}, {"--in": [photo], "--other": None})
    check_outputs({"--out": photo}, {"--in": tmp_path})


def test_outputs_spare_each_other_and_weights(tmp_path):
    (tmp_path / "step-1").mkdir()
    for name in ("w.pth", "step-1/checkpoint.json", "step-1/weights.safetensors"):
        (tmp_path / name).touch()
    for name, message in {
        "x/../a.json": r"another output \(--json\)",
        "w.pth": "holds weights",
        "w.pth/a.csv": "is not a folder",
        "step-1": "is a folder",
        "step-1/a.csv": "inside an engine checkpoint",
    }.items():
        with pytest.raises(MattekdError, match=message):
            check_outputs({"--json": tmp_path / "a.json", "--csv": tmp_path / name}, {})
    check_outputs({"--output": tmp_path / "w.pth"}, {}, writes_weights=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("link", "is a link"),
        ("dead", "is a link"),
        ("loop", "is a link"),
        ("dead/a.json", "dead is a link that leads nowhere"),
        ("pipe", "is a device or a pipe"),
        ("kept", "is write-protected"),
    ],
)
def test_only_a_plain_file_that_may_be_written_is_replaced(tmp_path, name, message):
    (tmp_path / "plain").touch()
    (tmp_path / "kept").touch(0o444)
    os.mkfifo(tmp_path / "pipe")
    for link, target in (("link", "plain"), ("dead", "gone"), ("loop", "loop"), ("here", ".")):
        (tmp_path / link).symlink_to(target)
    with pytest.raises(MattekdError, match=message):
        check_outputs({"--json": tmp_path / name}, {})
    check_outputs({"--json": tmp_path / "here/plain"}, {})


def test_a_private_file_stays_private(tmp_path):
    for name in "ab":
        (tmp_path / name).touch(0o600)
    atomic.write_file(tmp_path / "a", b"new")
    with atomic.staged_folder(tmp_path) as partial:
        (partial / "b").write_bytes(b"new")
    found = [(path.read_bytes(), path.stat().st_mode & 0o777) for path in tmp_path.iterdir()]
    assert found == [(b"new", 0o600)] * 2


def test_removing_a_linked_folder_removes_the_link_alone(tmp_path):
    atomic.write_folder(tmp_path / "moved", {"a": b"kept"})
    (tmp_path / "step-1").symlink_to("moved")
    atomic.remove_folder(tmp_path / "step-1")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "moved"]


def test_a_folder_that_exists_is_written_without_touching_its_parent(tmp_path):
    (out := tmp_path / "out").mkdir()
    with atomic.staged_folder(out) as partial:
        (partial / "0.png").touch()
        assert list(tmp_path.iterdir()) == [out]
    assert list(out.iterdir()) == [out / "0.png"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("stage", [atomic.staged, atomic.staged_folder])
def test_a_signal_gives_one_line_and_leaves_nothing(tmp_path, capsys, number, stage):
    @one_line_failures()
    def command():
        with stage(tmp_path / "new/out") as partial:
            partial.touch()
            os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    with pytest.raises(SystemExit, match=str(128 + number)):
        command()
    assert capsys.readouterr().err == f"mattekd: stopped by {number.name}.\n"
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(number) == before


def test_errors_that_the_user_can_act_on_give_one_line(tmp_path):
    import torch

    (tmp_path / "loop").symlink_to("loop")
    for fail, message in (
        (lambda: (tmp_path / "loop").resolve(strict=True), "loop"),
        (lambda: bytearray(2**60), "Out of memory"),
        (lambda: torch.empty(2**58), "Out of memory"),
        ((tmp_path / "gone").read_bytes, "gone: No such file"),
    ):
        with pytest.raises(SystemExit, match=message), one_line_failures():
            fail()
    with pytest.raises(SystemExit, match=r"needs av.*\[video\]"), one_line_failures():
        raise ModuleNotFoundError(name="av")
    with pytest.raises(ZeroDivisionError), one_line_failures():
        _ = 1 / 0
