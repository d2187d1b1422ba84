"""`mattekd export`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    export = add("export", "Write a network for deployment, and check it against PyTorch.", _run)
    export.add_argument("--checkpoint", type=Path, required=True, help="Weights, or a checkpoint.")
    export.add_argument("--output", type=Path, required=True, help="A .onnx or a .bits file.")
    export.add_argument(
        "--size", type=int, nargs=2, metavar=("W", "H"), help="Fix all shapes, for TensorRT."
    )
    export.add_argument(
        "--downsample-ratio", type=float, help="With --size. By default, to a long side of 512."
    )
    export.add_argument("--precision", choices=("fp32", "fp16"), default="fp32")


def _run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output.suffix.lower() not in (".onnx", ".bits"):
        raise MattekdError(f"--output: {output} must end in .onnx or .bits.")
    from mattekd.inference import export_bits, export_onnx

    if output.suffix.lower() == ".onnx":
        options = {name: getattr(arguments, name) for name in ("downsample_ratio", "precision")}
        size = arguments.size and tuple(arguments.size)
        error = export_onnx(arguments.checkpoint, output, size=size, **options)
    elif arguments.size or arguments.downsample_ratio or arguments.precision != "fp32":
        raise MattekdError("--size, --downsample-ratio and --precision are for ONNX only.")
    else:
        error = export_bits(arguments.checkpoint, output)
    log.info("Wrote %s. On test frames it differs from PyTorch by %.2g.", output, error)
