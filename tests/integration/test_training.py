"""Whole runs on one rank, through the command line."""

import json
import re
from contextlib import ExitStack

import pytest
import torch
import yaml
from deepspeed.utils import safe_get_full_fp32_param
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mattekd import cli
from mattekd.config.flags import parse_flags
from mattekd.console import show_messages
from mattekd.model import MattingNetwork, load_network
from mattekd.model.parts import Call
from mattekd.storage.weights import read_adapters, read_weights
from mattekd.training.checkpoints.run_folder import RunFolder
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.launch import read_launch
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.job import build_job
from mattekd.training.setup.networks import split_weights
from mattekd.training.trainer import Trainer
from mattekd.training.validation import validate
from tests.parity import published_shapes
from tests.support.jobs import changed, latest
from tests.support.marks import slow
from tests.support.processes import ROOT, Ranks, metrics, tiny_flags, train, zero

TERMS = ["pha_l1", "pha_laplacian", "pha_coherence", "fgr_l1", "fgr_coherence", "total"]


def test_a_run_writes_what_users_scripts_and_dashboards_expect(flags, distilling, tmp_path):
    settings = flags(
        model_variant="bimobilenet",
        train_hr=True,
        learning_rate_refiner=1e-4,
        batch_size_per_gpu=2,
        seq_length_lr=3,
        epoch_start=3,
        epoch_end=5,
        max_steps=7,
        checkpoint_save_interval=5,
        log_train_loss_interval=4,
        keep_checkpoints=2,
        disable_validation=False,
        disable_progress_bar=False,
        backbone_weights=None,
        seed=None,
        **distilling,
    )
    output, run = train(settings).succeed(), tmp_path / "run"  # Steps 12 to 18, 4 an epoch.

    plain = ["best-loss", "best-mad", "epoch-3", "epoch-4"]
    assert sorted(path.name for path in (run / "ckpt").glob("[!.]*")) == [
        *(f"{stem}.{kind}" for stem in plain for kind in ("adapters.safetensors", "pth")),
        *("run.json", "step-00000016", "step-00000019", "zero_to_fp32.py"),
    ]
    weights = torch.load(run / "ckpt/epoch-4.pth", weights_only=True)
    MattingNetwork("bimobilenet").load_state_dict(weights)
    assert not changed(weights, latest(run).weights)

    board = EventAccumulator(str(run / "log"), {"scalars": 0}).Reload()
    logged = {t: [(e.step, e.value) for e in board.Scalars(t)] for t in board.Tags()["scalars"]}
    rows = metrics(run)
    assert logged.keys() == {tag for row in rows for tag in row} - {"step"}
    for tag, events in logged.items():
        assert events == [(row["step"], pytest.approx(row[tag])) for row in rows if tag in row]
    steps = {tag: [step for step, _ in events] for tag, events in logged.items()}
    for tag in (f"train_{p}_{term}" for p in ("lr", "hr") for term in (*TERMS, "distill")):
        assert steps[tag] == [12, 16, 18]
    assert steps["seg_video_loss"] == steps["train_seg_video_distill"] == [12, 16, 18]
    assert steps["seg_image_loss"] == steps["train_seg_image_distill"] == [13, 17]
    for tag in ("loss", "pha_mad", "pha_mse", "pha_dtssd", "fgr_mse"):
        assert steps[f"valid_{tag}"] == [16, 19]
    first = rows[0]
    weights_and_counts = {"layers": (0.5, 18), "backbone": (3, 2), "decoder": (2, 5)}
    parts = [
        value * weight / count
        for term, (weight, count) in weights_and_counts.items()
        for tag, value in first.items()
        if tag.startswith(f"distill_hr/{term}/")
    ]
    assert first["train_hr_distill"] == pytest.approx(sum(parts))
    terms = sum(first[f"train_lr_{term}"] for term in TERMS[:-1]) + first["train_lr_coarse"] / 4
    assert first["train_lr_total"] == first["rank_loss_lr/0"] == pytest.approx(terms)
    assert (first["learning_rate/refiner"], first["learning_rate/adapters"]) == (1e-4, 1e-3)
    assert 0 < first["similarity_hr/layers/aspp.aspp1.2"] <= 1
    assert (first["loss_scale"], first["skipped_steps"]) == (1, 0)
    assert 0 < first["binary_flip_share"] < 0.1
    for tag in ("frames_per_second", "data_wait_seconds", "peak_memory_mib", "grad_norm/seg_video"):
        assert first[tag] > 0
    mattes = ("pred_fgr", "pred_pha", "true_fgr", "true_pha", "true_src")
    assert set(board.Tags()["images"]) == {
        *(f"{p}_{name}" for p in ("train_lr", "train_hr", "valid") for name in mattes),
        *(
            f"seg_{p}_{n}"
            for p in ("video", "image")
            for n in ("pred_seg", "true_seg", "true_img", "overlay")
        ),
        *(
            f"distill_{p}/{name}"
            for p in ("lr", "hr", "seg_video", "seg_image")
            for name in (*weights_and_counts, "student_above_matting")
        ),
    }
    best = min(value for _, value in logged["valid_pha_mad"])
    assert latest(run).state["best"]["mad"] == pytest.approx(best)

    # Format 3, as docs/checkpoints.md has it. A change here needs a new version and a migration.
    manifest = json.loads((run / "ckpt/step-00000019/checkpoint.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("mattekd checkpoint", 3)
    page = (ROOT / "docs/checkpoints.md").read_text()
    for key in (*manifest, *manifest["sha256"], *manifest["state"], *manifest["state"]["progress"]):
        assert f"`{key}`" in page

    saved = parse_flags(["--config", str(run / "log/settings.yaml")])[None]
    assert f"--seed {saved.seed}\n" in output
    assert saved.seed is not None
    assert json.loads((run / "log/starts.jsonl").read_text())["versions"]["deepspeed"] in output
    for expected in ("7/7", "aspp.aspp1.2 ← aspp.aspp1.0", "starts from random weights"):
        assert expected in output
    assert output.count("VideoMatte240K_JPEG_HD is missing") == 1


@pytest.mark.tiny
def test_validation_is_the_same_for_every_seed_and_uses_the_refiner(make_job, teacher):
    def scores(**settings):
        job = make_job(checkpoint=teacher, disable_validation=False, train_hr=True, **settings)
        return validate(job, interrupted=lambda: False).scores

    assert scores(seed=1) == scores(seed=2, batch_size_per_gpu=2) != scores(downsample_ratio=1)


def test_stages_hand_on_weights_and_adapters(flags, distilling, tmp_path):
    (tmp_path / "stages").mkdir()
    (tmp_path / "stages/9.yaml").write_text("epoch_end: 1\nlearning_rate_adapters: 0.05")
    later = {"epoch_start": 1, "dataset": "imagematte", "learning_rate_adapters": 0}
    (tmp_path / "stages/10.yaml").write_text(yaml.dump(later | {"learning_rate_backbone": 0}))
    settings = flags(
        model_variant="bimobilenet", max_steps=1, resume="auto", run_name="trial", **distilling
    )
    settings += ["--stages", str(tmp_path / "stages")]

    assert "afresh: they" not in train(settings).succeed()

    (run,) = (tmp_path / "run/ckpt").iterdir()
    assert re.fullmatch(r"trial-\d{8}-\d{6}", run.name)
    first, second = run / "9/epoch-0.pth", run / "10/epoch-1.pth"
    assert len(read_adapters(first)) == 25
    assert not changed(read_adapters(first), read_adapters(second))
    moved = changed(read_weights(first), read_weights(second))
    assert "aspp.aspp1.2.weight" in moved
    assert "backbone.feature.0.conv1.weight" not in moved

    written = {path: path.stat().st_mtime_ns for path in run.rglob("*.pth")}
    assert train(settings).succeed().count("Resuming from") == 2
    assert {p: p.stat().st_mtime_ns for p in run.parent.rglob("*.pth")} == written


@pytest.mark.tiny
def test_adapters_come_from_beside_the_plain_weights(flags, make_job, distilling, tmp_path):
    settings = {"model_variant": "bimobilenet", **distilling}
    train(flags(max_steps=1, **settings)).succeed()
    job = make_job(checkpoint=tmp_path / "run/ckpt/epoch-0.pth", seed=5, **settings)
    loaded = {k: v.cpu() for k, v in split_weights(job.learner.task.state_dict())[1].items()}
    assert not changed(loaded, latest(tmp_path / "run").adapters)


@pytest.mark.parametrize(
    ("variant", "stage", "precision", "name"),
    [
        ("bimobilenet", 0, "fp32", "out.pth"),
        slow("bimobilenet", 1, "bf16", "out.safetensors"),
        ("mobilenetv3", 2, "fp16", "out.pth"),
        slow("mobilenetv3", 3, "fp32", "out.safetensors"),
    ],
)
def test_convert(data, distilling, tmp_path, variant, stage, precision, name):
    settings = {"model_variant": variant, "config": zero(stage, precision), "max_steps": 1}
    run = tiny_flags(data, tmp_path, **settings, **distilling)
    output = Ranks(train_and_probe, run, tmp_path / "probe.pth").succeed()
    assert ("runs slowly on a CPU" in output) == (precision != "fp32")
    Ranks(cli.main, ["convert", str(tmp_path / "ckpt"), str(tmp_path / name)]).succeed()

    weights, probe = read_weights(tmp_path / name), read_weights(tmp_path / "probe.pth")
    assert {key: tuple(value.shape) for key, value in weights.items()} == published_shapes(variant)
    assert {value.dtype for value in weights.values()} == {torch.float32, torch.int64}
    assert not changed(weights, read_weights(tmp_path / "ckpt/epoch-0.pth"))
    src, fgr = probe.pop("src"), probe.pop("fgr")
    assert len(probe) > 100
    assert not changed(probe, {key: weights[key] for key in probe})
    if precision == "fp32":
        torch.testing.assert_close(load_network(tmp_path / name)(src)[0], fgr)
    else:
        trained = weights["project_mat.conv.weight"]
        assert not torch.equal(trained, trained.half().float())


def train_and_probe(flags, path):
    """Train, and note the live engine's output, and its masters as DeepSpeed itself gives them."""
    settings = parse_flags(flags)[None]
    cluster = Cluster(read_launch(settings), 600)
    show_messages()
    with ExitStack() as cleanup:
        job = build_job(settings, cluster, None, cleanup)
        folder = RunFolder(settings, cluster, None, cleanup)
        Trainer(job, folder, Stopper(cluster, [], None), cleanup).run()
        src = torch.rand(1, 2, 3, 32, 32, device=cluster.device)
        probe = {"src": src, "fgr": job.learner.predict(src, Call.matting(1)).fgr}
        for name, parameter in job.learner.task.network.named_parameters():
            if parameter.requires_grad:
                master = safe_get_full_fp32_param(parameter)
                probe[name] = (parameter if master is None else master).detach()
        torch.save({key: value.cpu().clone() for key, value in probe.items()}, path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "a.pth"], "Cannot read nowhere"),
        ([".", "a.pth"], "holds no engine checkpoint"),
        ([".", "a.onnx"], "must end in .pth or .safetensors"),
    ],
)
def test_convert_refuses_bad_paths(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in Ranks(cli.main, ["convert", *arguments]).fail()
    assert not list(tmp_path.iterdir())


@pytest.mark.tiny
def test_a_dry_run_reports_and_writes_nothing(flags, distilling, tmp_path):
    output = train(flags(dry_run=True, train_hr=True, **distilling), ranks=2).succeed()
    crops = re.findall(r"(\w+) pass: peak memory \d+ MiB after its largest crop, (\d+)×", output)
    assert crops == [("lr", "48"), ("hr", "112"), ("seg_video", "48"), ("seg_image", "48")]
    assert float(re.search(r"An epoch of 6 iterations will take about (\S+) hours", output)[1]) > 0
    assert "distillation pairs" in output
    assert not (tmp_path / "run").exists()
