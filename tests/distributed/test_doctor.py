"""`mattekd doctor`, on the CPU and on the simulated GPU, healthy and with planted faults."""

import os

import pytest
import torch
import torch.distributed as dist

from mattekd import MattekdError, cli
from mattekd.distill.teachers.frozen import Teacher
from mattekd.workflows.doctor import trials
from tests.support.processes import PATIENCE, Ranks, free_port, launch


def _examine(output, fault=None):
    trials._TIMED["cuda"] = ("fp16", 64, 2)  # A simulated GPU is no faster than its CPU.
    trials._SECONDS_TO_TIME = 0.01
    kept = fault and fault()  # noqa: F841  (A library's kernels last as long as it does.)
    cli.main(["doctor", f"--output={output}"])


@pytest.mark.slow
@pytest.mark.parametrize("simulated_gpu", [False, True])
def test_two_nodes_pass(request, tmp_path, simulated_gpu):
    if simulated_gpu:
        request.getfixturevalue("simulation")
    options = {"simulated_gpu": simulated_gpu, "ranks": 2}
    options["environment"] = lambda rank: {"LOCAL_RANK": 0, "GROUP_RANK": rank}
    output = Ranks(_examine, tmp_path / "report.txt", **options).succeed()
    report = (tmp_path / "report.txt").read_text()
    assert report.endswith("All checks passed.\n")
    assert report in output
    assert "2 rank(s) on 2 node(s)" in report
    assert ("Simulated GPU" in report) == simulated_gpu
    assert [path.name for path in tmp_path.iterdir()] == ["report.txt"]


def test_one_rank_passes_and_leaves_only_its_report(tmp_path):
    (report := tmp_path / "report.txt").write_text("mattekd doctor\nFAULT: an earlier one")
    Ranks(_examine, report).succeed()
    assert report.read_text().endswith("All checks passed.\n")
    for name in ("fp32", "fp16", "fp16 in ZeRO 2", "bf16"):
        assert f"  {name}: the loss" in report.read_text()
    assert list(tmp_path.iterdir()) == [report]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "deepspeed --num_accelerators=2 --master_port={} --module",
        "torchrun --nproc_per_node=2 --master_addr=127.0.0.1 --master_port={} --module",
    ],
)
def test_a_launcher_starts_it(tmp_path, launcher):
    words = [*launcher.format(free_port()).split(), "mattekd", "doctor"]
    process = launch(*words, log=tmp_path / "log", cwd=tmp_path)
    assert process.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
    assert "2 rank(s) on 1 node(s)" in (tmp_path / "doctor.txt").read_text()


def _a_link_that_spoils_values():
    all_reduce = dist.all_reduce

    def spoiling(values, **options):
        all_reduce(values, **options)
        if dist.get_rank() == 1 and values.numel() > 1000:
            values[-1] += 1

    dist.all_reduce = spoiling


def _a_card_that_doubles_a_gradient():
    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "threshold_backward", lambda g, x, at: 2 * g * (x > at), "CUDA", allow_override=True
    )
    return library


def _a_teacher_that_fails():
    def fail(*_, **__):
        raise MattekdError("No teacher runs here.")

    trials._PRECISIONS.clear()
    Teacher.forward = fail


def _workers_that_die():
    trials._PRECISIONS.clear()
    os.register_at_fork(after_in_child=lambda: os._exit(1))


@pytest.mark.parametrize(
    ("fault", "ranks", "named"),
    [
        (_a_link_that_spoils_values, 2, "On rank 1: An all-reduce returned a wrong sum."),
        (_a_teacher_that_fails, 1, "No teacher runs here."),
        (_workers_that_die, 1, "lower --num-workers."),
    ],
)
def test_a_planted_fault_is_named(tmp_path, fault, ranks, named):
    report = tmp_path / "report.txt"
    job = Ranks(_examine, report, fault, ranks=ranks)
    assert all(named in job.fail(rank) for rank in range(ranks))
    assert named in report.read_text().partition("FAULT: ")[2]
    assert list(tmp_path.iterdir()) == [report]


def test_a_card_that_computes_wrongly_is_named(simulation, tmp_path):
    job = Ranks(_examine, tmp_path / "report", _a_card_that_doubles_a_gradient, simulated_gpu=True)
    assert "On rank 0, a step in fp32 gives wrong values." in job.fail()


def test_another_file_is_not_overwritten(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "is not an earlier result" in Ranks(_examine, notes).fail()
    assert notes.read_text() == "mine"
