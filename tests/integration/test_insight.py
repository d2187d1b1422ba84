"""What a run tells of its teachers and of its cost, and the control run without them."""

import json
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from deepspeed.profiling.flops_profiler import get_model_profile

from mattekd.config.flags import parse_flags
from mattekd.console import show_messages
from mattekd.distill.teachers.frozen import Teacher
from mattekd.distill.teachers.plugged import TEACHERS, PluggedTeacher
from mattekd.errors import MattekdError
from mattekd.model import MattingNetwork, load_network
from mattekd.model.blocks.layers import BinaryConv2d
from mattekd.model.parts import STAGES, Call, Mode
from mattekd.training.reporting.status import Workload
from mattekd.training.stopwatch import PARTS, Stopwatch
from mattekd.training.tasks import StepInfo
from tests.support import processes, tiny
from tests.support.jobs import assert_same_training, changed, latest, steps
from tests.support.marks import slow
from tests.support.processes import metrics, zero
from tests.support.runs import run_here


@pytest.mark.parametrize(
    ("more", "teacher"), [([], None), (["--unlabeled=people"], "t.pth"), (["--inherit"], "t.pth")]
)
def test_no_distill_keeps_only_a_teacher_that_has_other_work(tmp_path, more, teacher):
    (tmp_path / "taught.yaml").write_text("teacher_checkpoint: t.pth")
    recipes = ["--config=recipes/distill/matting.yaml", f"--config={tmp_path / 'taught.yaml'}"]
    settings = parse_flags([*recipes, *more, "--no-distill"])[None]
    assert (settings.distill, settings.distill_terms) == (False, None)
    assert settings.as_json()["teacher_checkpoint"] == teacher


@pytest.mark.tiny
def test_the_teachers_engine_is_printed_and_recorded(flags, distilling, cluster, tmp_path, capsys):
    (tmp_path / "t.json").write_text(json.dumps(zero(0, "bf16")))
    show_messages()
    own = {"passes": "matting", "max_steps": 1, "teacher_deepspeed_config": tmp_path / "t.json"}
    run_here(cluster, flags(config=zero(0), **own, **distilling))
    assert re.search("^Teachers' engines: bf16, ZeRO 0$", capsys.readouterr().out, re.MULTILINE)
    start = json.loads((tmp_path / "run/log/starts.jsonl").read_text())
    assert start["teacher_deepspeed"]["bf16"]["enabled"]


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_deepspeeds_profiler_counts_a_binary_convolution(kernel, stride):
    layer, quiet = BinaryConv2d(4, 6, kernel, stride), {"print_profile": False, "as_string": False}
    _, products, _ = get_model_profile(layer, (1, 4, 8, 8), **quiet)
    assert products == 4 * 6 * kernel**2 * (8 // stride) ** 2


TERMS = "{near: {kind: l2, taps: [f2], weight: 3}, far: {kind: standardized, taps: [aspp]}}"


@pytest.fixture
def taught(keyer):
    given = {"model_variant": "tiny_binary", "plugin": tiny.__file__, "distill_terms": TERMS}
    return given | {"distill": True, "teacher_checkpoint": keyer}


def _weigh_by_hand(job):
    """Take a fresh forward pass, with no engine, for each backward pass."""
    task, (current, batches) = job.learner.task, next(steps(job, 1))
    gradients = {}
    for name in ("task", "near", "far"):
        task.train().zero_grad()
        for batch in batches:
            src = current.source(batch)
            with task.distiller.watching(task.links_in("lr"), src.shape[:2]):
                job.learner.teachers.teach(task.distiller.teacher_readers, src, current.call, None)
                own = current.loss(task.network.run(src, current.call), batch)["total"]
                task.distiller.loss()
            pair = {"near": ("near/f2", 3 * 0.5), "far": ("far/aspp", 0.5)}.get(name)
            (own if pair is None else task.distiller.losses[pair[0]] * pair[1]).backward()
        found = [p for p in task.network.parameters() if p.requires_grad]
        flat = torch.cat([(p * 0 if p.grad is None else p.grad).flatten() for p in found])
        dist.all_reduce(flat := flat.detach())
        gradients[name] = flat.double()
    whole = sum(each.norm() for each in gradients.values())
    expected = {}
    for name in ("near", "far"):
        cosine = torch.cosine_similarity(gradients[name], gradients["task"], dim=0)
        expected[f"gradient_share_lr/{name}"] = (gradients[name].norm() / whole).item()
        expected[f"gradient_cosine_lr/{name}"] = cosine.item()
    print("expected", json.dumps(expected))


@pytest.mark.parametrize(
    ("ranks", "stage", "more"),
    [
        (2, 2, {"gradient_accumulation_steps": 2}),
        slow(1, 0, {"activation_checkpointing": True}),
        slow(2, 0, {}),
        slow(2, 1, {}),
    ],
)
def test_the_shares_are_those_of_separate_backward_passes_and_change_no_weight(
    flags, taught, tmp_path, ranks, stage, more
):
    given = taught | {"passes": "matting", "max_steps": 2, "distill_weight": 0.5} | more
    by_hand = flags("plain", **given, config=zero(0))
    said = processes.with_job(_weigh_by_hand, by_hand, ranks=ranks).succeed()
    expected = json.loads(re.search("^expected (.*)", said, re.MULTILINE)[1])
    loud = {"log_gradient_interval": 1, "log_train_images_interval": 1, "profile": True}
    processes.train(flags("loud", **given, **loud, config=zero(stage)), ranks=ranks).succeed()
    first = metrics(tmp_path / "loud")[0]
    assert {tag: first[tag] for tag in expected} == pytest.approx(expected, abs=1e-4)
    quiet = {"log_gradient_interval": 0, "log_train_loss_interval": 100}
    processes.train(flags("quiet", **given, **quiet, config=zero(stage)), ranks=ranks).succeed()
    assert not any("gradient_" in tag for row in metrics(tmp_path / "quiet") for tag in row)
    assert_same_training(tmp_path / "loud", tmp_path / "quiet")
    (trace,) = (tmp_path / "loud/log").glob("trace.*.json")
    assert set(PARTS) <= {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


@pytest.mark.slow
def test_the_shares_in_fp16_are_those_in_fp32(flags, taught, cluster, tmp_path):
    given = taught | {"model_variant": "tiny", "passes": "matting", "max_steps": 1}
    for precision in ("fp32", "fp16"):
        run_here(cluster, flags(precision, **given, config=zero(2, precision)))
    exact, rounded = (metrics(tmp_path / name)[0] for name in ("fp32", "fp16"))
    for term in ("near", "far"):
        tag = f"gradient_share_lr/{term}"
        assert rounded[tag] == pytest.approx(exact[tag], rel=0.05)


def test_a_layer_with_one_backward_pass_trains_without_the_shares(make_job, taught):
    job = make_job(**taught, passes="matting")
    calls = []

    def once(gradient):
        calls.append(gradient)
        if len(calls) == 2:
            raise RuntimeError("only once")

    job.learner.task.network.aspp.register_forward_hook(
        lambda *x: x[2].register_hook(once) and None
    )
    results = [job.learner.step(*step, StepInfo(weighed=True)) for step in steps(job, 2)]
    assert not any(result.skipped for result in results)
    assert not any("gradient_" in tag for result in results for tag in result.scalars)
    assert len(calls) == 3


def test_a_run_says_what_it_optimises_and_how_far_the_teacher_is(
    flags, taught, cluster, tmp_path, capsys
):
    show_messages()
    given = {"max_steps": 2, "validation_interval": 1, "disable_validation": False}
    started = time.time()
    result = run_here(cluster, flags(**taught, **given, distill_weight=2, passes="matting"))
    said, rows = capsys.readouterr().out, metrics(tmp_path / "run", timed=True)
    times = [started, *(row["time"] for row in rows), time.time() + 0.001]
    assert times == sorted(times)
    task, distill = rows[0]["train_lr_total"], 2 * rows[0]["train_lr_distill"]
    assert rows[0]["loss/lr"] == pytest.approx(task + distill)
    numbers = r"step 0: loss (\S+) \(task (\S+) \+ distill (\S+)\), [\d.]+ frames/s, [\d:]+ left"
    printed = list(map(float, re.search(numbers, said).groups()))
    assert printed == pytest.approx([task + distill, task, distill], rel=1e-3)
    assert re.search("step 1: .* 0:00:00 left", said)
    assert all(rows[0][f"seconds/{part}"] > 0 for part in PARTS)

    (scored,) = (row for row in rows if "valid_teacher_pha_mad" in row)
    gap = result.scores["valid_pha_mad"] - scored["valid_teacher_pha_mad"]
    assert f"MAD of {scored['valid_teacher_pha_mad']:.4g} is {gap:+.4g}." in said
    lagging = min(("near/f2", "far/aspp"), key=lambda pair: rows[0][f"similarity_lr/{pair}"])
    assert re.search("lag most.*?: (\\S+)", said)[1] == lagging

    own = {"model_variant": "tiny", "checkpoint": taught["teacher_checkpoint"], "freeze_bn": True}
    own |= {"lr": 1e-30, "passes": "matting", "plugin": tiny.__file__}
    itself = run_here(cluster, flags("teacher", **given | own | {"max_steps": 1}))
    assert scored["valid_teacher_pha_mad"] == pytest.approx(
        itself.scores["valid_pha_mad"], rel=1e-4
    )


def test_the_time_left_counts_the_later_stages(flags, cluster, tmp_path, capsys):
    (tmp_path / "1.yaml").write_text("max_steps: 1")
    (tmp_path / "2.yaml").write_text("schedule_minutes: 600\nepoch_end: 10000000")
    show_messages()
    given = flags(model_variant="tiny", plugin=tiny.__file__, passes="matting")
    run_here(cluster, [*given, "--stages", *map(str, sorted(tmp_path.glob("?.yaml")))], stop_at=1)
    assert re.search("step 0: .* 10:00:00 left", capsys.readouterr().out)


def test_a_stage_of_longer_clips_is_expected_to_take_longer(make_job):
    given = {"model_variant": "tiny", "passes": "matting", "max_steps": 2}
    short, long = (Workload.of(make_job(**given, seq_length_lr=n)) for n in (1, 3))
    assert (short.seconds(1), long.seconds(1)) == (2 * 64**2, 2 * 3 * 64**2)


def test_each_moment_counts_for_the_innermost_part(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 4, 9, 20, 30]).__next__)
    stopwatch = Stopwatch(on_gpu=False)
    with stopwatch.iteration(logged=False), stopwatch("student"), stopwatch("teacher"):
        pass
    with stopwatch.iteration(logged=True), stopwatch("data"):
        pass
    assert stopwatch.read() == {"data": 5, "teacher": 1.5, "student": 3, "optimizer": 0}


@pytest.mark.parametrize(
    ("taps", "last"),
    [
        ("f1, f3", "backbone"),
        ("f2, aspp.aspp1", "aspp"),
        ("r4", "decoder.decode4"),
        ("f4, decoder.decode2", "decoder.decode2"),
        ("decoder.decode0", "decoder.decode0"),
        ("aspp, pha", "project_mat"),
    ],
)
def test_a_teacher_stops_after_its_last_tap(make_job, taught, taps, last):
    terms = f"{{l2: {{taps: [{taps}]}}}}"
    job = make_job(**taught | {"distill_terms": terms}, passes="matting")
    teacher, ran, order = (
        job.learner.teachers.engines["matting"].network,
        [],
        (*STAGES, "project_mat"),
    )
    for stage in order:
        teacher.get_submodule(stage).register_forward_hook(lambda *_, s=stage: ran.append(s))
    step = next(steps(job, 1))
    job.learner.step(*step, StepInfo(logged=True))
    assert ran == list(order[: order.index(last) + 1])
    assert (
        "distill_lr/student_above_matting"
        in job.learner.step(*step, StepInfo(pictured=True)).images
    )


@pytest.mark.parametrize("variant", ["tiny", "tiny_binary", "bimobilenet_small"])
def test_a_network_that_stops_early_carries_the_same_states(variant):
    network, src = MattingNetwork(variant).eval(), torch.rand(1, 2, 3, 64, 64)
    whole = short = Call(Mode.MATTING)
    with torch.no_grad():
        for _ in range(2):
            whole = whole._replace(rec=network.run(src, whole).rec)
            short = short._replace(last_stage="decoder.decode3")
            short = short._replace(rec=network.run(src, short).rec)
    assert all(map(torch.equal, short.rec, whole.rec[2:]))
    assert len(short.rec) == 2


@pytest.mark.parametrize(
    ("size", "seen"), [((192,), (128, 192)), ((48,), (32, 48)), ((128, 32), (32, 128))]
)
@pytest.mark.parametrize("kind", ["weights", "plugin"])
def test_any_teacher_sees_frames_of_its_own_size(keyer, monkeypatch, kind, size, seen):
    network = inner = load_network(keyer)
    if kind == "plugin":
        monkeypatch.setitem(TEACHERS, "mine", lambda: inner)
        network = PluggedTeacher("mine", torch.device("cpu"))
    sizes = []
    inner.backbone.register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[-2:]))
    prediction = Teacher(network, size)(torch.rand(1, 2, 3, 64, 96), Call.matting(0.5))
    assert sizes == [seen]
    assert (prediction.pha.shape, prediction.fgr.shape) == ((1, 2, 1, 64, 96), (1, 2, 3, 64, 96))


def test_a_teacher_of_larger_frames_teaches_every_pass(make_job, taught):
    given = taught | {"train_hr": True, "teacher_size": 128, "distill_terms": None}
    job, sides = make_job(**given), []
    teacher = job.learner.teachers.engines["matting"].network
    teacher.backbone.register_forward_pre_hook(lambda _, x: sides.append(max(x[0].shape[-2:])))
    for current, batches in steps(job, 1):
        result = job.learner.step(current, batches, StepInfo(pictured=True))
        assert result.scalars[current.tag("distill")] > 0
    assert set(sides) == {128}
    with pytest.raises(MattekdError, match="conv does not always run"):
        make_job(**given | {"distill_terms": "{l2: {taps: [refiner.conv]}}"})


@pytest.mark.parametrize(
    ("words", "written"),
    [
        ([".", "out"], "out/pytorch_model.bin"),
        slow([".", "out", "--safe_serialization", "-t", "step-00000001"], "out/model.safetensors"),
        slow([".", "my weights.bin"], "my weights.bin"),
    ],
)
def test_a_runs_folder_has_a_script_like_deepspeeds(flags, cluster, tmp_path, words, written):
    run_here(cluster, flags(model_variant="mobilenetv3_small", passes="matting", max_steps=1))
    folder = tmp_path / "run/ckpt"
    subprocess.run([sys.executable, "zero_to_fp32.py", *words], cwd=folder, check=True)
    assert not changed(
        load_network(folder / written).state_dict(), latest(tmp_path / "run").weights
    )
