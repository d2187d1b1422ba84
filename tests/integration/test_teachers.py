"""Twins, several teachers, plugins and the shipped recipes, under the real engine."""

import math

import pytest
import torch
import yaml

from mattekd import MattekdError
from mattekd.config.flags import parse_flags
from mattekd.distill.codebook import write_codebook
from mattekd.distill.terms.base import TERMS
from mattekd.model import MattingNetwork, load_network
from mattekd.model.blocks.layers import BinaryConv2d, Sign
from mattekd.storage.weights import read_weights, write_weights
from tests.support.jobs import assert_same_training, changed, iterate
from tests.support.marks import slow
from tests.support.processes import ROOT, metrics, train, zero

PLUGIN = """
from mattekd.distill.terms import Term, register_term

@register_term("power")
class Power(Term):
    exponent: float = 1

    def error(self, student, teacher):
        return (student - teacher).abs() ** self.exponent
"""


@pytest.mark.parametrize(
    ("variant", "binary_activations"),
    [("bimobilenet_float", False), ("bimobilenet_float_weights", True)],
)
def test_a_twin_has_float_weights_and_is_recognised(tmp_path, variant, binary_activations):
    write_weights(tmp_path / "twin.pth", MattingNetwork(variant).state_dict())
    twin = load_network(tmp_path / "twin.pth")
    assert twin.variant == variant
    assert twin.state_dict().keys() == {"bits", *MattingNetwork("bimobilenet").state_dict()}
    x = torch.tensor([-2, 0.25])
    for module in twin.modules():
        if isinstance(module, Sign):
            assert module(x).tolist() == [-1, 1 if binary_activations else 0.25]
        elif isinstance(module, BinaryConv2d):
            weight = module.weight
            torch.testing.assert_close(
                module.binary_weight(), weight - weight.mean((1, 2, 3), True)
            )


def test_the_stages_of_binarisation_start_from_each_other(flags, distilling, tmp_path):
    rates = {"learning_rate_backbone": 0, "max_steps": 1, "passes": "matting"}
    train([*flags(**rates, **distilling), "--stages", "recipes/binarize"]).succeed()
    files = sorted((tmp_path / "run/ckpt").glob("*/epoch-*.pth"))
    variants = [load_network(file).variant for file in files]
    assert variants == ["bimobilenet_float", "bimobilenet_float_weights", "bimobilenet"]
    first, last = (read_weights(files[n]) for n in (0, 2))
    del first["bits"]
    assert (first["aspp.aspp1.2.weight"] - last["aspp.aspp1.2.weight"]).abs().max() < 1e-3
    assert "aspp.aspp1.2.weight" in changed(first, last)


def test_a_resume_does_not_change_the_twin(flags):
    train(flags(model_variant="bimobilenet_float", max_steps=1, passes="matting")).succeed()
    again = flags(model_variant="bimobilenet_float_weights", resume="auto")
    assert "it holds a bimobilenet_float." in train(again).fail()


@pytest.mark.tiny
def test_each_teacher_gets_its_default_terms(make_job, distilling, teacher, dinov2):
    extras = f"{{second: '{teacher}', third: '{dinov2}'}}"
    job = make_job(foundation_teacher=dinov2, extra_teachers=extras, **distilling)
    links = job.learner.task.distiller.links
    assert {link.teacher for link in links} == {"matting", "foundation", "second", "third"}
    assert {"layers", "layers_second", "foundation_third"} < {link.spec.name for link in links}
    assert all(math.isfinite(v) for outcome in iterate(job, 1) for v in outcome.scalars.values())


@pytest.mark.parametrize(
    ("variant", "twin", "teacher", "stage"),
    [
        ("tiny_binary", "tiny_binary", "tiny", 3),
        slow("bimobilenet_small", "bimobilenet_small", "full", 3),
        *(slow("bimobilenet", "bimobilenet_float", "full", stage) for stage in (2, 3)),
    ],
    indirect=["teacher"],
)
def test_all_terms_and_teachers_resume_exactly_on_two_ranks(
    flags, distilling, dinov2, footage, tmp_path, variant, twin, stage
):
    block = "backbone.stages.1" if variant == "tiny_binary" else "backbone.feature.3"
    write_weights(tmp_path / "twin.pth", MattingNetwork(twin).state_dict())
    write_codebook(tmp_path / "concepts.npy", torch.randn(8, 32))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "terms.yaml").write_text(f"""
extra_teachers: {{twin: '{tmp_path}/twin.pth'}}
distill_terms:
  l2: {{teacher: twin, taps: [{block}.*]}}
  standardized: {{edge_weight: 2, schedule: {{0: 1, 1: 0}}}}
  cosine: {{teacher: foundation, taps: [f3, f4]}}
  codebook: {{teacher: foundation, file: '{tmp_path}/concepts.npy'}}
  attention: {{taps: [f2]}}
  channel_kl: {{taps: [decoder.decode2], edge_weight: 1}}
  power: {{taps: [project_mat], exponent: 1.5, passes: [unlabeled]}}
  affinity:
  alpha:
  foreground:
  segmentation:
  temporal: {{edge_weight: 1}}
  state:
""")
    settings = {"model_variant": variant, "config": zero(stage), "schedule_steps": 2}
    settings |= {"foundation_teacher": dinov2, "unlabeled": footage, "sync_bn": "off", **distilling}
    more = [f"--config={tmp_path}/terms.yaml", f"--plugin={tmp_path}/plugin.py", "--resume=auto"]
    for run, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        output = train([*flags(run, max_steps=steps, **settings), *more], ranks=2).succeed()

    assert "Resuming from" in output
    assert output.count("Changed since") == 1
    assert_same_training(tmp_path / "whole", tmp_path / "resumed")
    tags = [tag for tag, value in metrics(tmp_path / "whole")[0].items() if value]
    assert {tag.split("/")[1] for tag in tags if tag.startswith("distill_")} == {*TERMS, "power"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--foundation-teacher=x"], "Add --distill"),
        (["--distill-terms={l2: }"], "Add --distill"),
        (["--distill", "--distill-terms=l2"], "must be a mapping"),
        (["--distill", "--distill-terms={l2: , l2: }"], "'l2' is given twice"),
        (["--distill", "--distill-terms=&a {l2: *a}"], "nested more than 8 levels deep"),
        (["--distill", "--distill-terms={l2: {teacher: foundation}}"], "the teachers are matting"),
        (["--distill", "--extra-teachers={matting: a.pth}"], "cannot be used as a name"),
        (["--passes=mating"], "Did you mean 'matting'"),
        (["--passes=,"], "--passes is empty"),
        (["--passes=codebook,matting"], "trained alone"),
        (["--passes=fusion", "--distill"], "takes no --distill"),
        (["--passes=fusion", "--seq-length-lr=1"], "of 2 or more"),
        (["--passes=unlabeled"], "needs --unlabeled"),
    ],
)
def test_bad_flags(words, message):
    with pytest.raises(MattekdError, match=message):
        parse_flags(words)


def test_a_recipe_cannot_name_a_plugin(tmp_path):
    (tmp_path / "recipe.yaml").write_text("plugin: code.py")
    with pytest.raises(MattekdError, match="'plugin' is not a setting"):
        parse_flags([f"--config={tmp_path}/recipe.yaml"])


@pytest.mark.parametrize(
    "recipe", sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("mattekd/recipes/**/*.yaml"))
)
def test_the_numbers_and_names_of_a_shipped_recipe_reach_the_settings(recipe):
    written = yaml.safe_load((ROOT / recipe).read_text())
    del written["version"]
    settings = parse_flags([f"--config={ROOT / recipe}", "--unlabeled=footage"])[None]
    assert written.keys() <= vars(settings).keys()
    for name, value in written.items():
        if isinstance(value, int | float) or name == "model_variant":
            assert getattr(settings, name) == value, name
