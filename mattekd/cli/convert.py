"""`mattekd convert`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    convert = add("convert", "Write an engine checkpoint's student as an fp32 state dict.", _run)
    convert.add_argument("checkpoint", type=Path, help="A --checkpoint-dir, or a step-N inside it.")
    convert.add_argument("output", type=Path, help="A .pth or .safetensors file.")


def _run(arguments: argparse.Namespace) -> None:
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
