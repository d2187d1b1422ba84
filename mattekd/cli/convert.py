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
        "with --stages, the stage that was trained last is taken. For a checkpoint of "
        "DeepSpeed's own, give its folder, a tag's folder or a *_model_states.pt.",
    )
    flag(
        "output", type=user_path, help="The weights are written to this .pth or .safetensors file."
    )
    flag(
        "--key-prefix",
        metavar="NAME",
        help="If several networks were saved in one module, take the one whose keys begin with "
        "this name, such as student.",
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.storage.outputs import check_outputs

    source, output = arguments.checkpoint, arguments.output
    if output.suffix.lower() not in (".pth", ".pt", ".safetensors"):
        raise MattekdError(f"{output} must end in .pth or .safetensors.")
    from mattekd.model import load_network
    from mattekd.storage.deepspeed_checkpoint import files_of
    from mattekd.storage.weights import adapters_path, has_unnamed_adapters, write_weights

    inputs = {"the checkpoint": [source, *files_of(source)]}
    check_outputs({"The output": output}, inputs, writes_weights=True)
    adapters = adapters_path(output)
    are_its_own = source.is_file() and adapters.resolve() == adapters_path(source).resolve()
    if has_unnamed_adapters(output) and not are_its_own:
        raise MattekdError(
            f"{adapters} does not say which weights it belongs to, so --checkpoint would load it "
            "with the new ones. Move it away, or choose another name."
        )
    network = load_network(source, key_prefix=arguments.key_prefix)
    write_weights(output, network.state_dict())
    log.info("Wrote %s: %s in fp32.", output, network.variant)
