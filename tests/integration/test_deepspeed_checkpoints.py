"""Reading what a plain DeepSpeed script saves with `save_checkpoint`."""

import argparse
import os
import shutil
from itertools import product

import deepspeed
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from mattekd import MattekdError, cli
from mattekd.config.settings import Settings
from mattekd.model import MattingNetwork, load_network
from mattekd.storage.weights import read_weights
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.launch import read_launch
from tests.support.jobs import changed, section
from tests.support.processes import PATIENCE, Ranks, zero

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MATRIX = list(product(range(4), DTYPES))


class Small(nn.Module):
    """Odd sizes, so that the ranks' pieces are padded."""

    def __init__(self):
        super().__init__()
        layers = [(nn.Conv2d(inputs, 5, 3), nn.BatchNorm2d(5)) for inputs in (3, 5, 5)]
        self.backbone = nn.Sequential(*(layer for pair in layers for layer in pair))

    def forward(self, src):
        return self.backbone(src.flatten(0, 1)), src


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = MattingNetwork("mobilenetv3_small")
        self.teacher = MattingNetwork("mobilenetv3_small").requires_grad_(False)

    def forward(self, src):
        return self.student(src)


def train_and_save(folder, module, stage, precision, **zero_options):
    """Write folder/global_step1, and beside it what DeepSpeed's own accessors say it holds."""
    next(module.parameters()).requires_grad_(False)
    trained = [p for p in module.parameters() if p.requires_grad]
    groups = [[p for p in trained if (p.ndim > 1) == decays] for decays in (True, False)]
    config = zero(stage, precision, train_micro_batch_size_per_gpu=1)
    config["zero_optimization"] |= {"reduce_bucket_size": 5e6, **zero_options}
    config["data_types"] = {"buffer_dtype": precision}  # A CPU's BatchNorm takes only one type.
    optimizer = torch.optim.Adam([{"params": list(group)} for group in groups], 1e-3)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    src = torch.rand(1, 2, 3, 64, 64, dtype=DTYPES[precision], device=engine.device)
    first, second, *_ = engine(src * (1 + dist.get_rank()))
    engine.backward(first.float().square().mean() + second.float().mean())
    engine.step()
    assert engine.was_step_applied()
    extras = {"args": argparse.Namespace(out=folder), "best": np.float64(1), "seen": np.ones(2)}
    engine.save_checkpoint(folder, client_state=extras)

    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        expected = {name: value.clone() for name, value in module.state_dict().items()}
    names = {p: name for name, p in module.named_parameters()}
    if precision != "fp32" and stage > 0:
        expected |= {names[p]: deepspeed.utils.safe_get_full_fp32_param(p) for p in trained}
    elif precision != "fp32":
        for own, masters in zip(groups, engine.optimizer.fp32_groups, strict=True):
            expected |= {names[p]: master.detach() for p, master in zip(own, masters, strict=True)}
    if dist.get_rank() == 0:
        wide = {k: v.float() if v.is_floating_point() else v for k, v in expected.items()}
        torch.save({k: v.cpu() for k, v in wide.items()}, folder / "expected.pth")
    engine.destroy()


def save_cases(root, cases):
    cluster = Cluster(read_launch(Settings()), PATIENCE)
    for name, (variant, stage, precision, options) in cases.items():
        torch.manual_seed(0)
        module = {"small": Small, "pair": Pair}.get(variant, lambda v=variant: MattingNetwork(v))()
        train_and_save(root / name, module, stage, precision, **options)
    cluster.close()


def expected_of(folder):
    return torch.load(folder / "expected.pth")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints of two ranks, by name."""
    cases = {f"{stage}-{precision}": ("small", stage, precision, {}) for stage, precision in MATRIX}
    cases["shuffled"] = "small", 2, "fp32", {"round_robin_gradients": True}
    cases["aligned"] = "small", 2, "bf16", {"parameter_alignment": True}
    cases["subgroups"] = "small", 3, "bf16", {"sub_group_size": 100}
    cases["pair"] = "pair", 2, "fp32", {}
    root = tmp_path_factory.mktemp("saved")
    Ranks(save_cases, root, cases, ranks=2).succeed()
    return root


def test_every_stage_and_precision_reads_exactly(saved):
    folders = list(saved.iterdir())
    assert len(folders) == len(MATRIX) + 4
    for folder in folders:
        expected, tag = expected_of(folder), folder / "global_step1"
        for path in (folder, tag, *tag.glob("*_model_states.pt")):
            assert not changed(read_weights(path), expected), path
        if folder.name.endswith("16"):
            master = expected["backbone.2.weight"]
            assert not torch.equal(master, master.to(DTYPES[folder.name[-4:]]).float())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("variant", ["mobilenetv3", "bimobilenet"])
def test_the_published_networks_convert_exactly(tmp_path, variant, ranks):
    precisions = ["bf16", "fp16", "fp32", "bf16", "fp16"][ranks - 1 :][:4]
    cases = {str(stage): (variant, stage, each, {}) for stage, each in enumerate(precisions)}
    Ranks(save_cases, tmp_path, cases, ranks=ranks).succeed()
    for name in cases:
        cli.main(["convert", str(tmp_path / name), str(tmp_path / "out.pth")])
        assert not changed(torch.load(tmp_path / "out.pth"), expected_of(tmp_path / name)), name


def test_the_flat_masters_of_fused_adam_are_read(saved, tmp_path):
    folder = shutil.copytree(saved / "0-fp16", tmp_path / "flat")
    file = folder / "global_step1/mp_rank_00_model_states.pt"
    content = torch.load(file, weights_only=False)
    # FusedAdam needs a compiler, so its layout is made from the other one.
    flats = map(nn.utils.parameters_to_vector, content["optimizer"].pop("fp32_groups"))
    content["optimizer"]["fp32_groups_flat"] = [flat.detach() for flat in flats]
    torch.save(content, file)
    assert not changed(read_weights(folder), expected_of(folder))


def test_a_prefix_picks_the_student_or_the_teacher(saved, tmp_path):
    command = ["convert", str(saved / "pair"), str(tmp_path / "out.pth")]
    with pytest.raises(SystemExit, match=r"under 'student', 'teacher'.*--key-prefix"):
        cli.main(command)
    with pytest.raises(SystemExit, match="no network under 'pupil'"):
        cli.main([*command, "--key-prefix", "pupil"])
    for name in ("student", "teacher"):
        cli.main([*command, "--key-prefix", name])
        ours = {f"{name}.{key}": v for key, v in torch.load(tmp_path / "out.pth").items()}
        assert not changed(ours, section(expected_of(saved / "pair"), name))
    shard = saved / "pair/global_step1/mp_rank_00_model_states.pt"
    with pytest.raises(SystemExit, match="is an input"):
        cli.main(["convert", str(saved / "pair"), str(shard)])


def test_a_run_starts_from_one_and_learns_from_one(cluster, make_job, tmp_path):
    folder = tmp_path / "stock"
    train_and_save(folder, MattingNetwork("mobilenetv3_small"), 1, "fp32")
    job = make_job(checkpoint=folder, teacher_checkpoint=folder, distill=True, passes="matting")
    teacher = job.learner.teachers.engines["matting"].module.network
    whole = expected_of(folder)
    # A teacher's untrained refiner gives way to the plain filter, which has no weights.
    unrefined = {key: value for key, value in whole.items() if not key.startswith("refiner.")}
    cases = (job.learner.task.network, whole), (load_network(folder), whole), (teacher, unrefined)
    for network, expected in cases:
        assert not changed({k: v.cpu() for k, v in network.state_dict().items()}, expected)


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("2-bf16", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("1-fp32", "mp_rank_00_model_states.pt"),
        ("3-fp16", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("3-fp16", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ],
)
def test_a_missing_shard_is_named(saved, tmp_path, case, file):
    folder = shutil.copytree(saved / case, tmp_path / case)
    (folder / "global_step1" / file).unlink()
    with pytest.raises(MattekdError, match=f"lacks {file}"):
        read_weights(folder)


@pytest.mark.parametrize(
    ("first", "second"), [("2-bf16", "2-fp32"), ("1-fp16", "1-bf16"), ("3-bf16", "3-fp16")]
)
def test_a_tag_that_was_saved_again_gives_the_later_weights(saved, tmp_path, first, second):
    for case in (first, second):
        shutil.copytree(saved / case, tmp_path, dirs_exist_ok=True)
    assert not changed(read_weights(tmp_path), expected_of(saved / second))
    other_stage = "1-fp32" if second[0] == "3" else "3-fp32"
    shutil.copytree(saved / other_stage, tmp_path, dirs_exist_ok=True)
    with pytest.raises(MattekdError, match="saved twice"):
        read_weights(tmp_path)


def test_a_lone_file_gives_the_rounded_weights(saved, tmp_path):
    shutil.copy(saved / "2-bf16/global_step1/mp_rank_00_model_states.pt", tmp_path)
    file, expected = tmp_path / "mp_rank_00_model_states.pt", expected_of(saved / "2-bf16")
    rounded = {key: value.bfloat16().to(value.dtype) for key, value in expected.items()}
    assert not changed(read_weights(file), rounded)


@pytest.mark.parametrize("file", ["mp_rank_00_model", "zero_pp_rank_1_mp_rank_00_optim"])
def test_a_pickle_that_calls_a_function_is_refused(saved, tmp_path, file):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = shutil.copytree(saved / "2-fp32", tmp_path / "copy") / f"global_step1/{file}_states.pt"
    torch.save(torch.load(path, weights_only=False) | {"note": Call()}, path)
    with pytest.raises(SystemExit, match="could run"):
        cli.main(["convert", str(tmp_path / "copy"), str(tmp_path / "out.pth")])
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "out.pth").exists()
