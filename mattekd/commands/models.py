"""Commands on model files: convert, export, fetch and taps."""

import argparse
import logging
from pathlib import Path

from mattekd.commands import AddCommand
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


def add_commands(add: AddCommand) -> None:
    convert = add(
        "convert", "Write an engine checkpoint's student as an fp32 state dict.", _convert
    )
    convert.add_argument("checkpoint", type=Path, help="A --checkpoint-dir, or a step-N inside it.")
    convert.add_argument("output", type=Path, help="A .pth or .safetensors file.")

    export = add("export", "Write a network for deployment, and check it against PyTorch.", _export)
    export.add_argument("--checkpoint", type=Path, required=True, help="Weights, or a checkpoint.")
    export.add_argument("--output", type=Path, required=True, help="A .onnx or a .bits file.")
    export.add_argument(
        "--size", type=int, nargs=2, metavar=("W", "H"), help="Fix all shapes, for TensorRT."
    )
    export.add_argument(
        "--downsample-ratio", type=float, help="With --size. By default, to a long side of 512."
    )
    export.add_argument("--precision", choices=("fp32", "fp16"), default="fp32")

    fetch = add("fetch", "Download published weights into $TORCH_HOME, for offline nodes.", _fetch)
    fetch.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="mobilenetv3, resnet50 or teacher, by default all three; or a DINOv2 of the hub, "
        "such as facebook/dinov2-small, which goes to $HF_HOME.",
    )

    taps = add("taps", "List the places in a network that distillation can read.", _taps)
    taps.add_argument("network", help="A variant's name, a weights file, or a DINOv2.")
    taps.add_argument("pattern", nargs="?", default="**", help="As in a term's taps.")
    taps.add_argument("--resolution", type=int, default=512, help="Of the frame. Default: 512.")


def _export(arguments: argparse.Namespace) -> None:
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


def _convert(arguments: argparse.Namespace) -> None:
    source, output = arguments.checkpoint, arguments.output
    if output.suffix.lower() not in (".pth", ".pt", ".safetensors"):
        raise MattekdError(f"{output} must end in .pth or .safetensors.")
    if (output.parent / "checkpoint.json").exists():
        raise MattekdError(f"{output} is inside an engine checkpoint. Choose another folder.")
    from mattekd.model import load_network
    from mattekd.storage.weights import write_weights

    network = load_network(source)
    write_weights(output, network.state_dict())
    log.info("Wrote %s: %s in fp32.", output, network.variant)


def _fetch(arguments: argparse.Namespace) -> None:
    from mattekd.distill.foundation import fetch_foundation
    from mattekd.model.pretrained import IMAGENET, RVM_MOBILENETV3

    published = {**IMAGENET, "teacher": RVM_MOBILENETV3}
    if unknown := [name for name in arguments.names if name not in published and "/" not in name]:
        raise MattekdError(f"'{unknown[0]}' is none of {', '.join(published)}.")
    for name in arguments.names or published:
        place = published[name].fetch() if name in published else fetch_foundation(name)
        log.info("%s: %s", name, place)


def _taps(arguments: argparse.Namespace) -> None:
    from mattekd.distill.listing import list_taps

    log.info("%s", list_taps(arguments.network, arguments.pattern, arguments.resolution))
