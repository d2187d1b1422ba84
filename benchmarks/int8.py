"""Compare an 8-bit export with the float one: size, difference, drift and time."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np

from mattekd.export.onnx import serialize_onnx
from mattekd.inference import export_onnx
from mattekd.inference.in_torch import load_for_use
from mattekd.inference.onnx_session import OnnxSession
from mattekd.inference.sources import open_source
from mattekd.media.readers import resized

SIZE = 512, 288
LONG_CLIP = 300

STATES = ("r1", "r2", "r3", "r4")


def read(video: Path, count: int) -> list[np.ndarray]:
    frames = open_source(video, None, Fraction(25)).frames()
    return [frame.pixels for frame in itertools.islice(frames, count)]


def planes(frame: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(frame.transpose(2, 0, 1)[None] / np.float32(255))


def differences(sessions: list[OnnxSession], frames: Iterable[np.ndarray]) -> list[float]:
    """Return each frame's MAD between the two files' alphas."""
    states, found = [session.first_states() for session in sessions], []
    for src in map(planes, frames):
        results = [s.run(s.feed(src, own, None)) for s, own in zip(sessions, states, strict=True)]
        states = [result[2] for result in results]
        found.append(1000 * float(abs(results[0][1] - results[1][1]).mean()))
    return found


def runners(session: OnnxSession, src: np.ndarray) -> dict[str, Callable[[], object]]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then sends nothing.
    import openvino

    feed = session.feed(src, session.run(session.feed(src, session.first_states(), None))[2], None)
    model = openvino.Core().read_model(session.path)
    model.reshape({name: list(feed[name].shape) for name in ("src", *(f"{s}i" for s in STATES))})
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return {
        f"{session.path.stem} in ONNX Runtime": lambda: session.run(feed),
        f"{session.path.stem} in OpenVINO": lambda: request.infer(feed),
    }


def print_times(sessions: list[OnnxSession], frame: np.ndarray, rounds: int) -> None:
    src = planes(resized(frame, SIZE))
    cases = {name: run for session in sessions for name, run in runners(session, src).items()}
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _, (name, run) in itertools.product(range(rounds), cases.items()):
        start = time.process_time()
        run()
        times[name].append(1000 * (time.process_time() - start))
    for name, values in times.items():
        print(f"{name}: {statistics.median(values):.1f} ms")


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    files = [folder / "fp32.onnx", folder / "int8.onnx"]
    files[0].write_bytes(serialize_onnx(load_for_use(arguments.weights), alpha_only=True))
    options = {"precision": "int8", "outputs": "alpha", "footage": arguments.footage}
    print(
        f"The export reports {1000 * export_onnx(arguments.weights, files[1], **options):.2f} MAD."
    )
    sizes = [file.stat().st_size / 1e6 for file in files]
    print(f"Size: {sizes[1]:.2f} of {sizes[0]:.2f} MB, or {sizes[1] / sizes[0]:.3f}")

    sessions = [OnnxSession(file, threads=1) for file in files]
    videos = sorted(arguments.test.glob("*.mp4"))
    errors = [statistics.fmean(differences(sessions, read(v, arguments.frames))) for v in videos]
    print(f"MAD: {statistics.fmean(errors):.2f}. By clip: {np.round(errors, 2)}")

    # One clip forwards and backwards, so that every stretch of 100 frames shows the same.
    clip = read(videos[-1], 50)
    clip = [
        resized(f, (f.shape[1] // arguments.shrink, f.shape[0] // arguments.shrink)) for f in clip
    ]
    drift = differences(sessions, itertools.islice(itertools.cycle(clip + clip[::-1]), LONG_CLIP))
    print(f"MAD by hundreds of frames: {np.reshape(drift, (-1, 100)).mean(1).round(2)}")
    print_times(sessions, read(videos[-1], 1)[0], arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="A float network.")
    parser.add_argument("--footage", type=Path, required=True, help="To calibrate on.")
    parser.add_argument("--test", type=Path, required=True, help="A folder of other .mp4 files.")
    parser.add_argument("--frames", type=int, default=100, help="To score, of each video.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides the long clip's sides.")
    parser.add_argument("--rounds", type=int, default=9)
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
