"""Values measured on the published networks, losses and metrics; see parity/README.md."""

import json

import pytest
import torch

from mattekd import evaluation
from mattekd.model import MattingNetwork
from mattekd.train_loss import coarse_matting_loss, matting_loss
from tests.parity import FOLDER, VARIANTS, published_shapes, seeded_network
from tests.parity.seeded import fingerprint, seeded_frames
from tests.support.marks import slow


def cases(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def assert_fingerprints(tensors, expected):
    for name, values in expected.items():
        assert fingerprint(tensors[name]) == pytest.approx(values, rel=1e-6, abs=1e-9), name


@pytest.mark.parametrize("refiner", ["deep_guided_filter", "fast_guided_filter"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_keys_and_shapes(variant, refiner):
    expected = published_shapes(variant)
    if refiner == "fast_guided_filter":
        expected = {k: v for k, v in expected.items() if not k.startswith("refiner.")}
    state = MattingNetwork(variant, refiner).state_dict()
    assert {key: tuple(value.shape) for key, value in state.items()} == expected


@pytest.mark.parametrize("case", cases("forward"), ids=lambda case: case["variant"])
@torch.no_grad()
def test_forward(case):
    network = seeded_network(case["variant"], case["seed"], case["refiner"])
    network.train(case["mode"] == "train")
    options = case["downsample_ratio"], case["segmentation_pass"]
    rec = [None] * 4
    if case["warm"]:
        rec = network(seeded_frames("before", case["shape"], case["seed"]), *rec, *options)[-4:]
    seen = {}
    for path in ["backbone", *(name for name in case.get("trace", {}) if len(name) > 2)]:
        network.get_submodule(path).register_forward_hook(
            lambda _module, _args, out, path=path: seen.update(
                {path: out[0] if isinstance(out, tuple) else out}
            )
        )

    result = network.predict(seeded_frames("src", case["shape"], case["seed"]), rec, *options)

    seen |= {f"f{i}": feature for i, feature in enumerate(seen["backbone"], 1)}
    seen |= {f"r{i}": state for i, state in enumerate(result.rec, 1)}
    assert_fingerprints(seen | result._asdict(), case.get("trace", {}) | case["expected"])


@pytest.mark.parametrize(
    "case",
    [slow(case) if case["variant"] == "resnet50" else case for case in cases("backward")],
    ids=lambda case: case["variant"],
)
def test_losses_and_gradients(case):
    network = seeded_network(case["variant"], case["seed"]).train()
    batch, frames, _, *size = case["shape"]
    fgr, bgr = (seeded_frames(name, case["shape"], case["seed"]) for name in ("fgr", "bgr"))
    pha = seeded_frames("pha", (batch, frames, 1, *size), case["seed"])

    result = network.predict(fgr * pha + bgr * (1 - pha), downsample_ratio=case["downsample_ratio"])
    loss = matting_loss(result.fgr, result.pha, fgr, pha)
    if result.coarse_pha is not None:
        loss["coarse"] = coarse_matting_loss(result.coarse_fgr, result.coarse_pha, fgr, pha)
        loss["total"] = loss["total"] + 0.25 * loss["coarse"]
    loss["total"].backward()

    assert {name: value.item() for name, value in loss.items()} == pytest.approx(case["loss"])
    parts = {}
    for key, parameter in sorted(network.named_parameters()):
        if parameter.grad is not None:
            parts.setdefault(key.split(".")[0], []).append(parameter.grad.flatten())
    assert parts.keys() == case["gradients"].keys()
    assert_fingerprints({k: torch.cat(v) for k, v in parts.items()}, case["gradients"])


@pytest.mark.parametrize("case", cases("metrics"))
def test_metrics(case):
    true, noise = (seeded_frames(name, case["shape"], case["seed"]) for name in ("true", "pred"))
    pred, true = ((255 * x).round().float() / 255 for x in (0.7 * true + 0.3 * noise, true))
    measured = {
        name: getattr(evaluation, name)(pred, true)[0, 1].item() for name in case["expected"]
    }
    assert measured == pytest.approx(case["expected"], rel=1e-4)
