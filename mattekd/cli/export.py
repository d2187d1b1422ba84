"""`mattekd export`."""

import logging
from typing import Literal

from mattekd.config.sections import Section
from mattekd.config.values import File, Size, UserPath
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


class Options(Section):
    """Write a network for deployment, and check it against PyTorch."""

    checkpoint: UserPath
    """The network is read from this weights file, or from a run's --checkpoint-dir."""
    output: File
    """The export is written to this file. End its name in .onnx for ONNX, or in .bits to pack a
    binary network for mattekd's own CPU kernels."""
    size: Size | None = None
    """Make an ONNX file for frames of this width and height only, as TensorRT needs. By default the
    file takes any size."""
    downsample_ratio: float | None = None
    """With --size, the network sees each frame shrunk by this factor. By default it is chosen as in
    `mattekd infer`."""
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    """An ONNX file has this precision. int8 needs --footage, and makes a file of about a third of
    the size."""
    footage: UserPath | None = None
    """int8 is calibrated and checked on this video, or this folder of videos and photographs. They
    should show people as the network will see them."""
    outputs: Literal["all", "alpha"] = "all"
    """With alpha, an ONNX file leaves out the foreground, which saves time if you only blend the
    frame itself with a background."""


def run(options: Options) -> None:
    output = options.output
    if output.suffix.lower() not in (".onnx", ".bits"):
        raise MattekdError(f"--output: {output} must end in .onnx or .bits.")
    from mattekd.export.summary import describe_export
    from mattekd.inference import export_bits, export_onnx

    if output.suffix.lower() == ".onnx":
        error = export_onnx(**vars(options))
    elif options != Options(checkpoint=options.checkpoint, output=output):
        raise MattekdError(
            "--size, --downsample-ratio, --precision, --outputs and --footage are for ONNX only."
        )
    else:
        error = export_bits(options.checkpoint, output)
    log.info("%s", describe_export(output, error, on_footage=options.footage is not None))
