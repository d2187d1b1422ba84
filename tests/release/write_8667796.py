"""Write what a user of the first release has stored, into the current folder.

This runs on the release's code, so its private imports must not follow a move.
"""

from dataclasses import fields
from pathlib import Path

from mattekd.dataset import synthetic
from mattekd.training.flags import parse_flags
from mattekd.training.recipes import as_recipe, kind_of
from mattekd.training.settings import Settings, flag
from tests.release import writing
from tests.release.interface import FIRST
from tests.test_export import calibrated


def each_flag():
    """Yield each of the trainer's flags with each of its choices."""
    for option in fields(Settings):
        name, kind = option.name, kind_of(option.name)
        needed = ["--distill"] if "teacher" in name or name == "distill_terms" else []
        if kind is bool:
            yield [flag(name)]
            yield [flag(name), f"--no-{flag(name)[2:]}"]
            continue
        for value in option.metadata["choices"] or writing.VALUES.get(name) or [writing.ANY[kind]]:
            yield [*needed, flag(name), value]


def resolve(words):
    return [as_recipe(stage) for stage in parse_flags(words).values()]


if __name__ == "__main__":
    writing.write_interface(FIRST, each_flag(), Path("release/recipes"), resolve)
    writing.write_inputs(synthetic, calibrated)
    writing.write_outputs(FIRST)
