"""A comparison as text for the terminal."""

import textwrap

from mattekd.evaluation.comparison.report import Report, Row, counted, figure
from mattekd.evaluation.reports import text_table

_WIDTH = 100


def summary(report: Report) -> str:
    """Return the verdicts, the table, and what was left out."""
    blocks = []
    for verdict in report.verdicts:
        lines = [verdict.headline, *(f"  {sentence}" for sentence in verdict.details)]
        if verdict.command:
            lines += ["  To run the first model that way:", f"    {verdict.command}"]
        blocks.append("\n".join(lines))
    blocks.append(_table(report.rows))
    notes = (textwrap.fill(note, _WIDTH, break_on_hyphens=False) for note in report.notes)
    blocks.append("\n".join([textwrap.fill(scope(report), _WIDTH), *notes]))
    return "\n\n".join(blocks)


def scope(report: Report) -> str:
    """Say what was scored, against what, and how it was timed."""
    lengths = [clip.frames for clip in report.clips if clip.frames > 1]
    parts = [f"{counted(len(lengths), 'clip')} ({sum(lengths):,} frames)"] * bool(lengths)
    if photographs := len(report.clips) - len(lengths):
        parts.append(counted(photographs, "photograph"))
    width, height = report.timed_size
    return (
        f"Scored on {' and '.join(parts)}, against {report.reference}. Times are for a frame of "
        f"{width}×{height} on one thread.{' MAD counts the clips only.' * (len(parts) > 1)}"
    )


def _table(rows: list[Row]) -> str:
    cells = []
    for row in rows:
        values: tuple[float | None, ...] = (
            row.milliseconds,
            row.speedup,
            row.mad,
            max(row.mad_by_clip),
            row.dtssd,
        )
        values += (row.empty_mad, row.spill)
        name = f"  rival: {row.name}" if row.role == "rival" else row.name
        cells.append((name, list(map(figure, values))))
    return text_table(("ms", "speed-up", "MAD", "worst clip", "dtSSD", "empty", "spill"), cells)
