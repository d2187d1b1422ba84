"""Time each command and Python entry on a small input and on one ten times as large.

It needs ffmpeg. A peer runs with this Python, and with --peer-packages first on its path.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import mattekd
from mattekd import evaluation, train_loss
from mattekd.distill import Distiller
from mattekd.inference import MattingStream, export_bits, export_onnx, matte_video
from mattekd.model import MattingNetwork, load_network

SCALES = {1: "mobilenetv3", 10: "resnet50"}
"""Where the input is a network, the larger has seven times the weights."""
PREPARING = (
    "ffmpeg -stream_loop -1 -i {video} -s 1920x1080 -frames {frames} -preset veryfast -an {n}.mp4",
    "ffmpeg -stream_loop -1 -i {video} -s 512x288 -frames {few} -an small{n}.mp4",
    "{python} {here}/deepspeeds_own.py {variant} engine{n}",
)
COMMANDS = {
    "infer": (
        "mattekd infer --checkpoint {student} --input-source {n}.mp4 --output-composition o{n}.mp4",
        "{python} {rvm}/inference.py --variant mobilenetv3 --checkpoint {teacher} --device cpu "
        "--input-source {n}.mp4 --output-composition peer{n}.mp4 --output-type video",
    ),
    "compose": (
        "mattekd compose --foregrounds {prefix}/VideoMatte240K_JPEG_SD/valid --output set{n} "
        "--backgrounds {prefix}/Backgrounds/valid --clips {n} --frames 20 --size 512 288",
    ),
    "evaluate": (
        "mattekd evaluate --pred-dir set{n} --true-dir set{n}",
        "{python} {rvm}/evaluation/evaluate_lr.py --pred-dir bare{n} --true-dir bare{n}",
    ),
    "evaluate --checkpoint": ("mattekd evaluate --checkpoint {student} --true-dir set{n}",),
    "convert": (
        "mattekd convert engine{n} converted{n}.pth",
        "{python} engine{n}/zero_to_fp32.py engine{n} peer{n}",
    ),
    "export": ("mattekd export --checkpoint converted{n}.pth --output {n}.onnx",),
    "taps": ("mattekd taps converted{n}.pth",),
    "compare": (
        "mattekd compare {teacher} {student} --footage small{n}.mp4 --max-frames 0 --output r{n}",
    ),
    "check-data": ("mattekd check-data --prefix {prefix} --sample {few} --sheet {n}.png",),
    "train": (
        "mattekd train --prefix {prefix} --backbone-weights none --model-variant mobilenetv3 "
        "--resolution-lr 128 --seq-length-lr 2 --num-workers 0 --disable-validation "
        "--max-steps {steps} --checkpoint-dir checkpoint{n} --log-dir log{n}",
    ),
}


def run(line: str, given: argparse.Namespace, n: int) -> str:
    """Return the command's seconds and its peak memory."""
    values = vars(given) | {"python": sys.executable, "here": Path(__file__).resolve().parent}
    values |= {"n": n, "frames": 30 * n, "few": 10 * n, "steps": 4 * n, "variant": SCALES[n]}
    words = [word.format(**values) for word in shlex.split(line)]
    if words[0] == "mattekd":
        words, variables = [sys.executable, "-m", *words], {}
    else:
        variables = {"PYTHONPATH": str(given.peer_packages or "")}
    with tempfile.TemporaryFile("w+") as said:
        start = time.perf_counter()
        process = subprocess.Popen(words, env=os.environ | variables, stdout=said, stderr=said)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            said.seek(0)
            sys.exit(f"{shlex.join(words)} failed:\n{said.read()}")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def link_without_record(n: int) -> None:
    """The published script takes every name in a set for a folder."""
    Path(f"bare{n}").mkdir()
    for folder in filter(Path.is_dir, Path(f"set{n}").iterdir()):
        Path(f"bare{n}", folder.name).symlink_to(folder.resolve())


def entries(student: Path, prefix: Path, n: int) -> dict[str, Callable[[], object]]:
    torch.save(MattingNetwork(SCALES[n]).state_dict(), weights := f"weights{n}.pth")
    torch.save(MattingNetwork("bimobilenet" + "_small" * (n == 1)).state_dict(), f"binary{n}.pth")
    fgr, pha = torch.rand(2, 1, 2 * n, 3, 288, 512), torch.rand(2, 1, 2 * n, 1, 288, 512)
    frames, stream = fgr[0, 0].mul(255).byte().movedim(1, -1).numpy(), MattingStream(student)
    networks = [MattingNetwork().eval().requires_grad_(False) for _ in range(2)]
    distiller = Distiller(*networks, {"standardized": {}}, example=fgr[0, :, :1, :, :64, :64])

    def distil() -> None:
        with distiller.watching():
            for network in networks:
                network(fgr[0])
        distiller.loss()

    def train() -> None:
        folder = tempfile.mkdtemp(dir=".")
        mattekd.train(
            **{"prefix": prefix, "checkpoint_dir": folder, "log_dir": folder, "max_steps": 4 * n},
            **{"backbone_weights": "none", "resolution_lr": 128, "seq_length_lr": 2},
            **{"num_workers": 0, "disable_validation": True, "disable_progress_bar": True},
        )

    metrics = [f"pha_{name}" for name in ("mad", "mse", "dtssd", "grad", "conn")]
    return {
        "train": train,
        "Distiller": distil,
        "MattingNetwork": lambda: networks[0](fgr[0]),
        "MattingStream": lambda: list(map(stream.matte, frames)),
        "load_network": lambda: load_network(weights),
        "export_onnx": lambda: export_onnx(weights, f"entry{n}.onnx"),
        "export_bits": lambda: export_bits(f"binary{n}.pth", f"entry{n}.bits"),
        "matte_video": lambda: matte_video(student, f"small{n}.mp4", progress=False),
        "matting_loss": lambda: train_loss.matting_loss(fgr[0], pha[0], fgr[1], pha[1]),
        "coarse_matting_loss": lambda: train_loss.coarse_matting_loss(
            fgr[0, ..., ::16, ::16], pha[0, ..., ::16, ::16], fgr[1], pha[1]
        ),
        "segmentation_loss": lambda: train_loss.segmentation_loss(*pha),
        **{name: partial(getattr(evaluation, name), *pha) for name in metrics},
        "fgr_mad": lambda: evaluation.fgr_mad(*fgr, pha[1]),
        "fgr_mse": lambda: evaluation.fgr_mse(*fgr, pha[1]),
    }


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("teacher", "student", "video", "prefix", "rvm", "peer-packages"):
        needed = name != "peer-packages"
        parser.add_argument(f"--{name}", type=lambda word: Path(word).resolve(), required=needed)
    parser.add_argument("--only", nargs="+", default=[*COMMANDS, "python"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for line in PREPARING:
            for n in SCALES:
                run(line, given, n)
        print("| command | small | large | the peer, small | the peer, large |")
        for name in filter(COMMANDS.__contains__, given.only):
            cells = [run(line, given, n) for line in COMMANDS[name] for n in SCALES]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            for n in SCALES if name == "compose" else ():
                link_without_record(n)
        if "python" in given.only:
            small, large = (entries(given.student, given.prefix, n) for n in SCALES)
            for name, action in small.items():
                action()  # For its imports.
                print(f"| {name} | {seconds(action):.3f} s | {seconds(large[name]):.3f} s |")


if __name__ == "__main__":
    main()
