"""`mattekd convert`."""

import argparse
import logging

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError
from mattekd.paths import user_path

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    flag = add(
        "convert", "Write the network of a training checkpoint as plain fp32 weights.", _run
    ).add_argument
    flag(
        "checkpoint",
        type=user_path,
        help="Give a run's --checkpoint-dir, or one step-N folder inside it. Of a run "
        "with --stages, the stage that was trained last is taken.",
    )
    flag(
        "output", type=user_path, help="The weights are written to this .pth or .safetensors file."
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.storage.outputs import check_outputs

    source, output = arguments.checkpoint, arguments.output
    if output.suffix.lower() not in (".pth", ".pt", ".safetensors"):
        raise MattekdError(f"{output} must end in .pth or .safetensors.")
    check_outputs({"The output": output}, {"the checkpoint": source}, writes_weights=True)
    from mattekd.model import load_network
    from mattekd.storage.weights import write_weights

    network = load_network(source)
    write_weights(output, network.state_dict())
    log.info("Wrote %s: %s in fp32.", output, network.variant)
