"""An ONNX matting network in ONNX Runtime, with no need of torch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mattekd.errors import MattekdError, first_line, require
from mattekd.lifting import MAPS
from mattekd.ratios import default_ratio, safe_ratio

Feed = dict[str, np.ndarray]


class OnnxSession:
    """The caller keeps the states, so that many streams can share one session."""

    def __init__(
        self, path: Path, device: str = "cpu", threads: int = 0, content: bytes | None = None
    ) -> None:
        """With `content`, the path is only the name that messages use. 0 threads means all."""
        self._session = open_session(path, device, threads, content, MAPS)
        self.path, self._inputs = path, {each.name: each for each in self._session.get_inputs()}
        self.state_names = [name[:-1] for name in self._inputs if re.fullmatch(r"r\d+i", name)]
        outputs = {each.name for each in self._session.get_outputs()}
        if (
            "src" not in self._inputs
            or not {"pha", *(f"{s}o" for s in self.state_names)} <= outputs
        ):
            raise MattekdError(
                f"{path} is not a matting network: it takes {', '.join(self._inputs)}."
            )
        self.has_foreground = "fgr" in outputs
        self.maps_name = next((name for name in MAPS if name in outputs), None)
        """Earlier releases' files and those of a fixed size have no maps."""
        self._dtype = np.float16 if "16" in self._inputs["src"].type else np.float32
        height, width = self._inputs["src"].shape[2:]
        self.fixed_size = (width, height) if isinstance(height, int) else None
        stated = self._session.get_modelmeta().custom_metadata_map.get("frame_size", "")
        self.frame_size = int(stated) if stated.isdecimal() else None

    def first_states(self) -> list[np.ndarray]:
        shapes = (self._inputs[f"{state}i"].shape for state in self.state_names)
        return [
            np.zeros(
                shape if all(isinstance(n, int) for n in shape) else [1] * len(shape), self._dtype
            )
            for shape in shapes
        ]

    def feed(self, src: np.ndarray, states: list[np.ndarray], ratio: float | None) -> Feed:
        """Return the graph's inputs for a frame (1, 3, H, W)."""
        feed = {f"{name}i": state for name, state in zip(self.state_names, states, strict=True)}
        if "downsample_ratio" in self._inputs:
            ratio = ratio or default_ratio((src.shape[3], src.shape[2]), self.frame_size)
            feed["downsample_ratio"] = np.array([safe_ratio(src.shape[2:], ratio)], np.float32)
        elif ratio is not None:
            raise MattekdError(f"{self.path} has its ratio built in. Leave --downsample-ratio out.")
        return feed | {"src": src.astype(self._dtype, copy=False)}

    def run(self, feed: Feed) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return the foreground, or the frame if the file has none; the alpha; and the states."""
        names = ["fgr"] * self.has_foreground + [
            "pha",
            *(f"{state}o" for state in self.state_names),
        ]
        outputs = self._session.run(names, feed)
        fgr, pha, *states = outputs if self.has_foreground else [feed["src"], *outputs]
        return fgr, pha, states

    def run_for_maps(self, feed: Feed) -> tuple[np.ndarray, list[np.ndarray]]:
        maps, *states = self._session.run(
            [self.maps_name, *(f"{s}o" for s in self.state_names)], feed
        )
        return maps, states


def open_session(
    path: Path, device: str, threads: int, content: bytes | None = None, inner: Sequence[str] = ()
) -> Any:
    """Load any ONNX file. Those of the `inner` tensors that it has become outputs."""
    runtime = require("onnxruntime", "onnx")
    provider, settings = _provider(device)
    if provider not in runtime.get_available_providers():
        raise MattekdError(f"Running {path} on {device} needs the package onnxruntime-gpu.")
    if device != "cpu":
        runtime.preload_dlls()  # Without torch, nothing else finds the CUDA that pip installed.
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Otherwise 8-bit sums overflow on x86 processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    beside = os.fsencode(path.absolute().parent)  # The weights may be in a second file.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", beside)
    try:
        content = content or path.read_bytes()
        if found := [name for name in inner if name.encode() in content]:
            model = require("onnx", "onnx").load_from_string(content)
            model.graph.output.add(name=found[0])
            content = model.SerializeToString()
        session = runtime.InferenceSession(content, options, [(provider, settings)])
    except Exception as error:  # ONNX Runtime's errors share no base.
        raise MattekdError(f"Cannot read {path} as ONNX: {first_line(error)}") from error
    if provider not in session.get_providers():  # It has gone over to the CPU.
        raise MattekdError(
            f"ONNX Runtime {runtime.__version__} cannot use {device} for {path}. Install an "
            "onnxruntime-gpu that fits this machine's CUDA and cuDNN."
        )
    session.disable_fallback()  # It would do the same after an error in a run.
    return session


def _provider(device: str) -> tuple[str, dict[str, object]]:
    if not (parts := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", device)):
        raise MattekdError(f"An ONNX file runs on --device cpu or cuda, not on {device}.")
    if parts[1] == "cpu":
        return "CPUExecutionProvider", {}
    # It plans each convolution anew whenever the shape changes, so the plan has to be a quick one.
    search = {"cudnn_conv_algo_search": "HEURISTIC"}
    return "CUDAExecutionProvider", {"device_id": int(parts[2] or 0), **search}
