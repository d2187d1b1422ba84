"""Storing rounded weights in an ONNX graph with as few bits as they have.

Plain operators unpack them. A runtime does that once, as it loads the file, and then runs floats.
ONNX Runtime would run a DequantizeLinear for each frame.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from mattekd.lifting import MAPS

Codes = tuple[np.ndarray, int]
"""A layer's weights as numbers of steps, and how many levels there are."""


def weights_a_byte(levels: int) -> int:
    return int(math.log(256.5, levels))


def pack(model: onnx.ModelProto, layers: Sequence[Codes]) -> None:
    """Find these layers' weights, into which the tracer may have folded a BatchNorm."""
    graph, nodes = model.graph, _Nodes(model.graph)
    tensors = {each.name: each for each in graph.initializer}
    by_levels, in_16_bits = defaultdict[int, dict[str, np.ndarray]](dict), {}
    for node in graph.node:
        if node.op_type.startswith("Conv") and (name := node.input[1]) in tensors:
            weight = numpy_helper.to_array(tensors[name])
            for codes, levels, steps in _fitting(weight, layers):
                by_levels[levels][name], in_16_bits[f"{name}/steps"] = codes, steps
                for bias in filter(tensors.__contains__, node.input[2:]):
                    in_16_bits[bias] = numpy_helper.to_array(tensors[bias])
                break
    if not by_levels:
        return
    kind = graph.input[0].type.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
    # Whole numbers with a unit for each tensor. Halves would move a matte by up to 0.3 MAD.
    units = {name: max(float(abs(x).max()), 1e-30) / 32767 for name, x in in_16_bits.items()}
    whole = {f"{n}/whole": np.rint(x.astype(float) / units[n]) for n, x in in_16_bits.items()}
    flat = np.concatenate([each.ravel() for each in whole.values()]).astype(np.int16)
    nodes.split(nodes.add("Cast", flat, to=TensorProto.FLOAT), whole)
    for name, unit in units.items():
        if kind == TensorProto.FLOAT:
            nodes.add("Mul", f"{name}/whole", np.array(unit, np.float32), output=name)
        else:
            value = nodes.add("Mul", f"{name}/whole", np.array(unit, np.float32))
            nodes.add("Cast", value, output=name, to=kind)
    for levels, own in by_levels.items():
        digits = np.concatenate([codes.ravel() for codes in own.values()]) + (levels - 1) / 2
        powers = levels ** np.arange(weights_a_byte(levels), dtype=np.int32)
        padding = np.zeros(-len(digits) % len(powers) + len(powers))  # Split takes no empty part.
        packed = np.concatenate([digits, padding]).reshape(-1, len(powers)) @ powers
        values = nodes.add("Cast", packed.astype(np.uint8)[:, None], to=TensorProto.INT32)
        values = nodes.add("Mod", nodes.add("Div", values, powers), np.array(levels, np.int32))
        values = nodes.add("Cast", nodes.add("Reshape", values, np.array([-1])), to=kind)
        middle = np.array((levels - 1) / 2, dtype)
        parts = {f"{name}/codes": codes for name, codes in own.items()}
        parts[f"{levels}/padding"] = padding
        nodes.split(nodes.add("Sub", values, middle), parts)
        for name in own:
            nodes.add("Mul", f"{name}/codes", f"{name}/steps", output=name)
    for name in {*in_16_bits, *(name for own in by_levels.values() for name in own)} & {*tensors}:
        graph.initializer.remove(tensors[name])


def shorten(graph: onnx.GraphProto) -> None:
    """Drop names and repeated constants, which would be a good part of a small student's file."""
    names = {name: name for name in ("", *MAPS, *(x.name for x in (*graph.input, *graph.output)))}
    numbers, constants = count(), dict[bytes, str]()

    def short(name: str) -> str:
        if name not in names:
            names[name] = f"_{next(numbers):x}"
        return names[name]

    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        tensors[node.output[0]] = node.attribute[0].t
        graph.node.remove(node)
    del graph.initializer[:], graph.value_info[:]
    for name, tensor in tensors.items():
        # ONNX Runtime rewrites a layer's 8-bit tensors, and fails if another layer shares them.
        tensor.name = name if tensor.data_type == TensorProto.INT8 else ""
        if (content := tensor.SerializeToString()) not in constants:
            tensor.name = constants[content] = short(name)
            graph.initializer.append(tensor)
        names[name] = constants[content]
    for node in graph.node:
        node.ClearField("name")
        node.input[:], node.output[:] = [*map(short, node.input)], [*map(short, node.output)]
        if node.op_type in ("Slice", "Gather"):  # ONNX Runtime 1.21 names their fusions after them.
            node.name = node.output[0]


def _fitting(
    weight: np.ndarray, layers: Iterable[Codes]
) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """Yield the layers whose codes, times a step for each channel, are this weight."""
    values, places = weight.astype(float), tuple(range(1, weight.ndim))
    for codes, levels in layers:
        if codes.shape == weight.shape:
            products, squares = ((codes * x).sum(places, keepdims=True) for x in (values, codes))
            steps = products / np.maximum(squares, 1e-30)
            if np.allclose(codes * steps, values, rtol=16 * np.finfo(weight.dtype).eps):
                yield codes, levels, steps


class _Nodes:
    """Puts nodes before those that a graph has. An input is a name, or a constant."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._count = graph, 0

    def add(self, operator: str, *inputs: str | np.ndarray, output: Any = None, **more: Any) -> str:
        names, own = [], f"unpacking/{self._count}"
        for number, given in enumerate(inputs):
            names.append(given if isinstance(given, str) else f"{own}/{number}")
            if not isinstance(given, str):
                self._graph.initializer.append(numpy_helper.from_array(given, names[-1]))
        outputs = output if isinstance(output, list) else [output or own]
        self._graph.node.insert(
            self._count, onnx.helper.make_node(operator, names, outputs, **more)
        )
        self._count += 1
        return outputs[0]

    def split(self, flat: str, parts: dict[str, np.ndarray]) -> None:
        """Cut a vector into tensors with the names and the shapes of these."""
        pieces = [name if part.ndim == 1 else f"{name}/flat" for name, part in parts.items()]
        self.add("Split", flat, np.array([part.size for part in parts.values()]), output=pieces)
        for piece, (name, part) in zip(pieces, parts.items(), strict=True):
            if piece != name:
                self.add("Reshape", piece, np.array([-1, *part.shape[1:]]), output=name)
