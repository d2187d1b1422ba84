"""Export to ONNX, with the inputs and outputs of RobustVideoMatting's own files."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from mattekd import __version__
from mattekd.errors import MattekdError, blaming, first_line, require
from mattekd.export.agreement import check_agreement
from mattekd.inference.in_torch import load_for_use
from mattekd.inference.predictors import ExportPredictor
from mattekd.inference.runners import OnnxModel
from mattekd.lifting import MAPS
from mattekd.media.footage import Excerpt, Footage
from mattekd.media.images import Size
from mattekd.model import MattingNetwork
from mattekd.model.architectures import PACKED_VARIANTS
from mattekd.model.blocks.layers import BinaryConv2d, bake_binary_weights
from mattekd.model.blocks.ops import rescale
from mattekd.model.network import Network, lifted, matte, small_maps
from mattekd.model.quantize import roundings
from mattekd.paths import user_path
from mattekd.ratios import RATIO_NUDGE, default_ratio
from mattekd.storage import atomic
from mattekd.storage.outputs import check_outputs

log = logging.getLogger(__name__)

_OPSETS = {1: 17, 2: 18}
"""By format. 1 has four states. 2, of a user's whole network, has any number, of any shape."""
_LONGEST_SIDE = 8192
_USE_BITS = "An --output that ends in .bits packs a binary network into real bits."


class _Rescale(torch.autograd.Function):
    """A resize whose factor stays an input of the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ratio: Tensor) -> Tensor:
        return rescale(x, ratio.item())

    @staticmethod
    def symbolic(graph: Any, x: Any, ratio: Any) -> Any:
        # As in `safe_ratio`, for players that pass the ratio as it comes.
        def constant(value: Tensor) -> Any:
            return graph.op("Constant", value_t=value)

        shape = graph.op("Gather", graph.op("Shape", x), constant(torch.tensor([2, 3])))
        sides = graph.op("Cast", shape, to_i=torch.onnx.TensorProtoDataType.FLOAT)
        raised = graph.op("Mul", ratio, constant(torch.tensor([RATIO_NUDGE])))
        sizes = (graph.op("Floor", graph.op("Mul", sides, each)) for each in (ratio, raised))
        ratios = graph.op("Where", graph.op("Less", *sizes), raised, ratio)
        scales = graph.op("Concat", constant(torch.ones(2)), ratios, axis_i=0)
        no_region = constant(torch.empty(0))
        mode = {"mode_s": "linear", "coordinate_transformation_mode_s": "half_pixel"}
        return graph.op("Resize", x, no_region, scales, **mode).setType(
            x.type().with_sizes([None, 3, None, None])
        )


def _antialiased(mode: str, graph: Any, x: Any, size: Any, *_: Any) -> Any:
    """The tracer lacks this resize, with which timm fits a transformer's positions to a frame."""
    kept = graph.op("Gather", graph.op("Shape", x), graph.op("Constant", value_t=torch.arange(2)))
    absent = graph.op("Constant", value_t=torch.empty(0))
    sizes = graph.op("Concat", kept, size, axis_i=0)
    as_torch = {"antialias_i": 1, "cubic_coeff_a_f": -0.5, "exclude_outside_i": 1}
    return graph.op("Resize", x, absent, absent, sizes, mode_s=mode, **as_torch)


for _mode in ("linear", "cubic"):
    torch.onnx.register_custom_op_symbolic(
        f"aten::_upsample_bi{_mode}2d_aa", partial(_antialiased, _mode), _OPSETS[2]
    )


class _OneFrame(nn.Module):
    def __init__(self, network: Network, fixed_ratio: float | None, alpha_only: bool) -> None:
        super().__init__()
        self.network, self._fixed_ratio, self._alpha_only = network, fixed_ratio, alpha_only

    def forward(self, src: Tensor, *more: Tensor) -> list[Tensor]:
        """Take the states and any ratio. Return the images, the states and any small maps."""
        network, ratio = self.network, self._fixed_ratio
        if ratio is None:
            base, more, is_whole = _Rescale.apply(src, more[-1]), more[:-1], more[-1] == 1
        else:
            base = src if ratio == 1 else rescale(src, ratio)
        hidden, _, states = network.decode(base, more, 1)
        kept = slice(self._alpha_only, None)
        if ratio == 1 and not network.lean:
            return [*matte(network, src, src, hidden)[kept], *states]
        maps = used = small_maps(network, base, hidden)[:, : 2 if self._alpha_only else 8]
        if ratio is None and not network.lean:  # At a ratio of 1, the refiner is left out.
            residual, alpha = network.project_mat(hidden).float().split([3, 1], dim=1)
            plain = torch.cat([0 * alpha, alpha, 0 * residual, residual], dim=1)
            used = torch.where(is_whole, plain[:, : 2 if self._alpha_only else 8], maps)
        images = lifted(src, used, network.lean, has_foreground=not self._alpha_only)
        return [*images[kept], *states, *[maps] * (ratio is None)]


def export_onnx(
    checkpoint: str | PathLike[str],
    output: str | PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    downsample_ratio: float | None = None,
    precision: str = "fp32",
    outputs: str = "all",
    footage: str | PathLike[str] | Excerpt | None = None,
) -> float:
    """Write an ONNX file, once it has matched PyTorch. Return the error that was found.

    With `size`, a width and a height, all shapes and the ratio are fixed, as TensorRT needs.
    A `precision` of "int8" is calibrated and checked on `footage`, a video or a folder.
    """
    require("onnx", "onnx")
    require("onnxruntime", "onnx")
    if precision not in ("fp32", "fp16", "int8"):
        raise MattekdError(f"--precision is fp32, fp16 or int8, not {precision}.")
    if precision == "int8" and footage is None:
        raise MattekdError("--precision int8 needs --footage: videos of people to calibrate on.")
    if precision != "int8" and footage is not None:
        raise MattekdError("--footage is for --precision int8 only.")
    if outputs not in ("all", "alpha"):
        raise MattekdError(f"--outputs is all or alpha, not {outputs}.")
    if size is not None and not all(0 < side <= _LONGEST_SIDE for side in size):
        raise MattekdError(f"--size takes sides of 1 to {_LONGEST_SIDE} pixels.")
    if size is None and downsample_ratio is not None:
        raise MattekdError("A fixed --downsample-ratio needs --size. Without both, it is an input.")
    source, target = user_path(checkpoint), user_path(output)
    is_export = target.suffix.lower() == ".onnx"
    check_outputs({"--output": target}, {"--checkpoint": source}, writes_weights=is_export)
    network, ratio = load_for_use(source), downsample_ratio
    if size is not None and ratio is None:
        ratio = default_ratio(size, network.frame_size)
    if size is not None and ratio is not None and not (0 < ratio <= 1 and min(size) * ratio >= 16):
        raise MattekdError("--size times a --downsample-ratio of at most 1 must be at least 16.")

    def serialize(network: Network) -> bytes:
        return serialize_onnx(network, size, ratio, precision == "fp16", outputs == "alpha")

    if footage is not None:
        if any(isinstance(each, BinaryConv2d) for each in network.modules()):
            raise MattekdError(f"--precision int8 is for float networks only. {_USE_BITS}")
        from mattekd.export.int8.export import export_int8  # It imports onnx.

        if not isinstance(footage, Excerpt):
            with blaming("--footage: "):
                footage = Footage(user_path(footage)).whole()
        with tracing_users_code(network, size):
            return export_int8(network, serialize, footage, target, size, ratio)
    if network.variant in PACKED_VARIANTS:
        log.warning("In ONNX, 1-bit weights are floats: large and slow. %s", _USE_BITS)
    with atomic.staged(target) as staged, tracing_users_code(network, size):
        staged.write_bytes(serialize(network))
        fixed = (size, ratio) if size and ratio else None
        exported = ExportPredictor(OnnxModel(staged, threads=torch.get_num_threads()))
        return check_agreement(network, exported, fixed, precision == "fp16")


@contextmanager
def tracing_users_code(network: Network, size: Size | None = None) -> Iterator[None]:
    """Say what may be wrong if a plugin's whole network fails to export, or its export to run."""
    try:
        yield
    except Exception as error:  # The tracer's and ONNX Runtime's errors share no base.
        if isinstance(network, MattingNetwork):
            raise
        advice = "" if size else " If they or a layer need the frame's size, give --size."
        raise MattekdError(
            f"Cannot export '{network.variant}': {first_line(error).rstrip('.')}. "
            f"In ONNX, states start as zeros.{advice}"
        ) from error


def serialize_onnx(
    network: Network,
    size: Size | None = None,
    ratio: float | None = None,
    half: bool = False,
    alpha_only: bool = False,
) -> bytes:
    """Return the content of an ONNX file, unchecked."""
    onnx = require("onnx", "onnx")
    model = _trace(network, size, ratio, half, alpha_only)
    if size is not None:
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    if layers := [(x.codes.numpy(), x.levels) for x in roundings(network) if x.codes is not None]:
        from mattekd.export.packing import pack, shorten  # It imports onnx.

        pack(model, layers)
        shorten(model.graph)
    about = {
        "mattekd_format": _format_of(network),
        "mattekd": __version__,
        "variant": network.variant,
    }
    if network.frame_size:
        about["frame_size"] = network.frame_size
    onnx.helper.set_model_props(model, {key: str(value) for key, value in about.items()})
    return model.SerializeToString()


def _format_of(network: Network) -> int:
    return 1 if isinstance(network, MattingNetwork) else 2


@torch.no_grad()
def _trace(
    network: Network, size: Size | None, ratio: float | None, half: bool, alpha_only: bool
) -> Any:
    width, height = size or (134, 70)
    src = torch.rand(1, 3, height, width)
    states = network(src, downsample_ratio=ratio or 0.5)[2:]
    baked = bake_binary_weights(copy.deepcopy(network)).to(torch.half if half else torch.float)
    inputs = [x.half() if half else x for x in (src, *states)]
    wrapper, images = _OneFrame(baked, ratio, alpha_only), ["fgr", "pha"][alpha_only:]
    ranks = {f"r{n}": state.ndim for n, state in enumerate(states, start=1)}
    names = ["src", *(f"{state}i" for state in ranks)], [*images, *(f"{s}o" for s in ranks)]
    axes = None
    if size is None:
        axes = {
            state + end: {n: f"{state}{end}_{'nchw'[n] if rank == 4 else n}" for n in range(rank)}
            for state, rank in ranks.items()
            for end in "io"
        }
        axes |= {name: {0: "batch", 2: "height", 3: "width"} for name in ("src", *images)}
        inputs.append(torch.tensor([0.5]))
        names[0].append("downsample_ratio")
        names[1].append(MAPS[network.lean])
    file = io.BytesIO()
    # The tracing exporter: the newer one cannot keep a resize's factor as an input.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(wrapper.eval(), tuple(inputs), file),  # type: ignore[arg-type]
            input_names=names[0],
            output_names=names[1],
            dynamic_axes=axes,
            opset_version=_OPSETS[_format_of(network)],
            dynamo=False,
        )
    model = require("onnx", "onnx").load_from_string(file.getvalue())
    if size is None:  # Players unpack the outputs by their number. Ours finds the maps by name.
        model.graph.output.pop()
    channels = [
        *[3, 1][alpha_only:],
        *(state.shape[1] if state.ndim == 4 else 0 for state in states),
    ]
    for output, count in zip(model.graph.output, channels, strict=True):
        if count and (output.name in images or isinstance(network, MattingNetwork)):
            output.type.tensor_type.shape.dim[1].dim_value = count
    return model
