"""Which way imports point."""

import ast

import pytest

from tests.processes import ROOT

MAY_IMPORT = {
    "train_loss.py": set(),
    "evaluation": {"evaluation"},
    "dataset": {"dataset", "errors"},
    "storage": {"storage", "errors"},
    "model": {"model", "storage", "errors"},
    "inference": {
        "inference",
        "model",
        "dataset",
        "evaluation",
        "storage",
        "errors",
        "__version__",
    },
    "distill": {"distill", "model", "storage", "errors", "values"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def sources(name):
    return [ROOT / name] if name.endswith(".py") else list((ROOT / name).rglob("*.py"))


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_the_lower_layers_know_nothing_of_training(name):
    used = {words[1] for path in sources(name) for words in imports(path) if words[0] == "mattekd"}
    assert used <= MAY_IMPORT[name]


def test_deepspeed_is_imported_in_one_package():
    paths = [path for name in (*MAY_IMPORT, "training") for path in sources(name)]
    paths += ROOT.glob("mattekd/*.py")
    users = {path.parent for path in paths if any(w[0] == "deepspeed" for w in imports(path))}
    assert users == {ROOT / "training/engine"}
