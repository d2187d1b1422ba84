"""Writing a `.bits` file."""

from os import PathLike

import torch

from mattekd.export.agreement import check_agreement
from mattekd.inference.bits.format import encode, fold
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.predictors import ExportPredictor, load_for_use
from mattekd.paths import user_path
from mattekd.storage import atomic
from mattekd.storage.outputs import check_outputs


def export_bits(checkpoint: str | PathLike[str], output: str | PathLike[str]) -> float:
    """Write a packed binary network, once it has matched PyTorch. Return the error found."""
    source, target = user_path(checkpoint), user_path(output)
    is_export = target.suffix.lower() == ".bits"
    check_outputs({"--output": target}, {"--checkpoint": source}, writes_weights=is_export)
    network = load_for_use(source)
    content = encode(fold(network), network.frame_size, network.variant)
    with atomic.staged(target) as partial:
        partial.write_bytes(content)
        return check_agreement(
            network, ExportPredictor(BitsModel(partial, torch.get_num_threads()))
        )
