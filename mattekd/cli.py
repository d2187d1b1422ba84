"""The `mattekd` command. Each subcommand imports what it needs when it runs, so all start fast."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from mattekd import __version__
from mattekd.console import show_messages
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "train":
        from mattekd.training.command import main as train

        train(argv[1:])
        return
    arguments = _parser().parse_args(argv)
    show_messages()
    try:
        arguments.run(arguments)
    except MattekdError as error:
        sys.exit(f"mattekd: error: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mattekd", description="Train and distil small video matting networks.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mattekd {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    command("train", "Train in one process. Takes the flags of train_ds.py.")

    convert = command("convert", "Write an engine checkpoint's student as an fp32 state dict.")
    convert.add_argument("checkpoint", type=Path, help="A --checkpoint-dir, or a step-N inside it.")
    convert.add_argument("output", type=Path, help="A .pth or .safetensors file.")
    convert.set_defaults(run=_convert)

    fetch = command("fetch", "Download published weights into $TORCH_HOME, for offline nodes.")
    fetch.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="mobilenetv3, resnet50 or teacher, by default all three; or a DINOv2 of the hub, "
        "such as facebook/dinov2-small, which goes to $HF_HOME.",
    )
    fetch.set_defaults(run=_fetch)

    taps = command("taps", "List the places in a network that distillation can read.")
    taps.add_argument("network", help="A variant's name, a weights file, or a DINOv2.")
    taps.add_argument("pattern", nargs="?", default="**", help="As in a term's taps.")
    taps.add_argument("--resolution", type=int, default=512, help="Of the frame. Default: 512.")
    taps.set_defaults(run=_taps)

    demo = command("demo", "Generate data, train a teacher, and distil a binary student from it.")
    demo.add_argument("--output", type=Path, default=Path("demo"), help="Default: demo.")
    demo.add_argument("--steps", type=int, default=200, help="Iterations each. Default: 200.")
    demo.set_defaults(run=_demo)
    return parser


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


def _demo(arguments: argparse.Namespace) -> None:
    from mattekd.demo import run_demo

    run_demo(arguments.output, arguments.steps)
