"""`mattekd demo`: the whole job in miniature, on generated data and with no download."""

import logging
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image

from mattekd.config.recipes import shipped
from mattekd.dataset.loader import Loader, to_device
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sources import synthetic
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.errors import MattekdError, require
from mattekd.evaluation import pha_mad
from mattekd.inference.in_torch import to_bytes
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
    *("data", "teacher", "student", "footage", "distilled"),
    *("teacher.pth", "student.pth", "result.png", "matted.mp4"),
)
_MODULES = {"mattekd": "mattekd", "deepspeed": "deepspeed.launcher.runner"}
"""What each command runs. The scripts of this Python need not be on the PATH."""


def run_demo(output: Path, steps: int, with_footage: bool) -> None:
    """Train a teacher, distil a binary student from it, and draw both. It can be resumed."""
    if with_footage:
        require("av", "video")
        require("onnxruntime", "onnx")
    _claim(output)
    data = output / "data"
    if not data.exists():
        log.info("Generating data in %s", data)
        with atomic.staged(data) as partial:
            synthetic.generate(partial, size=_SIZE, clips=64)
    teacher = _train(output / "teacher", steps, ["mattekd", "train"], *_WITH_REFINER)
    student = _train(
        output / "student",
        steps,
        _launcher(),
        "--deepspeed_config=ds_configs/fp32_zero1_clip.json",
        *("--model-variant=bimobilenet", "--distill", f"--teacher-checkpoint={teacher}"),
        "--passes=matting",
    )
    _draw(data, {"teacher": teacher, "student": student}, output / "result.png")
    if with_footage:
        _distil_from_footage(teacher, output)


def _train(run: Path, steps: int, trainer: list[str], *flags: str) -> Path:
    """Return the plain weights, which lie beside the run's folder."""
    _run(
        *(*trainer, *flags, "--config=recipes/demo.yaml", f"--prefix={run.parent / 'data'}"),
        *(f"--max-steps={steps}", f"--schedule-steps={steps}"),
        *(f"--log-dir={run / 'log'}", f"--checkpoint-dir={run / 'checkpoint'}"),
    )
    _run("mattekd", "convert", "--", str(run / "checkpoint"), str(run.with_suffix(".pth")))
    return run.with_suffix(".pth")


def _launcher() -> list[str]:
    """Return the start of the command that trains on one device."""
    with socket.create_server(("localhost", 0)) as probe:  # Another job may have the usual port.
        port = probe.getsockname()[1]
    in_checkout = Path("train_ds.py").resolve() == shipped("train_ds.py").resolve()
    script = ["train_ds.py"] if in_checkout else ["--module", "mattekd.train_ds"]
    return ["deepspeed", "--num_accelerators=1", f"--master_port={port}", *script]


def _claim(output: Path) -> None:
    """Refuse a folder in which something else has taken the name of one of the demo's results."""
    if not is_ours(note := output / "demo.txt"):
        check_ours("--output", [note, *(output / name for name in _RESULTS)])
        atomic.write_file(note, f"{MARK} demo, which carries on in this folder.\n".encode())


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
    _run(
        *("mattekd", "distill", f"--teacher={teacher}", f"--footage={footage}"),
        *("--speedup=4", "--minutes=2", f"--output={output / 'distilled'}"),
    )
    _run(
        *("mattekd", "infer", f"--checkpoint={output / 'distilled/student.onnx'}"),
        *(f"--input-source={footage / '00.png'}", f"--output-composition={output / 'matted.mp4'}"),
    )


def _run(program: str, *arguments: str) -> None:
    log.info("\n$ %s", shlex.join([program, *arguments]))
    with subprocess.Popen([sys.executable, "-m", _MODULES[program], *arguments]) as process:
        try:
            process.wait()
        except KeyboardInterrupt:
            process.terminate()  # The trainer saves before it ends.
            process.wait()
            log.info("Run the demo again to carry on.")
            raise
    if process.returncode != 0:
        raise MattekdError("The demo's last command failed.")


@torch.no_grad()
def _draw(data: Path, networks: dict[str, Path], picture: Path) -> None:
    people = find_foregrounds(data / "VideoMatte240K_JPEG_SD/valid", stills=False)
    scenes: list[Clips] = [Footage(data / "BackgroundVideos/valid")]
    samples = MattingSet(people, scenes, training=False, size=_SIZE, frames=2)
    draws = tuple(Draw(0, i) for i in range(0, len(samples), len(samples) // 8))
    (loaded,) = Loader({"demo": samples}, 0).load([Request("demo", 0, draws, Crop(_SIZE, _SIZE))])
    batch = to_device(loaded, torch.device("cpu"))
    truth = batch["pha"]
    rows = {"input": batch["bgr"].lerp(batch["fgr"], truth), "truth": truth}
    for name, weights in networks.items():
        rows[name] = load_network(weights)(rows["input"])[1]
        log.info("%s: MAD %.1f", name, pha_mad(rows[name], truth).mean())
    log.info("empty matte: MAD %.1f", pha_mad(torch.zeros_like(truth), truth).mean())
    last_frames = [(name, to_bytes(clips[:, -1])) for name, clips in rows.items()]
    atomic.write_picture(picture, contact_sheet(last_frames))
    log.info("Input, truth, teacher and student are in %s", picture)
