"""The study's table and curves."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from scoring import Scores

_COLUMNS = [("tune", "mad"), ("report", "mad"), ("report", "dtssd"), ("report", "fgr_mse")]
_COLUMNS += [("video", "mad"), ("video", "dtssd"), ("video", "fgr_mse")]


def _logged(folder: Path, tag: str) -> dict[int, float]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[tag] for row in rows if tag in row}


def write(output: Path, about: Mapping[str, str], references: Mapping[str, Scores]) -> str:
    records = [json.loads(path.read_text()) for path in sorted(output.glob("*/record.json"))]
    by_name = {name: own for name in about if (own := [r for r in records if r["name"] == name])}
    headings = ["set-up", "seeds", "steps", "seconds", *(" ".join(c) for c in _COLUMNS)]
    rows = [headings, ["---"] * len(headings)]
    for name, own in by_name.items():
        effort = (f"{statistics.mean(r[key] for r in own):.0f}" for key in ("steps", "seconds"))
        rows.append([about[name], str(len(own)), *effort, *_cells([r["scores"] for r in own])])
    rows += [[name, "", "", "", *_cells([scores])] for name, scores in references.items()]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (output / "table.md").write_text(table)
    _draw_curves(output, by_name)
    return table


def _cells(seeds: Sequence[Scores]) -> list[str]:
    columns = ([scores[name][metric] for scores in seeds] for name, metric in _COLUMNS)
    return [
        f"{statistics.mean(values):.1f}"
        + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")
        for values in columns
    ]


def _draw_curves(output: Path, by_name: Mapping[str, list[dict[str, Any]]]) -> None:
    figure = Figure((9, 6), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="validation MAD, on the tuning half")
    for number, (name, records) in enumerate(by_name.items()):
        style = {"color": f"C{number}", "linestyle": "-" if number < 10 else "--"}
        for record in records:
            curve = _logged(output / f"{name}-{record['seed']}", "valid_pha_mad")
            label = name if record is records[0] else None
            axes.plot(list(curve), list(curve.values()), label=label, **style)
    figure.legend(loc="outside right upper")
    figure.savefig(output / "curves.png")
