"""Turning the float graph of a rounded network into an 8-bit one."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.helper import make_node
from onnxruntime import quantization

from mattekd.export.int8.rounding import LARGEST, is_worth_storing
from mattekd.export.packing import shorten
from mattekd.inference.onnx_session import Feed

_SATURATION = {"Sigmoid": 12, "Tanh": 4}
"""Beyond these a gate is shut or open. Its input reaches 100, which would leave it few levels.
With a lower limit, a shut gate leaks enough to move a state within 300 frames."""


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[Feed]) -> None:
        self._feeds = feeds

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize(content: bytes, feeds: Iterator[Feed]) -> bytes:
    """The decoder computes in 8 bits. The backbone only stores its weights in them."""
    model = onnx.load_from_string(content)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    sizes = {each.name: int(np.prod(each.dims)) for each in model.graph.initializer}
    computed, stored = [], set()
    for node in model.graph.node:
        if node.op_type == "Conv" and node.input[1] in sizes:
            groups = onnx.helper.get_node_attr_value(node, "group")
            if "/decoder/" in node.name:
                computed.append(node)
            elif is_worth_storing(sizes[node.input[1]], groups):
                stored.add(node.input[1])
    model = _with_integer_convolutions(model, computed, feeds)
    _store_in_8_bits(model.graph, stored)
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


def _store_in_8_bits(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """With Cast and Mul, which ONNX Runtime does once. It would do DequantizeLinear each frame."""
    for tensor in [each for each in graph.initializer if each.name in names]:
        weights, name = numpy_helper.to_array(tensor), tensor.name
        peaks = abs(weights).max((1, 2, 3), keepdims=True)
        steps = np.maximum(peaks / np.float32(LARGEST), np.finfo(np.float32).tiny)
        levels = np.rint(weights / steps).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(levels, f"{name}/levels"))
        graph.initializer.append(numpy_helper.from_array(steps, f"{name}/steps"))
        cast = make_node("Cast", [f"{name}/levels"], [f"{name}/cast"], to=onnx.TensorProto.FLOAT)
        graph.node.insert(0, make_node("Mul", [f"{name}/cast", f"{name}/steps"], [name]))
        graph.node.insert(0, cast)
