"""Turning the float graph of a rounded network into an 8-bit one."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from mattekd.export.packing import Codes, pack, shorten
from mattekd.inference.onnx_session import Feed

_SATURATION = {"Sigmoid": 12, "Tanh": 4}
"""Beyond these a gate is shut or open. Its input reaches 100, which would leave it few levels.
With a lower limit, a shut gate leaks enough to move a state within 300 frames."""


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[Feed]) -> None:
        self._feeds = feeds

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize(content: bytes, layers: Sequence[Codes], feeds: Iterator[Feed]) -> bytes:
    """Our decoder computes in 8 bits. Other layers only store their weights in them."""
    model = onnx.load_from_string(content)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    convolutions = (node for node in model.graph.node if node.op_type == "Conv")
    # Given no nodes, the library would take them all.
    if computed := [node for node in convolutions if node.name.startswith("/decoder/")]:
        model = _with_integer_convolutions(model, computed, feeds)
    pack(model, layers)
    shorten(model.graph)
    onnx.helper.set_model_props(model, metadata | {"precision": "int8"})
    return model.SerializeToString()


def _with_integer_convolutions(
    model: onnx.ModelProto, convolutions: list[onnx.NodeProto], feeds: Iterator[Feed]
) -> onnx.ModelProto:
    outputs = {node.output[0] for node in convolutions}
    readers = [node for node in model.graph.node if outputs.intersection(node.input)]
    ranges = {
        node.input[0]: [{"rmin": np.float32(-limit), "rmax": np.float32(limit)}]
        for node in readers
        if (limit := _SATURATION.get(node.op_type))
    }
    chosen = [*convolutions, *(node for node in readers if node.op_type == "Relu")]
    # The library logs advice through the root logger, which would give that one a handler.
    logging.root.addHandler(silence := logging.NullHandler())
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "model.onnx"))
            quantization.quantize_static(
                path,
                path,
                _Feeds(feeds),
                op_types_to_quantize=["Conv", "Relu"],
                nodes_to_quantize=[node.name for node in chosen],
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"TensorQuantOverrides": ranges},
            )
            return onnx.load(path)
    finally:
        logging.root.removeHandler(silence)
