"""Each optimizer and the average of the weights, in the real engine, against plain PyTorch."""

import copy
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import nn

from mattekd import MattekdError
from mattekd.config.recipes import shipped
from mattekd.config.settings import Settings
from mattekd.engine import Engine, ParameterGroup
from mattekd.engine.ds_config import student_config
from mattekd.model.transforms.batchnorm import BatchNormPolicy, convert_batchnorm
from mattekd.optimizers import OPTIMIZERS, OptimizerSpec, register_optimizer
from mattekd.optimizers.muon import Muon, orthogonalize
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.launch import read_launch
from mattekd.workflows.footage.recipe import as_written
from tests.support.jobs import changed, learn, relative_error
from tests.support.processes import PATIENCE, Ranks, zero

RATE, DECAY, EMA, ITERATIONS = 0.01, 0.1, 0.25, 4
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# As a share of how far the weights have moved. In 16 bits the ranks' gradients are rounded twice.
TOLERANCE = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.1}


def by_svd(matrix):
    """Return what Muon's five iterations are defined to give."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


class PlainMuon:
    def __init__(self, parameters, lr, weight_decay):
        self.momenta = {p: torch.zeros_like(p) for p in parameters if p.shape[:2] in MATRICES}
        rest = [p for p in parameters if p not in self.momenta]
        self.adam = torch.optim.AdamW(rest, lr, (0.9, 0.98), weight_decay=weight_decay)

    @torch.no_grad()
    def step(self):
        self.adam.step()
        for p, momentum in self.momenta.items():
            if p.grad is not None:
                momentum.mul_(0.9).add_(p.grad)
                update = by_svd((p.grad + 0.9 * momentum).flatten(1))
                p -= RATE * (DECAY * p + 0.3 * max(update.shape) ** 0.5 * update.view_as(p))


class PlainLamb:
    """One tensor at a time, as DeepSpeed's kernel computes it."""

    def __init__(self, parameters, lr, weight_decay):
        self.states = dict.fromkeys(parameters, (0, 0, 0))

    @torch.no_grad()
    def step(self):
        for p, (n, m, v) in self.states.items():
            if p.grad is not None:
                n, m, v = n + 1, 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
                self.states[p], update = (n, m, v), m / (v.sqrt() + 1e-8) + DECAY * p
                trust = (p.norm() / update.norm()).clamp(0.01, 10) if p.any() else 1
                p -= RATE * (1 - 0.999**n) ** 0.5 / (1 - 0.9**n) * trust * update


class PlainLion:
    def __init__(self, parameters, lr, weight_decay):
        self.momenta = dict.fromkeys(parameters, 0)

    @torch.no_grad()
    def step(self):
        for p, m in self.momenta.items():
            if p.grad is not None:
                p -= RATE * ((0.9 * m + 0.1 * p.grad).sign() + DECAY * p)
                self.momenta[p] = 0.999 * m + 0.001 * p.grad


@register_optimizer("counting", state=["row_var", "col_var", "variance"], counters=["step", "n"])
class Counting(torch.optim.Adafactor):
    """A plugin whose state has other shapes than its parameters, and holds a Python number."""

    def step(self):
        super().step()
        for p, state in self.state.items():
            if state and p.grad is not None:
                state["n"] = state.get("n", 0) + 1
                p.data.mul_(1 - 0.01 / state["n"])


MATRICES = [(8, 3), (12, 8), (6, 12)]
PLAIN = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "lamb": PlainLamb,
    "muon": PlainMuon,
    "counting": Counting,
}
# They act on a gradient's sign at first, which 16 bits may flip, so they are compared in fp32.
IN_FP32 = {"lion": PlainLion} | {
    name.lower(): getattr(torch.optim, name)
    for name in ("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop")
}
PLAIN |= IN_FP32


class Network(nn.Module):
    """Wide, tall and depthwise kernels, vectors, and a head that only every other step uses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh()),
            *(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 12, 1), nn.Tanh()),
        )
        self.head = nn.Sequential(nn.Conv2d(12, 6, 1), nn.Tanh(), nn.Conv2d(6, 1, 1))
        convert_batchnorm(self, BatchNormPolicy())

    def forward(self, x, with_head):
        x = self.body(x.to(self.body[0].weight.dtype))
        return ((self.head(x) if with_head else x).float() - 0.5).square().mean()


def batch(iteration, rank):
    return torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(9 * iteration + rank))


def running_copy(state, precision):
    network = Network()
    network.load_state_dict(state)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(DTYPES[precision])
    return network


def plain_loop(name, precision, ranks):
    """Return the trained weights and their average."""
    master = Network()
    optimizer = PLAIN[name](list(master.parameters()), lr=RATE, weight_decay=DECAY)
    average = copy.deepcopy(master.state_dict())
    for iteration in range(ITERATIONS):
        for with_head in (True, False):
            copies = [running_copy(master.state_dict(), precision) for _ in range(ranks)]
            for rank, network in enumerate(copies):
                network(batch(iteration, rank), with_head).backward()
            for p, *own in zip(*(each.parameters() for each in (master, *copies)), strict=True):
                p.grad = None if own[0].grad is None else sum(q.grad.float() for q in own) / ranks
            master.load_state_dict(dict(copies[0].named_buffers()), strict=False)
            optimizer.step()
        kept = min(EMA, (1 + iteration) / (10 + iteration))
        for key, value in master.state_dict().items():
            is_float = value.is_floating_point()
            average[key] = kept * average[key] + (1 - kept) * value if is_float else value
    return master.state_dict(), average


def start(config, weights, state):
    network = Network()
    network.load_state_dict(weights)
    groups = [
        ParameterGroup(name, RATE, (), dict(part.named_parameters(name)))
        for name, part in network.named_children()
    ]
    return Engine(network, groups, config, state, EMA)


def run(engine, iterations, device):
    for iteration in iterations:
        for active in (["body", "head"], ["body"]):
            loss = engine(batch(iteration, dist.get_rank()).to(device), "head" in active)
            assert learn(engine, loss, active).applied
        engine.end_iteration(iteration)


def configure(folder, name, content, ranks=1, on_gpu=False, **more):
    path = folder / f"{dist.get_rank()}.json"
    path.write_text(json.dumps(content))
    settings = Settings(optimizer=name, deepspeed_config=path, **{"weight_decay": DECAY} | more)
    return student_config(settings, ranks, on_gpu)


def check(cluster, folder, name, stage, precision):
    case, ranks, device = (name, stage, precision), cluster.world_size, cluster.device
    content = zero(stage, precision)
    content["zero_optimization"]["round_robin_gradients"] = stage == 2  # It reorders the masters.
    config = configure(folder, name, content, ranks, cluster.on_gpu)
    first = Network().state_dict()
    whole = start(config, first, {})
    run(whole, range(2), device)
    saved = [load(save(part)) for part in (whole.output_weights(), whole.optimizer_state())]

    # Validation computes with the average, and leaves no trace on what follows.
    whole.module.eval()
    with torch.no_grad(), whole.using_output_weights():
        score = whole(batch(0, 0).to(device), True).item()
    whole.module.train()
    expected = running_copy(saved[0], precision).eval()(batch(0, 0), True).item()
    assert score == pytest.approx(expected, rel=1e-2 if cluster.on_gpu else 1e-5), case
    run(whole, range(2, ITERATIONS), device)

    resumed = start(config, *saved)
    run(resumed, range(2, ITERATIONS), device)
    for part in (Engine.weights, Engine.output_weights, Engine.optimizer_state):
        assert not changed(part(whole), part(resumed)), case

    results = whole.weights(), whole.output_weights()
    for ours, plain in zip(results, plain_loop(name, precision, ranks), strict=True):
        for is_buffer in (False, True) if cluster.rank == 0 else (False,):
            keys = [k for k in first if ("running" in k) == is_buffer and "tracked" not in k]
            moved = ({k: side[k] - first[k] for k in keys} for side in (ours, plain))
            assert relative_error(*moved) < TOLERANCE[precision], case
    whole.close()
    resumed.close()


def check_on_each_rank(folder, cases):
    cluster = Cluster(read_launch(Settings()), PATIENCE)
    for case in cases:
        check(cluster, folder, *case)
    cluster.close()


QUICK = [("adamw", 3, "fp32"), ("sgd", 2, "fp16"), ("muon", 0, "fp32"), ("counting", 0, "fp32")]
QUICK += [("lamb", 0, "fp32"), ("lion", 2, "fp32"), ("adagrad", 1, "fp32")]
MATRIX = [
    (name, stage, precision)
    for name in PLAIN
    for stage in range(4 if OPTIMIZERS[name].works_on_shards else 1)
    for precision in (["fp32"] if name in IN_FP32 else DTYPES)
]


@pytest.mark.parametrize(
    ("name", "stage", "precision"),
    [
        case if case in QUICK or case[0] == "muon" else pytest.param(*case, marks=pytest.mark.slow)
        for case in MATRIX
    ],
)
def test_one_rank_matches_a_plain_loop_and_resumes(cluster, tmp_path, name, stage, precision):
    check(cluster, tmp_path, name, stage, precision)


@pytest.mark.parametrize(
    "cases", [QUICK, pytest.param(MATRIX, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_two_ranks_match_a_plain_loop_and_resume(tmp_path, cases):
    Ranks(check_on_each_rank, tmp_path, cases, ranks=2).succeed()


@pytest.mark.parametrize("shape", [(8, 72), (72, 8), (16, 16), (40, 900)])
@pytest.mark.parametrize("rank", [1, 4, 999])
def test_orthogonalize_equals_its_definition(shape, rank):
    torch.manual_seed(rank)
    matrix = 1e-6 * torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    ours, expected = orthogonalize(torch.stack([matrix, 0 * matrix])), by_svd(matrix)
    assert (ours[0] - expected).norm() < 5e-3 * expected.norm()
    assert not ours[1].any()


def test_muon_agrees_with_torchs_on_a_matrix():
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(16, 48, requires_grad=True) for _ in range(2))
    options = {"momentum": 0.9, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = Muon([ours], 0.2), torch.optim.Muon([theirs], 0.3, **options)
    for gradient in torch.randn(3, 16, 48):
        ours.grad, theirs.grad = gradient, gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # torch's multiplies in bf16.


def test_adam_without_bias_correction(cluster, tmp_path):
    content = {"optimizer": {"type": "Adam", "params": {"bias_correction": False, "eps": 1e-15}}}
    config = configure(tmp_path, "adam", content, weight_decay=0)
    engine = start(config, first := Network().state_dict(), {})
    learn(engine, engine(batch(0, 0).to(cluster.device), True), ["body", "head"])
    moved = engine.weights()["head.2.bias"] - first["head.2.bias"]
    assert moved.abs().item() == pytest.approx(RATE * 0.1 / 0.001**0.5, rel=1e-4)
    engine.close()


ADAM = {"type": "Adam", "params": {"weight_decay": 0.5}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("muon", zero(1), "--optimizer muon needs whole parameters.*stage to 0"),
        ("moun", {}, "Did you mean 'muon'"),
        ("sgd", {"optimizer": ADAM}, 'remove the "optimizer" to use --optimizer sgd'),
        ("adam", {"optimizer": ADAM}, "contradicts --weight-decay"),
        ("forgetful", {}, "was not told of its state 'square_avg'"),
        ("factored", {}, "to work on shards, its 'row_var' needs"),
    ],
)
def test_refusals(cluster, tmp_path, monkeypatch, name, content, message):
    factored = OptimizerSpec(torch.optim.Adafactor, ("row_var", "col_var"), ("step",), True)
    monkeypatch.setitem(OPTIMIZERS, "factored", factored)
    monkeypatch.setitem(OPTIMIZERS, "forgetful", OptimizerSpec(torch.optim.RMSprop, ("step",)))
    with pytest.raises(MattekdError, match=message):
        configure(tmp_path, name, content)


@pytest.mark.slow
def test_the_binary_recipe_keeps_weights_where_their_sign_has_a_gradient():
    recipe = as_written(shipped("recipes/footage-1bit.yaml"))
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(16, 16))
    optimizer = Muon([weight], float(recipe["lr"]), weight_decay=recipe.get("weight_decay", 0))
    for _ in range(10_000):
        weight.grad = torch.randn(16, 16)
        optimizer.step()
    assert weight.abs().max() < 1
