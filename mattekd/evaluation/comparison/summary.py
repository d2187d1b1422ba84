"""A comparison as text for the terminal."""

import textwrap

from mattekd.evaluation.comparison.report import Report, Row, counted, figure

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
        f"{width}×{height} on one thread."
    )


def _table(rows: list[Row]) -> str:
    names = [f"  rival: {row.name}" if row.role == "rival" else row.name for row in rows]
    width = max(map(len, names))
    titles = ("ms", "speed-up", "MAD", "worst clip", "dtSSD")
    lines = [" " * width + "".join(f"{title:>12}" for title in titles)]
    for name, row in zip(names, rows, strict=True):
        values = (row.milliseconds, row.speedup, row.mad, max(row.mad_by_clip), row.dtssd)
        lines.append(f"{name:{width}}" + "".join(f"{figure(value):>12}" for value in values))
    return "\n".join(lines)
