"""How a DeepSpeed JSON is read."""

import json
import random
from dataclasses import replace

import deepspeed
import pytest
import torch

from mattekd import MattekdError
from mattekd.config.flags import settings_from
from mattekd.config.settings import Settings
from mattekd.engine.ds_config import student_config, teacher_config
from mattekd.engine.ds_config.keys import KEYS
from mattekd.engine.schedulers import SCHEDULERS
from mattekd.optimizers import OPTIMIZERS
from mattekd.optimizers.muon import orthogonalize
from tests.support.processes import ROOT


@pytest.fixture
def settings_with(tmp_path):
    def settings_with(content, **flags):
        path = tmp_path / "ds.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return settings_from({"deepspeed_config": path, **flags})[None]

    return settings_with


@pytest.fixture
def resolve(settings_with):
    return lambda content, ranks=1, on_gpu=False, **flags: student_config(
        settings_with(content, **flags), ranks, on_gpu
    )


def optimizer(name, **params):
    return {"optimizer": {"type": name, "params": params}}


def scheduler(name, **params):
    return {"scheduler": {"type": name, "params": params}}


def zero(**options):
    return {"zero_optimization": options}


@pytest.mark.parametrize("path", sorted(ROOT.glob("ds_configs/*.json")), ids=lambda path: path.stem)
def test_shipped_configs_are_valid_and_named_for_what_they_are(path):
    config = student_config(Settings(deepspeed_config=str(path)), 1, on_gpu=False)
    assert config.precision.endswith(path.stem[:4])
    assert (f"zero{config.zero_stage}" in path.stem) == (config.zero_stage > 0)
    assert ("clip" in path.stem) == (json.loads(path.read_text())["gradient_clipping"] > 0)


def test_precision(resolve):
    assert str(student_config(Settings(), 1, on_gpu=True)) == "fp16, ZeRO 0, no clipping"
    assert student_config(Settings(), 1, on_gpu=False).precision == "fp32"
    both = {"fp16": {"enabled": "auto"}, "bfloat16": {"enabled": True}}
    assert resolve(both, on_gpu=True).precision == "bf16"
    assert resolve(both, on_gpu=True, disable_mixed_precision=True).precision == "fp32"
    student = resolve(both | {"zero_optimization": {"stage": 3}})
    assert str(teacher_config(Settings(), student, False)) == "bf16, ZeRO 0, no clipping"


def test_batch_sizes_come_from_the_flags_or_the_json(resolve):
    def sizes(content, **settings):
        config = resolve(content, ranks=2, **settings)
        return config.batch_size, config.accumulation, config.json["train_batch_size"]

    auto = {"train_batch_size": "auto", "gradient_clipping": "auto"}
    assert sizes(auto) == (1, 1, 2)
    assert sizes(auto, batch_size_per_gpu=3, gradient_accumulation_steps=2) == (3, 2, 12)
    assert sizes({"train_batch_size": 8}) == (4, 1, 8)
    assert sizes({"train_batch_size": 8}, batch_size_per_gpu=1) == (1, 4, 8)
    assert sizes({"train_batch_size": 8, "gradient_accumulation_steps": 2}) == (2, 2, 8)
    with pytest.raises(MattekdError, match="does not fit --batch-size-per-gpu 2"):
        sizes({"train_micro_batch_size_per_gpu": 4}, batch_size_per_gpu=2)
    with pytest.raises(MattekdError, match='"train_batch_size" is 3'):
        sizes({"train_batch_size": 3})


def test_comments_and_trailing_commas_are_read_as_deepspeed_reads_them(resolve):
    text = '// Ours\n{"zero_optimization": {"stage": 2.0,}, "gradient_clipping": 5e-1, # Low\n}'
    assert str(resolve(text)) == "fp32, ZeRO 2, clipping at 0.5"


def test_buckets_fit_a_small_network(resolve):
    zero = resolve({"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}).json
    assert zero["zero_optimization"]["reduce_bucket_size"] == 5e6


def test_the_jsons_rate_is_that_of_every_part_that_nothing_else_sets(settings_with, tmp_path):
    def rates(content, **flags):
        settings = settings_with(content, **flags)
        return [getattr(settings, f"learning_rate_{p}") for p in ("backbone", "aspp", "adapters")]

    (tmp_path / "recipe.yaml").write_text("learning_rate_aspp: 0.3")
    adam, recipe = optimizer("Adam", lr=0.1), [tmp_path / "recipe.yaml"]
    assert rates(adam) == [0.1, 0.1, 0.1]
    assert rates(adam, learning_rate_backbone=1e-4, config=recipe) == [1e-4, 0.3, 0.1]
    assert rates(adam, lr=0.2) == [0.2, 0.2, 0.2]
    assert rates(adam | scheduler("WarmupLR", warmup_max_lr=0.5)) == [0.5, 0.5, 0.5]
    assert rates(optimizer("Adam", lr="auto")) == [1e-4, 2e-4, 1e-3]
    stages = settings_from({"deepspeed_config": tmp_path / "ds.json", "stages": recipe})
    assert stages["recipe"].learning_rate_aspp == 0.3


@pytest.mark.parametrize(
    ("content", "name", "options"),
    [
        (optimizer("AdamW"), "adam", {"decoupled_weight_decay": True}),
        (optimizer("Lion", betas=[0.9, 0.99]), "lion", {"betas": [0.9, 0.99]}),
        (optimizer("Adagrad", lr_decay=0.1), "adagrad", {"lr_decay": 0.1}),
        (optimizer("RMSprop", momentum=0.9), "rmsprop", {"momentum": 0.9}),
        (optimizer("Muon", ns_method="gram", per_head_muon=False), "muon", {}),
        (optimizer("Adam", adam_w_mode=False), "adam", {"decoupled_weight_decay": False}),
        (optimizer("SGD", lr=0.1), "sgd", {"momentum": 0}),
        (optimizer("Lamb", max_coeff=0.3, max_grad_norm=0), "lamb", {"max_coeff": 0.3}),
        (optimizer("OneBitLamb", freeze_step=9), "lamb", {}),
        (optimizer("Muon", momentum=0.95), "muon", {"betas": [0.95, 0.98]}),
    ],
)
def test_the_type_picks_one_of_our_optimizers(resolve, content, name, options):
    config = resolve(content)
    assert (config.optimizer, config.optimizer_options) == (name, options)


@pytest.mark.parametrize(
    "content",
    [
        {"comms_config": {"verbose": False}, "monitor_config": {}, "log": {}, "seed": 1},
        {"activation_checkpointing": {"partition_activations": True, "number_checkpoints": None}},
        {"autotuning": {"enabled": True}, "pipeline": {"stages": 1}, "sparse_gradients": True},
        {"amp": {"enabled": False}, "tensor_parallel": {"autotp_size": 1}},
        {"compression_training": {"row_pruning": {"shared_parameters": {"enabled": False}}}},
        {"data_efficiency": {"enabled": False}, "elasticity": {"enabled": False}},
        {"bf16": {"enabled": "false", "loss_scale": 0, "_comment": "as in fp16"}},
        zero(offload_optimizer="auto") | {"wandb": "auto"},
        {"gradient_checkpointing": True, "eval_batch_size": 4, "cuda_visible_devices": 0},
        {"optimizer": {"type": "Adam", "adam_w_mode": True}, "torch_autocast": {"cache": True}},
        {"steps_per_print": "inf", "vocabulary_size": 3, "dataloader_drop_last": True},
        optimizer("Muon") | zero(stage=2, offload_optimizer={"device": "cpu"}),
        {"zero_optimization": False, "scheduler": None},
        zero(offload_optimizer={"device": "cpu"}, cpu_offload_param=True, mics_shard_size=-1),
    ],
)
def test_keys_that_change_nothing_pass(resolve, content):
    config = resolve(content)
    assert str(config) == "fp32, ZeRO 0, no clipping"
    assert config.json["zero_optimization"] == resolve({}).json["zero_optimization"]
    assert config.json.keys() <= resolve({"bf16": {}, "torch_autocast": {}}).json.keys()


@pytest.mark.parametrize("more", [{}, {"adam_w_mode": False}, {"weight_decay": 0}])
def test_torch_adam_has_the_decay_that_deepspeed_gives_it(cluster, resolve, more):
    content, layer = optimizer("Adam", torch_adam=True, **more), torch.nn.Linear(1, 1)
    engine, theirs, *_ = deepspeed.initialize(
        model=layer, model_parameters=layer.parameters(), config=content | {"train_batch_size": 1}
    )
    engine.destroy()
    ours = OPTIMIZERS["adam"].build(layer.parameters(), **resolve(content).optimizer_options)
    for key in ("weight_decay", "decoupled_weight_decay"):
        assert ours.defaults[key] == theirs.defaults[key]


@pytest.mark.parametrize(
    ("content", "of_matrices", "of_the_rest"),
    [
        (optimizer("Muon", lr=0.5, muon_lr=0.02, adam_lr=0.001), 0.02, 0.001),
        (optimizer("Muon", lr=0.02, adam_lr=0.001, momentum=0.5, betas=[0.9, 0.95]), 0.02, 0.001),
        (optimizer("Muon", lr=0.001, muon_lr=0.02), 0.02, 0.001),
        (optimizer("Muon", muon_lr=0.02), 0.02, 2e-4),
        (optimizer("Muon", muon_lr=0.02) | scheduler("WarmupLR", warmup_max_lr=0.1), 0.1, 0.1),
    ],
)
def test_muons_two_rates_mean_what_they_do_in_deepspeed(
    settings_with, content, of_matrices, of_the_rest
):
    settings = settings_with(content)
    options = student_config(settings, 1, on_gpu=False).optimizer_options
    matrix, vector = parameters = [torch.zeros(32, 8), torch.zeros(8)]
    matrix.grad, vector.grad = torch.randn(32, 8), torch.ones(8)
    OPTIMIZERS["muon"].build(parameters, settings.learning_rate_decoder, **options).step()
    expected = -of_matrices * (32 / 8) ** 0.5 * orthogonalize(matrix.grad[None])[0]
    torch.testing.assert_close(matrix, expected)
    assert vector.tolist() == pytest.approx(8 * [-of_the_rest])


def test_a_run_sees_the_file_as_it_was_at_the_start(settings_with):
    settings = settings_with(zero(stage=2))
    settings.deepspeed_config.unlink()
    assert student_config(replace(settings, seed=1), 1, on_gpu=False).zero_stage == 2


def test_what_earlier_deepspeeds_took_is_respelt(resolve):
    assert resolve({"amp": {"enabled": True, "opt_level": "O1"}}).precision == "autocast fp16"
    assert resolve({"zero_optimization": True}).zero_stage == 1
    for offload in ({"cpu_offload": True}, {"offload_optimizer": {"device": "nvme"}}):
        config = resolve(zero(stage=2, **offload))
        assert config.json["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"fp16": {},\n"bf16" {}}', "line 2 is not valid JSON"),
        ('{"fp16": {}, "fp16": {}}', "given twice"),
        ("", "must hold a JSON object"),
        ("[]", "must hold a JSON object"),
        ({"fp16": True}, "must be an object"),
        ({"optimizer": "Adam"}, "must be an object"),
        ({"fp16": {"enabled": "maybe"}}, "must be true or false"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "only one"),
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"amp": {"enable": True}}, "Did you mean 'enabled'"),
        ({"fp61": {}}, "Did you mean 'fp16'"),
        ({"torch_autocast": {"enable": True}}, "Did you mean 'enabled'"),
        ({"flops_profiler": {"profile_stpe": 1}}, "Did you mean 'profile_step'"),
        ({"activation_checkpointing": {"partition_activation": True}}, "Did you mean"),
        ({"timers": {"throughput": {"enabld": True}}}, "timers.throughput.enabld"),
        ({"wandb": {"projekt": "a"}}, "Did you mean 'project'"),
        (zero(stage=2, overlap=True), "Did you mean 'overlap_comm'"),
        (zero(stage=2, offload_optimizer={"devise": "cpu"}), "Did you mean 'device'"),
        ({"optimizer": {"type": "AdamW", "parms": {}}}, "Did you mean 'params'"),
        (optimizer("Muon", muon_rl=0.1), "Did you mean 'muon_lr'"),
        (optimizer("Muon", muon_lr=-1), '"muon_lr" must be above 0'),
        (optimizer("Adam", weight_decy=0.1), "Did you mean 'weight_decay'"),
        (scheduler("WarmupLR", warmup_steps=5), "Did you mean 'warmup_num_steps'"),
        ({"gradient_clipping": "high"}, "must be a number"),
        ({"prescale_gradients": "some"}, "must be true or false"),
        ({"steps_per_print": 0}, "at least 1"),
        ({"communication_data_type": "fp8"}, "Invalid communication_data_type"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "must be fp32"),
        ({"deterministic_mode": True}, "needs a GPU"),
        (zero(stage=4), "at most 3"),
        (optimizer("Adam", betas=[2, 2]), "Invalid beta"),
        (optimizer("Adam", lr="1e-3"), '"lr" must be above 0'),
        (optimizer("MuAdam"), "'muadam' is none of adam"),
        (scheduler("WarmupLr"), "Did you mean 'WarmupLR'"),
        (scheduler("WarmupDecayLR"), 'needs "total_num_steps"'),
        (scheduler("WarmupLR", warmup_max_lr=[1, 2]), "one number"),
        (scheduler("WarmupLR", warmup_num_steps=0), "positive integer"),
        ({"tensor_parallel": {"autotp_size": 2}}, "data parallelism only"),
        ({"data_efficiency": {"enabled": True}}, "for transformers"),
        ({"progressive_layer_drop": {"enabled": True}}, "has dropped it"),
    ],
)
def test_bad_json(resolve, content, message):
    with pytest.raises(MattekdError, match=rf"ds\.json.*{message}"):
        resolve(content)


@pytest.mark.parametrize(
    "flag", [{"lr_schedule": "cosine"}, {"warmup_steps": 3}, {"schedule_steps": 3}]
)
def test_a_scheduler_may_not_contradict_the_flags(resolve, flag):
    with pytest.raises(MattekdError, match="contradicts"):
        resolve(scheduler("WarmupDecayLR", warmup_num_steps=2, total_num_steps=9), **flag)


def test_no_value_of_any_key_gives_a_traceback(resolve):
    draw = random.Random(0)
    values = [True, 0, -1, 2.5, 1e300, "", "text", "auto", [], [1, "a"], {}, {"enabled": [1]}]
    sections = {"": KEYS["used"] + KEYS["unused"]} | KEYS["closed"] | KEYS["open"]
    sections["optimizer.params"] = ["lr", "muon_lr", "adam_lr", "betas", "momentum", "torch_adam"]
    sections["scheduler.params"] = list(SCHEDULERS["WarmupDecayLR"])
    outcomes = set()
    for where, keys in sections.items():
        for key in keys:
            content = section = optimizer(draw.choice(["Adam", "Muon"])) | zero(stage=2)
            content |= scheduler("WarmupDecayLR", total_num_steps=9)
            for outer in filter(None, where.split(".")):
                section = section.setdefault(outer, {})
            section[key] = draw.choice(values)
            try:
                outcomes.add(type(resolve(content)))
            except MattekdError:
                outcomes.add(MattekdError)
    assert len(outcomes) == 2


def test_every_problem_is_reported_at_once(resolve):
    content = {"train_batch_size": 0, "gradient_cliping": 1, "fp16": {"hysteresis": "a"}}
    content |= zero(stage=7, overlap=True) | optimizer("Adam", esp=1, betas=[2, 2])
    with pytest.raises(MattekdError, match="has 8 problems") as raised:
        resolve(content | scheduler("Cosine"))
    for word in ("train_batch", "cliping", "hysteresis", "stage", "overlap", "esp", "beta", "Cos"):
        assert word in str(raised.value)
