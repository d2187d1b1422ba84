"""Write what a user of the second release has stored, into the current folder.

This runs on the release's code, so its private imports must not follow a move.
"""

import re
from pathlib import Path

from mattekd.config.flags import parse_flags
from mattekd.config.recipes import as_recipe
from mattekd.config.settings import SECTIONS, flag
from mattekd.dataset.sources import synthetic
from mattekd.model import load_network
from mattekd.storage.weights import write_weights
from tests.integration.test_export import calibrated
from tests.release import program, writing
from tests.release.interface import SECOND
from tests.support.keyer import write_footage, write_keyer

VALUES = writing.VALUES | {
    "widths": ["{decode1: 16}"],
    "stream_length": ["4"],
    "teacher_size": ["256", "320,256"],
    "teacher_mean": ["0.5", "0.5,0.25,0.75"],
    "teacher_std": ["0.5"],
}
KINDS = {"integer": int, "number": float}


def each_flag():
    """Yield each of the trainer's flags with each of its choices."""
    for section in SECTIONS:
        for name, schema in section.describe().items():
            needed = ["--distill"] if "teacher" in name or name == "distill_terms" else []
            needed += ["--unlabeled", "footage"] if name == "labels" else []
            if schema.get("type") == "boolean":
                yield [*needed, flag(name)]
                yield [flag(name), f"--no-{flag(name)[2:]}"]
                continue
            choices = [schema["const"]] if "const" in schema else schema.get("enum")
            for value in (
                VALUES.get(name) or choices or [writing.ANY[KINDS.get(schema["type"], str)]]
            ):
                yield [*needed, flag(name), value]


def resolve(words):
    return [as_recipe(stage) for stage in parse_flags(words).values()]


def write_inputs():
    writing.write_inputs(synthetic, calibrated)
    write_keyer(Path("keyer.pth"))
    write_footage(Path("footage"), program.VIDEOS, program.PHOTOGRAPHS, size=(256, 144))
    calibrated("bimobilenet_small", Path())
    sized = load_network(calibrated("bimobilenet", Path()))
    sized.frame_size = 48
    write_weights(Path("bimobilenet.pth"), sized.state_dict())
    manual = Path("release/docs/extending.md").read_text()
    for code, name in re.findall(r"```python\n(# (\w+\.py),.*?)```", manual, re.DOTALL):
        Path(f"documented_{name}").write_text(code)


if __name__ == "__main__":
    writing.write_interface(SECOND, each_flag(), Path("release/mattekd/recipes"), resolve)
    write_inputs()
    writing.run_apart(program.distilling(minutes=0.01))
    Path("student").rename("student-as-left")
    exports = (
        "export --checkpoint bimobilenet.pth --output version-2.bits",
        "export --checkpoint bimobilenet_small.pth --output version-3.bits",
        "export --checkpoint keyer.pth --output int8.onnx --precision int8 --footage footage",
        "export --checkpoint keyer.pth --output alpha.onnx --outputs alpha",
    )
    writing.write_outputs(SECOND, exports)
