"""report.html: one page, with its plots, pictures and video inside it."""

import base64
import io

import numpy as np
from PIL import Image

from mattekd.evaluation.comparison import plots
from mattekd.evaluation.comparison.film import Film
from mattekd.evaluation.comparison.lineup import Lineup
from mattekd.evaluation.comparison.markup import render
from mattekd.evaluation.comparison.report import Report
from mattekd.evaluation.comparison.scoring import BadFrame, Scores
from mattekd.evaluation.comparison.summary import scope

_LARGEST_PICTURE = (512, 512)
_TOO_MUCH, _MISSING = (239, 68, 68), (59, 130, 246)


def page(report: Report, lineup: Lineup, scores: Scores, film: Film | None) -> str:
    pairs = [[lineup.name(entry) for entry in pair] for pair in lineup.shown_pairs]
    worst = [[(frame, _pictures(frame)) for frame in frames] for frames in scores.worst]
    video = film.finish() if film else b""
    return render(
        "page.html",
        report=report,
        scope=scope(report),
        colours=plots.colours(report),
        time_plot=plots.error_against_time(report),
        frame_plot=plots.error_against_frame(report) if report.rows[0].mad_by_frame else None,
        pairs=pairs,
        worst=worst,
        film=film,
        video=_address("video/mp4", video) if video else None,
    )


def _pictures(frame: BadFrame) -> list[str]:
    marked = (_marked(matte, frame.reference) for matte in frame.mattes)
    return [_jpeg(pixels) for pixels in (frame.picture, frame.reference[..., 0], *marked)]


def _marked(matte: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return a matte in grey, with its errors in colour."""
    error = (matte.astype(np.float32) - reference) / 255
    colour = np.where(error > 0, _TOO_MUCH, _MISSING)
    return (np.minimum(matte, reference) + abs(error) * colour).round().astype(np.uint8)


def _jpeg(pixels: np.ndarray) -> str:
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail(_LARGEST_PICTURE)
    picture.save(file, "JPEG", quality=85, subsampling=0)
    return _address("image/jpeg", file.getvalue())


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
