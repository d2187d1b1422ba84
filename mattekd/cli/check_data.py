"""`mattekd check-data`."""

from pathlib import Path

from mattekd.config.flags import parse_flags
from mattekd.config.sections import Section
from mattekd.config.values import Count, File
from mattekd.storage.outputs import check_ours, check_replaceable

_NAMING_A_RUN = ("--config", "--stages", "--dataset", "--passes")


class Options(Section):
    """Read the data of a run before it starts. Give it the run's flags, such as --prefix."""

    sheet: File | None = None
    """Draw augmented samples of each set, beside their labels, in this picture. The default is
    check-data.png."""
    sample: Count | None = None
    """Read only this many frames from all over each set. By default every frame is read."""


def run(options: Options, trainer_flags: list[str]) -> None:
    from mattekd.training.checks.data import check_data

    sheet = options.sheet or Path("check-data.png")
    if options.sheet is None:
        check_replaceable("--sheet", sheet)
        check_ours("--sheet", [sheet])
    survey = not any(word.partition("=")[0] in _NAMING_A_RUN for word in trainer_flags)
    check_data(parse_flags(trainer_flags), sheet, options.sample, survey)
