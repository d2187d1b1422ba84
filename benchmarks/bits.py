"""Time a frame of the packed binary network against its simulation, and against a float network."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from mattekd.inference import export_bits, export_onnx
from mattekd.inference.in_torch import to_floats
from mattekd.inference.loading import load_predictor
from mattekd.inference.sources import open_source
from mattekd.memory import reuse_freed_memory

SIZE = 512, 288
Runner = Callable[[torch.Tensor], object]

STATES = ("r1", "r2", "r3", "r4")


def with_matter(path: Path) -> Runner:
    predictor = load_predictor(path, "cpu", threads=torch.get_num_threads())
    return lambda frame: predictor(frame, None)


def with_openvino(path: Path, threads: int) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then sends nothing.
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(path, "CPU", options)
    request = model.create_infer_request()
    states = {f"{s}i": np.zeros(list(model.input(f"{s}i").shape), np.float32) for s in STATES}

    def run(frame: torch.Tensor) -> None:
        outputs = request.infer({"src": frame.numpy(), **states}, share_inputs=True)
        states.update({f"{s}i": outputs[f"{s}o"] for s in STATES})

    return run


def rows(arguments: argparse.Namespace, folder: Path) -> Iterator[str]:
    export_bits(arguments.student, folder / "student.bits")
    export_onnx(arguments.float, folder / "float.onnx", size=SIZE)
    source = open_source(arguments.video, SIZE, 30).frames()
    frames = [to_floats([next(source).pixels], torch.device("cpu")) for _ in range(10)]
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        runners = {
            "`bimobilenet` on bits": with_matter(folder / "student.bits"),
            "`bimobilenet` simulated in PyTorch": with_matter(arguments.student),
            "`mobilenetv3` in ONNX Runtime": with_matter(folder / "float.onnx"),
            "`mobilenetv3` in OpenVINO": with_openvino(folder / "float.onnx", threads),
        }
        times: dict[str, list[float]] = {name: [] for name in runners}
        for _ in range(arguments.rounds):
            for name, run in runners.items():
                for frame in frames:
                    start = time.perf_counter()
                    run(frame)
                    times[name].append(time.perf_counter() - start)
        medians = {name: 1000 * statistics.median(values) for name, values in times.items()}
        ours = next(iter(medians.values()))
        yield from (
            f"| {threads} | {n} | {ms:.1f} | {ms / ours:.2f}× |" for n, ms in medians.items()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", type=Path, required=True, help="A trained bimobilenet.")
    parser.add_argument("--float", type=Path, required=True, help="A mobilenetv3.")
    parser.add_argument("--video", type=Path, required=True, help="A person: edges cost time.")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    reuse_freed_memory()
    print("| threads | network | ms a frame | against bits |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for row in rows(parser.parse_args(), Path(folder)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
