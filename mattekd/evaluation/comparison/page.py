"""report.html: one page, with its plots, pictures and video inside it."""

import base64
import io

import numpy as np
from PIL import Image

from mattekd.evaluation.comparison import plots
from mattekd.evaluation.comparison.entries import TimedEntries
from mattekd.evaluation.comparison.markup import render
from mattekd.evaluation.comparison.report import Report
from mattekd.evaluation.comparison.scoring import Scores
from mattekd.evaluation.comparison.side_by_side import SideBySideVideo
from mattekd.evaluation.comparison.summary import scope
from mattekd.evaluation.scoring import BadFrame, error_picture

_LARGEST_PICTURE = (512, 512)
_WORST_CLIPS = 3


def page(report: Report, timed: TimedEntries, scores: Scores, video: SideBySideVideo | None) -> str:
    pairs = [[timed.name(entry) for entry in pair] for pair in timed.shown_pairs]
    worst = [
        [(frame, _panels(frame)) for frame in scores[ours].worst[:_WORST_CLIPS]]
        for ours, _ in timed.shown_pairs
    ]
    mp4 = video.finish() if video else b""
    return render(
        "page.html",
        report=report,
        scope=scope(report),
        colours=plots.colours(report),
        time_plot=plots.error_against_time(report),
        frame_plot=plots.error_against_frame(report) if report.rows[0].mad_by_frame else None,
        pairs=pairs,
        worst=worst,
        video=video,
        mp4=_address("video/mp4", mp4) if mp4 else None,
    )


def _panels(frame: BadFrame) -> list[tuple[str, float | None]]:
    """Return the source, the reference, and each matte's errors with its MAD."""
    true = frame.true["pha"]
    return [(_jpeg(frame.true["img"]), None), (_jpeg(true[..., 0]), None)] + [
        (_jpeg(error_picture(matte, true)), abs(matte - true.astype(int)).mean() / 0.255)
        for matte in (frame.pred["pha"], frame.pred["rival"])
    ]


def _jpeg(pixels: np.ndarray) -> str:
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail(_LARGEST_PICTURE)
    picture.save(file, "JPEG", quality=85, subsampling=0)
    return _address("image/jpeg", file.getvalue())


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
