"""Saying plainly whether a model is worth more than the first one on smaller frames."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from mattekd.evaluation.comparison.entries import SAME_TIME, Entry
from mattekd.evaluation.comparison.report import Outcome, Row, Verdict, figure
from mattekd.evaluation.comparison.selection import Clip
from mattekd.ratios import scaled

_LEVEL = 0.05
"""Errors that differ by less than this share count as the same."""
_FEWEST_PIXELS = 96


def judge(
    model: Row, rival: Row, rows: Sequence[Row], commands: Mapping[str, str], side: int = 512
) -> Verdict:
    """`rows` are the report's, for frames of this long side. `commands` run the first model's."""
    first, constant, milliseconds = rows[0], rows[-1], model.milliseconds
    assert milliseconds
    assert model.speedup
    longest = (1 + 2 * SAME_TIME) * milliseconds
    fitted = (x for x in rows if x.rival_of == model.name and (x.milliseconds or 0) <= longest)
    rival = min([rival, *fitted], key=lambda row: row.mad)
    assert rival.milliseconds
    # Smaller frames are sometimes better, and to beat the rival is then not enough.
    own = [row for row in rows if row.role in ("first", "smaller", "rival")]
    as_fast = [row for row in own if row.milliseconds and row.milliseconds <= milliseconds]
    best = min([rival, *as_fast], key=lambda row: row.mad)
    outcome, time_share = _outcome(model.mad, best.mad), milliseconds / rival.milliseconds
    seeing = [row for row in own if not _is_blind(row, first, constant, side)]
    if outcome == "better" and best not in seeing:
        best = min(seeing, key=lambda row: row.milliseconds or 0)
        outcome = "better" if _outcome(model.mad, best.mad) == "better" else "faster"
    other = first.name if best is first else f"{first.name} on smaller frames"
    headline = {
        "better": f"{model.name} beats {other}.",
        "level": f"{model.name} is level with {other}.",
        "worse": f"{other} beats {model.name}.",
        "faster": f"{model.name} is faster than {other} can usefully be, but no more accurate.",
    }[outcome]
    details = [
        f"{model.name} runs {_times(model.speedup)} times as fast as {first.name}: "
        f"{figure(model.milliseconds)} ms a frame against {figure(first.milliseconds)} ms."
    ]
    if rival is first:
        details.append(f"It saves next to no time, so its rival is {first.name} itself.")
    else:
        details.append(f"Its rival is {rival.name}, which takes {figure(rival.milliseconds)} ms.")
    if rival is not first and abs(time_share - 1) > 2 * SAME_TIME:
        details.append(
            f"No ratio that was tried takes the same time, which favours the "
            f"{'rival' if time_share < 1 else 'model'}."
        )
    details.append(_against("Its error (MAD)", model.mad, rival.mad))
    if model.dtssd is not None and rival.dtssd is not None:
        details.append(_against("Its flicker (dtSSD)", model.dtssd, rival.dtssd))
    if len(model.mad_by_clip) > 1:
        wins = sum(a < b for a, b in zip(model.mad_by_clip, rival.mad_by_clip, strict=True))
        kind = "photographs" if model.dtssd is None else "clips"
        details.append(f"Its error is the lower on {wins} of {len(model.mad_by_clip)} {kind}.")
    if best is not rival and best not in as_fast:
        details.append(
            f"The rival sees too little to count. {best.name} is the fastest that sees enough: "
            f"it takes {figure(best.milliseconds)} ms, and its MAD is {figure(best.mad)}."
        )
    elif best is not rival:
        details.append(
            f"{best.name} is no slower, and does better than the rival: its MAD is "
            f"{figure(best.mad)}."
        )
    if slower := [x for x in own if x is not first and x is not best and 2 * x.mad <= model.mad]:
        named = "; ".join(f"{x.name}, {figure(x.milliseconds)} ms" for x in slower)
        details.append(f"These have at most half its error: {named}.")
    if model.mad >= constant.mad:
        details.append(
            f"It is no better than {constant.name}, whose MAD is {figure(constant.mad)}."
        )
    return Verdict(
        model=model.name,
        outcome=outcome,
        speedup=model.speedup,
        mad=model.mad,
        dtssd=model.dtssd,
        rival=rival.name,
        rival_mad=rival.mad,
        rival_dtssd=rival.dtssd,
        time_over_rivals=time_share,
        headline=headline,
        details=details,
        command=None if outcome == "better" else commands[best.name],
    )


def with_one_rival_each(rows: Sequence[Row], verdicts: Sequence[Verdict]) -> list[Row]:
    """List a rival that its verdict has passed over among the smaller ones."""
    taken = {(each.model, each.rival) for each in verdicts}
    others = [row for row in rows if row.rival_of and (row.rival_of, row.name) not in taken]
    *kept, constant = (row for row in rows if row not in others)
    smaller = (row.model_copy(update={"role": "smaller", "rival_of": None}) for row in others)
    return [*kept, *smaller, constant]


def infer_command(entry: Entry, clip: Clip) -> str:
    """Return the command by which the network sees a clip's file as large as it did here."""
    ratio = min(entry.ratio_at(clip.size) * clip.scale, 1)
    how = f"--downsample-ratio {ratio:.3g}"
    if entry.resizes:
        width, height = scaled(clip.size, entry.ratio_at(clip.size))
        how = f"--input-resize {width} {height} --downsample-ratio 1"
    return (
        f"mattekd infer --checkpoint {_argument(entry.model.path)} "
        f"--input-source {_argument(clip.path)} {how}"
    )


def _is_blind(row: Row, first: Row, constant: Row, side: int) -> bool:
    """Whether the first model has lost half of its lead over a constant, or sees hardly a thing."""
    is_tiny = (row.ratio or 1) * side < min(_FEWEST_PIXELS, (first.ratio or 1) * side / 4)
    return row is not first and (is_tiny or row.mad > (first.mad + constant.mad) / 2)


def _argument(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def _outcome(ours: float, theirs: float) -> Outcome:
    if abs(ours - theirs) <= _LEVEL * theirs:
        return "level"
    return "better" if ours < theirs else "worse"


def _against(what: str, ours: float, theirs: float) -> str:
    start = f"{what} is {figure(ours)} against the rival's {figure(theirs)}"
    if not theirs:
        return f"{start}."
    if ours >= 2 * theirs:
        return f"{start}: {_times(ours / theirs)} times as much."
    if not (percent := round(100 * abs(ours / theirs - 1))):
        return f"{start}: the same."
    return f"{start}: {percent} % {'less' if ours < theirs else 'more'}."


def _times(factor: float) -> str:
    return f"{factor:.{1 if factor >= 1 else 2}f}"
