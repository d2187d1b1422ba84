"""`mattekd demo`: the whole job in miniature, on generated data and with no download."""

import logging
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image

from mattekd.dataset.loader import Loader, to_device
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sources import synthetic
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.errors import MattekdError
from mattekd.evaluation import pha_mad
from mattekd.inference.predictors import to_bytes
from mattekd.media.footage import Footage
from mattekd.media.index import Clips
from mattekd.media.sheets import contact_sheet
from mattekd.model import load_network
from mattekd.storage import atomic
from mattekd.storage.outputs import MARK, check_ours, is_ours

log = logging.getLogger(__name__)

_SIZE = 64
_FOOTAGE_SIZE, _PHOTOGRAPHS, _VIDEOS = (192, 128), 80, 10
_WITH_REFINER = (
    *("--train-hr", "--resolution-hr=128", "--seq-length-hr=1", "--downsample-ratio=0.5"),
    "--learning-rate-refiner=4e-3",
)
_RESULTS = (
    *("data", "teacher", "student", "clip", "matted", "footage", "distilled"),
    *("teacher.pth", "student.pth", "result.png", "matted.mp4"),
)
_STEPS_TO_TEACH = 100
"""With fewer, the teacher finds nobody in the footage."""


def run_demo(output: Path, steps: int, with_footage: bool) -> None:
    """Train a teacher, distil it in both ways, and show the results. It can be resumed."""
    _claim(output)
    data = output / "data"
    if not data.exists():
        log.info("Generating data in %s", data)
        with atomic.staged(data) as partial:
            synthetic.generate(partial, size=_SIZE, clips=64)
    teacher, student = output / "teacher.pth", output / "student.pth"
    for weights, flags in (
        (teacher, ["--model-variant=mobilenetv3", *_WITH_REFINER]),
        (student, ["--model-variant=bimobilenet", "--distill", f"--teacher-checkpoint={teacher}"]),
    ):
        run = output / weights.stem
        _mattekd(
            *("train", "--config=recipes/demo.yaml", f"--prefix={data}", *flags),
            *(f"--max-steps={steps}", f"--schedule-steps={steps}"),
            *(f"--log-dir={run / 'log'}", f"--checkpoint-dir={run / 'checkpoint'}"),
        )
        _mattekd("convert", "--", str(run / "checkpoint"), str(weights))
    _draw(data, {"teacher": teacher, "student": student}, output / "result.png")
    if not with_footage:
        return
    _matte_a_clip(student, output)
    if steps >= _STEPS_TO_TEACH and all(map(find_spec, ("av", "onnx", "onnxruntime"))):
        _distil_from_footage(teacher, output)
    else:
        log.info(
            "With %d steps and the video and onnx extras, it ends in a report.", _STEPS_TO_TEACH
        )


def _claim(output: Path) -> None:
    """Refuse a folder in which something else has taken the name of one of the demo's results."""
    if not is_ours(note := output / "demo.txt"):
        check_ours("--output", [note, *(output / name for name in _RESULTS)])
        atomic.write_file(note, f"{MARK} demo, which carries on in this folder.\n".encode())


def _matte_a_clip(student: Path, output: Path) -> None:
    (frames := output / "clip").mkdir(exist_ok=True)
    for number, frame in enumerate(synthetic.example_clip((_SIZE, _SIZE), 20)):
        Image.fromarray(frame).save(frames / f"{number:04d}.png")
    # Without the `video` extra, the result is a folder of frames.
    result = output / ("matted.mp4" if find_spec("av") else "matted")
    _mattekd(
        *("infer", f"--checkpoint={student}", f"--input-source={frames}", "--input-type=frames"),
        *("--frame-rate=10", "--background=white", f"--output-composition={result}"),
    )


def _distil_from_footage(teacher: Path, output: Path) -> None:
    if not (footage := output / "footage").exists():
        with atomic.staged(footage) as partial:
            partial.mkdir()
            for number in range(_PHOTOGRAPHS + _VIDEOS):
                frames = 24 if number < _VIDEOS else 1
                first, *more = map(
                    Image.fromarray, synthetic.example_clip(_FOOTAGE_SIZE, frames, number)
                )
                first.save(partial / f"{number:02d}.png", save_all=bool(more), append_images=more)
    _mattekd(
        *("distill", f"--teacher={teacher}", f"--footage={footage}", "--speedup=4", "--minutes=2"),
        f"--output={output / 'distilled'}",
    )


def _mattekd(*arguments: str) -> None:
    log.info("\n$ mattekd %s", shlex.join(arguments))
    with subprocess.Popen([sys.executable, "-m", "mattekd", *arguments]) as process:
        try:
            process.wait()
        except KeyboardInterrupt:
            process.terminate()  # The trainer saves before it ends.
            process.wait()
            log.info("Run the demo again to carry on.")
            raise
    if process.returncode != 0:
        raise MattekdError(f"The demo's step `mattekd {arguments[0]}` failed.")


@torch.no_grad()
def _draw(data: Path, networks: dict[str, Path], picture: Path) -> None:
    people = find_foregrounds(data / "VideoMatte240K_JPEG_SD/valid", stills=False)
    scenes: list[Clips] = [Footage(data / "BackgroundVideos/valid")]
    samples = MattingSet(people, scenes, training=False, size=_SIZE, frames=2)
    draws = tuple(Draw(0, i) for i in range(0, len(samples), len(samples) // 8))
    (loaded,) = Loader({"demo": samples}, 0).load([Request("demo", 0, draws, Crop(_SIZE, _SIZE))])
    batch = to_device(loaded, torch.device("cpu"))
    rows = {"input": batch["bgr"].lerp(batch["fgr"], batch["pha"]), "truth": batch["pha"]}
    for name, weights in networks.items():
        rows[name] = load_network(weights)(rows["input"])[1]
        log.info(
            "The %s's MAD on these clips: %.1f", name, pha_mad(rows[name], rows["truth"]).mean()
        )

    last_frames = [(name, to_bytes(clips[:, -1])) for name, clips in rows.items()]
    atomic.write_picture(picture, contact_sheet(last_frames))
    log.info("Input, truth, teacher and student are in %s", picture)
