"""`mattekd demo`."""

from pathlib import Path

from mattekd.config.sections import Section
from mattekd.config.values import Count, Folder


class Options(Section):
    """Generate data, train a teacher, distil it under DeepSpeed's launcher, and draw the result."""

    output: Folder = Path("demo")
    """Everything is written to this folder."""
    steps: Count = 200
    """Each network trains for this many iterations."""
    with_footage: bool = False
    """Then run `mattekd distill` on generated footage, and matte a clip with its student. This
    takes several minutes more."""


def run(options: Options) -> None:
    from mattekd.workflows.demo import run_demo

    run_demo(options.output, options.steps, options.with_footage)
