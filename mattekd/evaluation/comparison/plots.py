"""The report's two plots, as SVG that stands alone or inside a page."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mattekd.evaluation.comparison.markup import render
from mattekd.evaluation.comparison.report import Report, Row, figure

GREY = "#64748b"
_COLOURS = ("#2563eb", "#ea580c", "#9333ea", "#0d9488", "#db2777", "#a16207")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 64, 936, 20, 380
_LONGEST_NAME, _LETTER_WIDTH = 60, 7.6

Point = tuple[float, float]


class _Line(NamedTuple):
    points: list[Point]
    colour: str
    dashed: bool = False


class _Dot(NamedTuple):
    point: Point
    colour: str
    radius: int
    hollow: bool
    about: str
    label: str


class _Key(NamedTuple):
    text: str
    colour: str
    shape: str
    """`line`, `dashes`, `dot` or `ring`."""


@dataclass
class _Plot:
    title: str
    x_title: str
    x_ticks: list[float]
    x_range: tuple[float, float]
    y_title: str
    y_ticks: list[float]
    logarithmic: bool = False
    lines: list[_Line] = field(default_factory=list)
    dots: list[_Dot] = field(default_factory=list)
    keys: list[_Key] = field(default_factory=list)

    def x(self, value: float) -> float:
        low, high, value = map(math.log if self.logarithmic else float, (*self.x_range, value))
        return round(_LEFT + (_RIGHT - _LEFT) * (value - low) / (high - low), 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / self.y_ticks[-1], 1)

    def has_room(self, dot: _Dot) -> bool:
        """Whether its label, above it and to its right, is clear of the other dots."""
        x, y = self.x(dot.point[0]), self.y(dot.point[1])
        gaps = ((self.x(a) - x, y - self.y(b)) for a, b in (each.point for each in self.dots))
        return not any(0 < right < 48 and 0 < above < 24 for right, above in gaps)

    def svg(self) -> str:
        legend, x, y = [], float(_LEFT), _BOTTOM + 76
        for key in self.keys:
            width = 56 + _LETTER_WIDTH * len(key.text)
            if x > _LEFT and x + width > _WIDTH:
                x, y = _LEFT, y + 24
            legend.append((key, round(x), y))
            x += width
        frame = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM}
        return render("plot.svg", plot=self, legend=legend, width=_WIDTH, height=y + 20, **frame)


def colours(report: Report) -> dict[str, str]:
    """Return the colour of each model but the first."""
    names = (verdict.model for verdict in report.verdicts)
    return dict(zip(names, itertools.cycle(_COLOURS), strict=False))


def error_against_time(content: Report | Mapping[str, object]) -> str:
    """Draw a report, or what `json.load` returns for its report.json."""
    report = Report.model_validate(content)
    first, constant, colour_of = report.rows[0], report.rows[-1], colours(report)
    timed = {row.milliseconds: row for row in report.rows if row.milliseconds}
    low, high = min(timed) / 1.3, max(timed) * 1.2
    plot = _Plot(
        "Error against time a frame",
        f"milliseconds for a {report.timed_size[0]}×{report.timed_size[1]} frame on one thread "
        "(further left is faster)",
        _logarithmic_ticks(low, high),
        (low, high),
        _error_title(report),
        _linear_ticks(_highest_shown(report)),
        logarithmic=True,
    )
    curve = sorted((row for row in timed.values() if row.role != "model"), key=_point)
    plot.lines.append(_Line([_point(row) for row in curve], GREY))
    plot.keys.append(_Key(f"{_short(first.name)}, by its ratio", GREY, "line"))
    for row in curve:
        if row.rival_of:
            plot.dots.append(_dot(row, colour_of[row.rival_of], 6, hollow=True))
        else:
            plot.dots.append(_dot(row, GREY, 4, f"{row.ratio:.3g}"))
    for name, colour in colour_of.items():
        row = next(row for row in report.rows if row.name == name)
        for rival in (each for each in curve if each.rival_of == name):
            plot.lines.append(_Line([_point(row), _point(rival)], colour, dashed=True))
        plot.dots.append(_dot(row, colour, 7))
        plot.keys.append(_Key(f"{_short(name)}: {figure(row.speedup)}× as fast", colour, "dot"))
    if any(row.rival_of for row in curve):
        colour = _COLOURS[0] if len(colour_of) == 1 else GREY
        plot.keys.append(_Key("rival at the same time", colour, "ring"))
    about = f"{constant.name}: {figure(constant.mad)}"
    if constant.mad > plot.y_ticks[-1]:
        about += ", off the scale"
    plot.lines.append(_Line([(low, constant.mad), (high, constant.mad)], GREY, dashed=True))
    plot.keys.append(_Key(about, GREY, "dashes"))
    return plot.svg()


def error_against_frame(report: Report) -> str:
    """Draw each model and its rival; without any, the first model's ratios."""
    colour_of, drawn = colours(report), list[tuple[Row, str, bool]]()
    spare = itertools.cycle(_COLOURS)
    for row in report.rows:
        if row.role == "first" and report.has_true_mattes:
            drawn.append((row, GREY, False))
        elif row.role in ("model", "rival"):
            drawn.append((row, colour_of[row.rival_of or row.name], row.role == "rival"))
        elif row.role == "smaller" and not report.verdicts:
            drawn.append((row, next(spare), False))
    frames = len(report.rows[0].mad_by_frame)
    plot = _Plot(
        "Error against frame number",
        "frame number",
        [tick for tick in _linear_ticks(frames - 1) if tick < frames and tick == int(tick)],
        (0, frames - 1),
        _error_title(report),
        _linear_ticks(max((max(row.mad_by_frame) for row, _, _ in drawn), default=0)),
    )
    for row, colour, is_rival in drawn:
        plot.lines.append(_Line(list(enumerate(row.mad_by_frame)), colour, is_rival))
        text = f"{'rival: ' * is_rival}{_short(row.name)}"
        plot.keys.append(_Key(text, colour, "dashes" if is_rival else "line"))
    return plot.svg()


def _highest_shown(report: Report) -> float:
    """Leave off the ratios at which the first model breaks down, which would flatten the rest."""
    needed = max(row.mad for row in report.rows if row.role in ("first", "model", "rival"))
    errors: Sequence[float] = [row.mad for row in report.rows if row.role != "constant"]
    if report.verdicts and needed:
        errors = [error for error in errors if error <= 2.5 * needed]
    return 1.08 * max(errors)


def _linear_ticks(highest: float) -> list[float]:
    """Return round numbers from 0 to `highest` or just beyond."""
    highest = highest or 1
    unit = 10 ** math.floor(math.log10(highest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= highest)
    return [number * step for number in range(math.ceil(highest / step) + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    factors = (1, 2, 5) if high > 30 * low else (1, 1.5, 2, 3, 5, 7)
    ticks = (factor * 10**power for power in powers for factor in factors)
    return [tick for tick in ticks if low <= tick <= high]


def _error_title(report: Report) -> str:
    return f"MAD against {_short(report.reference, 24)} (lower is better)"


def _point(row: Row) -> Point:
    assert row.milliseconds is not None
    return row.milliseconds, row.mad


def _dot(row: Row, colour: str, radius: int, label: str = "", hollow: bool = False) -> _Dot:
    about = f"{row.name}: MAD {figure(row.mad)} in {figure(row.milliseconds)} ms"
    return _Dot(_point(row), colour, radius, hollow, about, label)


def _short(name: str, longest: int = _LONGEST_NAME) -> str:
    return name if len(name) <= longest else f"…{name[1 - longest :]}"
