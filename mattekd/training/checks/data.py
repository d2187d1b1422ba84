"""`mattekd check-data`: read all that a run would, before it is queued."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mattekd.config.sections.paths import PathSettings
from mattekd.config.sections.segmentation import SegmentationSettings
from mattekd.config.settings import Settings
from mattekd.cores import usable_cores
from mattekd.dataset import checks
from mattekd.dataset.checks import Finding, Origin
from mattekd.dataset.sampling import Crop, Sample, SampleSet, seeded
from mattekd.dataset.sources.layouts import subfolder
from mattekd.errors import MattekdError, listing
from mattekd.media.sheets import contact_sheet
from mattekd.storage import atomic
from mattekd.storage.outputs import MARK, check_outputs, is_ours
from mattekd.training.passes import open_sets
from mattekd.training.passes.sets import Sets, paths_of
from mattekd.training.passes.unlabeled import has_labeller
from mattekd.training.tasks import task_of

log = logging.getLogger(__name__)

_DRAWN_SAMPLES, _DRAWN_CROP = 6, Crop(176, 176)
_SHOWN_PROBLEMS = 20
_FAINT = "The labels that go with {} are faint, but their set runs to 255. Scale them to that."
_CHOOSING_DATA = (
    *("prefix", "dataset", "unlabeled", "passes", "train_hr", "disable_validation"),
    *(field.name for section in (PathSettings, SegmentationSettings) for field in fields(section)),
)
"""Stages that agree in these settings read the same files."""


def sets_of(settings: Settings) -> Sets:
    """Open a run's sets as the trainer does."""
    return open_sets(settings, task_of(settings).families)


def check_data(
    stages: Mapping[str | None, Settings], sheet: Path, sample: int | None, survey: bool = False
) -> None:
    """Report on every stage's sets. Raise if something would stop or spoil training.

    A `survey` also reads the sets of foregrounds that are there, but that the run does not use.
    """
    _check_sheet(sheet, stages.values())
    runs = {stage or "": settings for stage, settings in stages.items()}
    if survey:
        runs |= _other_runs(runs[""])
    problems: list[str] = []
    sets = _open_all(runs, problems)
    _read_all(sets, sample, problems)
    if sets:
        rows = [(name, _drawn(samples)) for name, samples in sets.items()]
        atomic.write_picture(sheet, contact_sheet(rows))
        log.info("Augmented samples, each beside its label, are in %s.", sheet)
    problems = list(dict.fromkeys(problems))
    _list_problems(problems, sheet.with_suffix(".txt"))
    if problems:
        raise MattekdError(f"{len(problems)} problem(s) would stop or spoil training.")
    log.info("Nothing was found in the data that would stop or spoil training.")


def _check_sheet(sheet: Path, stages: Iterable[Settings]) -> None:
    """Refuse to draw over a picture of any set, whether or not that set can be opened."""
    real = sheet.resolve()
    folders = (
        folder.resolve()
        for settings in stages
        for folder in (*paths_of(settings).values(), settings.unlabeled)
        if folder is not None
    )
    beside_layers = any(subfolder(real.parent, role) for role in ("pha", "seg", "train"))
    is_data = sheet.exists() and not beside_layers and any(map(real.is_relative_to, folders))
    check_outputs({"--sheet": sheet}, {"the data": sheet if is_data else None})
    atomic.picture_format(sheet)


def _list_problems(problems: list[str], path: Path) -> None:
    """Print the first few and write all to a file, unless a file of the user's has that name."""
    if is_ours(path):
        path.unlink()  # An earlier list must not stay beside this run's sheet.
    is_free = not os.path.lexists(path)
    for problem in problems[: _SHOWN_PROBLEMS if is_free else None]:
        log.info("Problem: %s", problem)
    if is_free and len(problems) > _SHOWN_PROBLEMS:
        atomic.write_file(path, os.fsencode("\n".join([f"{MARK} check-data:", *problems, ""])))
        log.info("All are listed in %s.", path)


def _other_runs(settings: Settings) -> dict[str, Settings]:
    present, runs = {name for name, path in paths_of(settings).items() if path.exists()}, {}
    if settings.unlabeled is None:
        settings = replace(settings, passes=("matting",))
    if {"videomatte_dir", "videomatte_hd_dir"} <= present:
        runs["--train-hr"] = replace(settings, train_hr=True)
    if "imagematte_dir" in present:
        runs["--dataset imagematte"] = replace(settings, dataset="imagematte")
    return runs


def _open_all(runs: Mapping[str, Settings], problems: list[str]) -> Sets:
    sets: Sets = {}
    seen = set()
    with _each_notice_once():
        for title, settings in runs.items():
            choice = (has_labeller(settings), *(getattr(settings, n) for n in _CHOOSING_DATA))
            if choice in seen:
                continue
            seen.add(choice)
            before, errors = f"{title}: " if title else "", list[str]()
            try:
                own = open_sets(settings, task_of(settings).families, errors=errors)
                sets |= {before + name: samples for name, samples in own.items()}
            except MattekdError as error:
                errors.append(str(error))
            problems += [before + message for message in errors]
    return sets


@contextmanager
def _each_notice_once() -> Iterator[None]:
    logger, said = logging.getLogger(paths_of.__module__), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _read_all(sets: Sets, sample: int | None, problems: list[str]) -> None:
    training: dict[bytes, str] = {}
    valid_last = dict(sorted(sets.items(), key=lambda item: item[0].endswith("valid")))
    for name, origins in checks.origins_of(valid_last).items():
        log.info("%s: %d samples", name, len(sets[name]))
        for origin in origins:
            findings, folder = _examine_all(origin, sample), origin.clips.root
            bad = [finding.problem for finding in findings if finding.problem]
            bad += origin.clips.left_out.values()
            frames = sum(len(each.piece.numbers) for each in findings if not each.problem)
            log.info("  %s: %d frames read, %d problems", folder, frames, len(set(bad)))
            problems += bad
            if verdict := checks.verdict(findings):
                problems.append(f"In {folder}, {verdict}")
            elif sample is None:  # One frame could be the end of a fade.
                problems += map(_FAINT.format, checks.faint_clips(findings))
            _report_oddities(findings, training, name.endswith("valid"))


def _examine_all(origin: Origin, sample: int | None) -> list[Finding]:
    pieces = origin.pieces(whole_videos=sample is None)
    pieces = pieces if sample is None else checks.first_frames(pieces, sample)
    with ThreadPool(usable_cores()) as pool:
        findings = pool.imap(partial(checks.examine, origin), pieces)
        return list(tqdm(findings, total=len(pieces), leave=False, disable=None))


def _report_oddities(findings: list[Finding], training: dict[bytes, str], validating: bool) -> None:
    if empty := [finding.name for finding in findings if finding.peak == 0]:
        log.warning("These have an empty label: %s.", listing(empty, limit=4))
    if inverted := [finding.name for finding in findings if finding.inverted]:
        log.warning("These labels look inverted: %s.", listing(inverted, limit=4))
    if not validating:
        training.update((digest, f.name) for f in findings for digest in f.digests)
    elif shared := {f.name: training[d] for f in findings for d in f.digests if d in training}:
        pairs = [f"{valid} (as in {train})" for valid, train in shared.items()]
        log.warning("Validation data is also in training: %s.", listing(pairs, limit=3))


def _drawn(samples: SampleSet) -> list[np.ndarray]:
    pictures = []
    for number in range(_DRAWN_SAMPLES):
        with suppress(MattekdError):  # It is among the problems.
            index = number * len(samples) // _DRAWN_SAMPLES
            pictures += _picture_and_label(samples.load(index, seeded(number), _DRAWN_CROP))
    return pictures


def _picture_and_label(sample: Sample) -> list[np.ndarray]:
    first = {name: clip[0] for name, clip in sample.items()}
    if "fgr" in first:
        alpha = first["pha"] / 255
        first["img"] = (first["fgr"] * alpha + first["bgr"] * (1 - alpha)).astype(np.uint8)
    return [first[name] for name in ("img", "pha", "seg") if name in first]
