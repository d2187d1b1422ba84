"""`mattekd check-data`: read all that a run would, before it is queued."""

import logging
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from mattekd.config.settings import Settings
from mattekd.dataset import checks
from mattekd.dataset.checks import Checkable, Finding
from mattekd.dataset.sampling import Crop, Sample, SampleSet, seeded
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.errors import MattekdError, listing
from mattekd.storage import atomic
from mattekd.training.data import paths_of
from mattekd.training.passes import open_sets

log = logging.getLogger(__name__)

_TILE, _COLUMNS, _LABEL_WIDTH = 160, 6, 150
_SHOWN_PROBLEMS = 20
_QUEUED = 1024


def check_data(settings: Settings, sheet: Path, sample: int | None) -> None:
    """Report on every set. Raise if something would stop or spoil training."""
    problems: list[str] = []
    sets = _all_sets(settings, problems)
    read: dict[int, list[Finding]] = {}
    training: dict[bytes, str] = {}
    for name, samples in sorted(sets.items(), key=lambda item: item[0].endswith("valid")):
        log.info("%s: %d samples", name, len(samples))
        for title, data in _parts(samples):
            if id(data) in read:
                continue
            read[id(data)] = findings = _examine_all(data, sample)
            bad = [finding.problem for finding in findings if finding.problem]
            frames = sum(finding.frames for finding in findings)
            log.info("  %s: %d frames read, %d problems", title, frames, len(set(bad)))
            problems += bad
            if verdict := checks.verdict(findings):
                problems.append(f"In {name}, {verdict}")
            _report_oddities(findings, training, name.endswith("valid"))
    if sets:
        _draw(sets, sheet)
        log.info("Augmented samples, each beside its label, are in %s.", sheet)
    problems = list(dict.fromkeys(problems))
    for problem in problems[:_SHOWN_PROBLEMS]:
        log.info("Problem: %s", problem)
    if len(problems) > _SHOWN_PROBLEMS:
        atomic.write_file(sheet.with_suffix(".txt"), os.fsencode("\n".join(problems) + "\n"))
        log.info("All are listed in %s.", sheet.with_suffix(".txt"))
    if problems:
        raise MattekdError(f"{len(problems)} problem(s) would stop or spoil training.")
    log.info("Nothing was found that would stop or spoil training.")


def _all_sets(settings: Settings, problems: list[str]) -> dict[str, SampleSet]:
    """Open each kind apart, so that one's error hides nothing, and both sets of foregrounds."""
    paths, runs = paths_of(settings), {}
    plain = replace(settings, teacher_checkpoint=None, foundation_teacher=None, extra_teachers=None)
    if settings.wants("matting"):
        present = [d for d in ("videomatte", "imagematte") if paths[f"{d}_dir"].exists()]
        for dataset in present or ([] if settings.unlabeled else [settings.dataset]):
            hr = dataset == "videomatte" and paths["videomatte_hd_dir"].exists()
            runs[f"{dataset} "] = replace(plain, dataset=dataset, passes="matting", train_hr=hr)
    if settings.unlabeled:
        runs[""] = replace(plain, passes="unlabeled", disable_validation=True)
    sources = (path for name, path in paths.items() if name.startswith(("coco", "s", "youtube")))
    if settings.wants("segmentation") and (not runs or any(path.exists() for path in sources)):
        runs["segmentation "] = replace(plain, passes="segmentation")
    sets: dict[str, SampleSet] = {}
    for prefix, run in runs.items():
        try:
            sets |= {prefix + name: samples for name, samples in open_sets(run).items()}
        except MattekdError as error:
            problems.append(str(error))
    return sets


def _parts(samples: SampleSet) -> Iterator[tuple[str, Checkable]]:
    if isinstance(samples, MattingSet):
        yield str(samples.people.colour.root), samples.people
        yield from ((str(kind.root), kind) for kind in samples.backgrounds)
    elif isinstance(samples, UnlabeledSet):
        yield str(samples.footage.clips.root), samples.footage.clips
    elif isinstance(samples, Checkable):
        yield "images and masks", samples


def _examine_all(data: Checkable, sample: int | None) -> list[Finding]:
    pieces = checks.pieces_of(data, whole_videos=sample is None)
    pieces = pieces if sample is None else checks.spread(pieces, sample)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        findings = (
            finding
            for first in range(0, len(pieces), _QUEUED)
            for finding in pool.map(partial(checks.examine, data), pieces[first : first + _QUEUED])
        )
        return list(tqdm(findings, total=len(pieces), leave=False, disable=None))


def _report_oddities(findings: list[Finding], training: dict[bytes, str], validating: bool) -> None:
    if empty := [finding.name for finding in findings if finding.peak == 0]:
        log.warning("These have an empty label: %s.", listing(empty, limit=4))
    if not validating:
        training.update((digest, f.name) for f in findings for digest in f.digests)
    elif shared := {f.name: training[d] for f in findings for d in f.digests if d in training}:
        pairs = [f"{valid} (as in {train})" for valid, train in shared.items()]
        log.warning("Validation data is also in training: %s.", listing(pairs, limit=3))


def _draw(sets: Mapping[str, SampleSet], path: Path) -> None:
    sheet = Image.new("RGB", (_LABEL_WIDTH + 2 * _TILE * _COLUMNS, _TILE * len(sets)), "white")
    for row, (name, samples) in enumerate(sets.items()):
        ImageDraw.Draw(sheet).text(
            (4, _TILE * row + _TILE // 2), name.replace(" ", "\n"), "black", font_size=16
        )
        for column in range(_COLUMNS):
            try:
                loaded = samples.load(
                    column * len(samples) // _COLUMNS, seeded(column), Crop(_TILE - 4, _TILE - 4)
                )
            except MattekdError:
                continue  # It is among the problems.
            tile = Image.fromarray(np.concatenate(_picture_and_label(loaded), axis=1))
            sheet.paste(tile, (_LABEL_WIDTH + 2 * _TILE * column, _TILE * row))
    atomic.write_picture(path, sheet)


def _picture_and_label(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    first = {name: clip[0] for name, clip in sample.items()}
    label = first.get("pha", first.get("seg"))
    if "fgr" in first:
        alpha = first["pha"] / 255
        first["img"] = (first["fgr"] * alpha + first["bgr"] * (1 - alpha)).astype(np.uint8)
    return first["img"], np.full_like(first["img"], 255) if label is None else label.repeat(3, 2)
