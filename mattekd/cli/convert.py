"""`mattekd convert`."""

import logging
from typing import Annotated

from mattekd.config.sections import Section
from mattekd.config.values import UserPath, argument
from mattekd.errors import MattekdError
from mattekd.memory import uncollected

log = logging.getLogger(__name__)


class Options(Section):
    """Write the network of a training checkpoint as plain fp32 weights."""

    checkpoint: Annotated[UserPath, argument("checkpoint", metavar="CHECKPOINT")]
    """Give a run's --checkpoint-dir, or one step-N folder inside it. Of a run with --stages, the
    stage that was trained last is taken. For a checkpoint of DeepSpeed's own, give its folder, a
    tag's folder or a *_model_states.pt."""
    output: Annotated[UserPath, argument("output", metavar="OUTPUT")]
    """The weights are written to this .pth or .safetensors file."""
    key_prefix: str | None = None
    """If several networks were saved in one module, take the one whose keys begin with this name,
    such as student."""


@uncollected()
def run(options: Options) -> None:
    from mattekd.storage.outputs import check_outputs

    source, output = options.checkpoint, options.output
    if output.suffix.lower() not in (".pth", ".pt", ".bin", ".safetensors"):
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
    network = load_network(source, key_prefix=options.key_prefix)
    write_weights(output, network.state_dict())
    log.info("Wrote %s: %s in fp32.", output, network.variant)
