"""`mattekd export`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    flag = add(
        "export", "Write a network for deployment, and check it against PyTorch.", _run
    ).add_argument
    flag(
        "--checkpoint",
        type=Path,
        required=True,
        help="The network is read from this weights file, or from a run's --checkpoint-dir.",
    )
    flag(
        "--output",
        type=Path,
        required=True,
        help="The export is written to this file. End its name in .onnx for ONNX, or in .bits to "
        "pack a binary network for mattekd's own CPU kernels.",
    )
    flag(
        "--size",
        type=int,
        nargs=2,
        metavar=("W", "H"),
        help="Make an ONNX file for frames of this width and height only, as TensorRT needs. By "
        "default the file takes any size.",
    )
    flag(
        "--downsample-ratio",
        type=float,
        help="With --size, the network sees each frame shrunk by this factor. By default it is "
        "chosen as in `mattekd infer`.",
    )
    flag(
        "--precision",
        choices=("fp32", "fp16", "int8"),
        default="fp32",
        help="An ONNX file has this precision. The default is fp32. int8 needs --footage, and "
        "makes a file of about a third of the size.",
    )
    flag(
        "--footage",
        type=Path,
        help="int8 is calibrated and checked on this video, or this folder of videos and "
        "photographs. They should show people as the network will see them.",
    )
    flag(
        "--outputs",
        choices=("all", "alpha"),
        default="all",
        help="With alpha, an ONNX file leaves out the foreground, which saves time if you only "
        "blend the frame itself with a background. The default is all.",
    )


def _run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output.suffix.lower() not in (".onnx", ".bits"):
        raise MattekdError(f"--output: {output} must end in .onnx or .bits.")
    from mattekd.export.summary import describe_export
    from mattekd.inference import export_bits, export_onnx

    if output.suffix.lower() == ".onnx":
        names = ("downsample_ratio", "precision", "outputs", "footage")
        options = {name: getattr(arguments, name) for name in names}
        size = arguments.size and tuple(arguments.size)
        error = export_onnx(arguments.checkpoint, output, size=size, **options)
    elif arguments.size or arguments.downsample_ratio or arguments.precision != "fp32":
        raise MattekdError("--size, --downsample-ratio and --precision are for ONNX only.")
    elif arguments.outputs != "all" or arguments.footage:
        raise MattekdError("--outputs and --footage are for ONNX only.")
    else:
        error = export_bits(arguments.checkpoint, output)
    log.info("%s", describe_export(output, error, on_footage=arguments.footage is not None))
