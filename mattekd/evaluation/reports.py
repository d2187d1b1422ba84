"""The scores of `mattekd evaluate` as a table, JSON, CSV and a picture."""

import csv
import io
import json
import math
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

from mattekd.evaluation.scoring import METRICS, Result, error_picture, known_mean
from mattekd.media.sheets import contact_sheet
from mattekd.storage import atomic

Results = Mapping[str, Result]


def table(results: Results) -> str:
    means = {}
    for name, result in results.items():
        means[name] = result.means()
        subsets = dict.fromkeys(clip.rpartition("/")[0] for clip in result.clips)
        if len(subsets) > 1:
            means |= {f"{name}: {subset}": result.means(subset) for subset in subsets}
    metrics = _metrics_in(results)
    rows = {name: [f"{row.get(m, math.nan):.3f}" for m in metrics] for name, row in means.items()}
    return text_table(metrics, list(rows.items()))


def text_table(titles: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(
        name.ljust(width) + "".join(f"{cell:>11}" for cell in cells)
        for name, cells in [("", titles), *rows]
    )


def write_json(path: Path, results: Results) -> None:
    """Write metric → mean; with several sets of predictions, that under each one's name."""
    means = {
        name: {metric: None if math.isnan(v) else v for metric, v in result.means().items()}
        for name, result in results.items()
    }
    content = means if len(means) > 1 else next(iter(means.values()))
    atomic.write_file(path, f"{json.dumps(content, indent=2)}\n".encode())


def write_csv(path: Path, results: Results) -> None:
    text, metrics = io.StringIO(), _metrics_in(results)
    writer = csv.writer(text)
    writer.writerow(["predictions", "clip", "frames", *metrics])
    for name, result in results.items():
        for clip, scores in result.clips.items():
            means = (known_mean(scores.get(metric, [])) for metric in metrics)
            frames = max(map(len, scores.values()), default=0)
            writer.writerow(
                [*map(_as_text, (name, clip)), frames, *("" if math.isnan(v) else v for v in means)]
            )
    atomic.write_file(path, text.getvalue().encode(errors="backslashreplace"))


def write_worst(path: Path, results: Results) -> None:
    """Draw the worst frame of each of the worst clips: input, truth, prediction and error."""
    rows = []
    for name, result in results.items():
        for mad, clip, frame, true, pred in result.worst:
            place = posixpath.normpath(f"{clip}/{frame}")
            caption = f"{name}: {place}, MAD {mad:.1f} (red: too much; blue: missing)"
            shown = [true[role] for role in ("img", "pha") if role in true]
            rows.append((caption, [*shown, pred["pha"], error_picture(pred["pha"], true["pha"])]))
    atomic.write_picture(path, contact_sheet(rows))


def _metrics_in(results: Results) -> list[str]:
    clips = [clip for result in results.values() for clip in result.clips.values()]
    return [metric for metric in METRICS if any(metric in clip for clip in clips)]


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from reading a name as a formula."""
    return (
        f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in "\t\r" else cell
    )
