"""A whole comparison, from the models' files to the report's."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from mattekd.errors import MattekdError
from mattekd.evaluation.comparison.entries import Clock, Entry, TimedEntries, time_entries
from mattekd.evaluation.comparison.models import open_models, required_size
from mattekd.evaluation.comparison.page import page
from mattekd.evaluation.comparison.report import Report, Row, ScoredClip, counted
from mattekd.evaluation.comparison.scenes import scene_scores
from mattekd.evaluation.comparison.scoring import CONSTANTS, Scored, Scores, score
from mattekd.evaluation.comparison.selection import Limits, Selection, open_footage
from mattekd.evaluation.comparison.side_by_side import SideBySideVideo
from mattekd.evaluation.comparison.verdicts import infer_command, judge, with_one_rival_each
from mattekd.evaluation.scoring import Result, means_by_frame
from mattekd.export.timing import one_thread
from mattekd.media.footage import Excerpt
from mattekd.storage import atomic
from mattekd.storage.outputs import check_ours, check_outputs

log = logging.getLogger(__name__)

_NEARLY_CONSTANT = 5
"""The MAD of a constant matte below which the footage tests nothing."""
_FRAMES_FOR_SCENES = 8


def compare(
    models: Sequence[str | Path],
    footage: Path | Sequence[Path] | Excerpt,
    output: Path,
    *,
    true_dir: Path | None = None,
    limits: Limits | None = None,
    input_type: str = "auto",
) -> Report:
    """Write report.html and report.json into `output`, and leave its other files alone.

    A model's path may end in @ and a ratio. `footage` is videos, pictures and folders of either.
    It may be empty if `true_dir` holds pictures too. With one further model, a scored frame costs
    about three times the first model's time, and the timing about as much as 30 frames.
    """
    limits, truth = limits or Limits(), None
    html_file, json_file = output / "report.html", output / "report.json"
    check_outputs({"--output": [html_file, json_file]}, {})
    check_ours("--output", [html_file, json_file])
    if not isinstance(footage, Excerpt):
        paths = [footage] if isinstance(footage, Path) else footage
        footage, truth = open_footage(paths, true_dir, input_type)
    chosen = Selection(footage, truth, limits)  # Its faults show before any tracing.
    log.info("Opening %s.", counted(len(models), "model"))
    opened = open_models(models)
    if (size := required_size(opened, limits.size)) != limits.size:
        chosen = Selection(footage, truth, replace(limits, size=size))
        chosen.notes.append("All was scaled and cropped to the size that an export has built in.")
    typical = chosen.typical_clip
    log.info("Timing them at %d×%d.", *typical.real_size)
    picture = (chosen.first_frame(typical) or {}).get("img")
    timed = time_entries(opened, Clock(typical.size, typical.real_size, picture))
    log.info("Scoring %s.", counted(sum(clip.length for clip in chosen.clips), "frame"))
    try:
        video = SideBySideVideo(chosen.clips, typical.size, 2 + 2 * len(timed.shown_pairs))
    except MattekdError as error:
        video = None
        chosen.notes.append(f"The page has no video. {error}")
    with one_thread():
        scores = score(timed, chosen, video)
        main = [entry for entry in timed.entries if entry.role != "smaller"]
        widest = sorted(chosen.clips, key=lambda clip: clip.size[1] / clip.size[0])
        frames = map(chosen.first_frame, widest[:_FRAMES_FOR_SCENES])  # They show the most room.
        scenes = [scene_scores(main, frame) for frame in frames if frame]
    report = _report(timed, scores, scenes, chosen)
    atomic.write_file(json_file, f"{json.dumps(report.model_dump(), indent=1)}\n".encode())
    atomic.write_file(
        html_file, page(report, timed, scores, video).encode(errors="backslashreplace")
    )
    return report


def _report(
    timed: TimedEntries,
    scores: Scores,
    scenes: list[dict[Entry, dict[str, float]]],
    chosen: Selection,
) -> Report:
    rows = {key: _row(key, timed, result, chosen) for key, result in scores.items()}
    for entry, name in product(scenes[0] if scenes else (), ("spill", "empty_mad")):
        if values := [each[entry][name] for each in scenes if name in each[entry]]:
            setattr(rows[entry], name, fmean(values))
    constant = min((rows[name] for name in CONSTANTS), key=lambda row: row.mad)
    all_rows, notes = [*(rows[entry] for entry in timed.entries), constant], list(chosen.notes)
    example = chosen.typical_clip
    if len({clip.real_size for clip in chosen.clips}) > 1:
        notes.append(
            "The footage differs in size. Times and ratios are for the commonest size, and at the "
            "others a rival's ratio changes in step with its model's. --size gives all one size."
        )
    if constant.mad < _NEARLY_CONSTANT:
        notes.append(
            f"The reference is close to {constant.name} throughout, so these scores say little. "
            "Use footage that shows people against a background."
        )
    commands = {rows[entry].name: infer_command(entry, example) for entry in timed.entries}
    verdicts = [
        judge(rows[model], rows[rival], all_rows, commands, max(timed.clock.real_size))
        for model, rival in timed.rivals.items()
    ]
    return Report(
        verdicts=verdicts,
        has_true_mattes=chosen.truth is not None,
        timed_size=timed.clock.real_size,
        rows=with_one_rival_each(all_rows, verdicts),
        clips=[
            ScoredClip(name=clip.name, size=clip.size, frames=clip.length) for clip in chosen.clips
        ],
        notes=notes,
    )


def _row(key: Scored, timed: TimedEntries, result: Result, chosen: Selection) -> Row:
    clips = result.clips
    mads = [fmean(each["pha_mad"]) for each in clips.values()]
    dtssds = [fmean(each["pha_dtssd"]) for each in clips.values() if "pha_dtssd" in each]
    of_videos = [mad for mad, clip in zip(mads, chosen.clips, strict=True) if clip.length != 1]
    of_photos = [mad for mad, clip in zip(mads, chosen.clips, strict=True) if clip.length == 1]
    runs = [
        run
        for clip in chosen.clips
        if clip.length > 1
        for run in np.split(clips[clip.name]["pha_mad"], np.cumsum(list(map(len, clip.runs))))
    ]
    row = Row(
        name=timed.name(key) if isinstance(key, Entry) else key,
        role=key.role if isinstance(key, Entry) else "constant",
        mad=fmean(of_videos or mads),
        photos_mad=fmean(of_photos) if of_photos else None,
        dtssd=fmean(dtssds) if dtssds else None,
        mad_by_clip=mads,
        mad_by_frame=means_by_frame(runs),
    )
    if isinstance(key, Entry):
        path, times = key.model.path, timed.milliseconds
        row.rival_of = key.follows.name if key.follows and key.role == "rival" else None
        row.ratio = None if key.model.predictor.fixed_size else timed.ratio(key)
        row.file_bytes = path.stat().st_size if path.is_file() else None
        row.milliseconds, row.speedup = times[key], times[timed.entries[0]] / times[key]
    return row
