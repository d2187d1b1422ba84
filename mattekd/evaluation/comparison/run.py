"""A whole comparison, from the models' files to the report's."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from mattekd.errors import MattekdError
from mattekd.evaluation.comparison.film import Film
from mattekd.evaluation.comparison.footage import Footage, Limits
from mattekd.evaluation.comparison.lineup import Entry, Lineup, line_up
from mattekd.evaluation.comparison.models import open_models, required_size
from mattekd.evaluation.comparison.page import page
from mattekd.evaluation.comparison.report import Report, Row, ScoredClip, counted, printable
from mattekd.evaluation.comparison.scoring import CONSTANTS, Scored, Scores
from mattekd.evaluation.comparison.verdicts import infer_command, judge
from mattekd.evaluation.timing import one_thread
from mattekd.storage import atomic
from mattekd.storage.outputs import check_outputs

log = logging.getLogger(__name__)

_NEARLY_CONSTANT = 5
"""The MAD of a constant matte below which the footage tests nothing."""


def compare(
    models: Sequence[str | Path],
    footage: Path | Sequence[Path],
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
    paths, limits = [footage] if isinstance(footage, Path) else footage, limits or Limits()
    if not paths and true_dir is None:
        raise MattekdError("Give --footage, or a --true-dir that holds pictures too.")
    html_file, json_file = output / "report.html", output / "report.json"
    check_outputs({"--output": [html_file, json_file]}, {})
    chosen = Footage(paths, true_dir, limits, input_type)  # Its faults show before any tracing.
    log.info("Opening %s.", counted(len(models), "model"))
    opened = open_models(models)
    if (size := required_size(opened, limits.size)) != limits.size:
        chosen = Footage(paths, true_dir, replace(limits, size=size), input_type)
        chosen.notes.append("All was scaled and cropped to the size that an export has built in.")
    log.info("Timing them at %d×%d.", *chosen.commonest_size)
    lineup = line_up(opened, chosen.commonest_size)
    log.info("Scoring %s.", counted(sum(clip.length for clip in chosen.clips), "frame"))
    try:
        film = Film(chosen.clips, lineup.timed_size, 2 + 2 * len(lineup.shown_pairs))
    except MattekdError as error:
        film = None
        chosen.notes.append(f"The page has no video. {error}")
    scores = Scores(lineup)
    with one_thread():
        scores.score(chosen, film)
    report = _report(lineup, scores, chosen)
    atomic.write_file(json_file, f"{report.model_dump_json(indent=1)}\n".encode())
    atomic.write_file(html_file, page(report, lineup, scores, film).encode())
    return report


def _report(lineup: Lineup, scores: Scores, footage: Footage) -> Report:
    rows = {entry: _row(entry, lineup, scores) for entry in lineup.entries}
    constant = min((_row(name, lineup, scores) for name in CONSTANTS), key=lambda row: row.mad)
    all_rows, notes = [*rows.values(), constant], list(footage.notes)
    example = max(scores.clips, key=lambda clip: clip.size == lineup.timed_size)
    if len({clip.size for clip in scores.clips}) > 1:
        notes.append(
            "The footage differs in size. Times and ratios are for the commonest size, and at the "
            "others a rival's ratio changes in step with its model's. --size gives all one size."
        )
    if constant.mad < _NEARLY_CONSTANT:
        notes.append(
            f"The reference is close to {constant.name} throughout, so these scores say little. "
            "Use footage that shows people against a background."
        )
    commands = {row.name: infer_command(entry, example) for entry, row in rows.items()}
    return Report(
        verdicts=[
            judge(rows[model], rows[rival], all_rows, commands)
            for model, rival in lineup.rivals.items()
        ],
        has_true_mattes=footage.has_true_mattes,
        timed_size=lineup.timed_size,
        rows=all_rows,
        clips=[
            ScoredClip(name=printable(clip.name), size=clip.size, frames=clip.length)
            for clip in scores.clips
        ],
        notes=[printable(note) for note in notes],
    )


def _row(key: Scored, lineup: Lineup, scores: Scores) -> Row:
    tally = scores.tallies[key]
    row = Row(
        name=lineup.name(key) if isinstance(key, Entry) else key,
        role=key.role if isinstance(key, Entry) else "constant",
        mad=fmean(tally.mad_by_clip),
        dtssd=fmean(tally.dtssd_by_clip) if tally.dtssd_by_clip else None,
        mad_by_clip=tally.mad_by_clip,
        mad_by_frame=scores.mad_by_frame(key),
    )
    if isinstance(key, Entry):
        path, times = key.model.path, lineup.milliseconds
        row.rival_of = key.follows.name if key.follows and key.role == "rival" else None
        row.ratio = None if key.model.predictor.fixed_size else key.ratio_at(lineup.timed_size)
        row.file_bytes = path.stat().st_size if path.is_file() else None
        row.milliseconds, row.speedup = times[key], times[lineup.entries[0]] / times[key]
    return row
