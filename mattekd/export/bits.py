"""Writing a `.bits` file (docs/deploying.md). inference/bits/runtime/file.cpp reads it."""

import hashlib
from os import PathLike

import safetensors.numpy
import torch

from mattekd.export.agreement import check_agreement
from mattekd.export.folding import Layers, fold
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.in_torch import load_for_use
from mattekd.inference.predictors import ExportPredictor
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


def encode(layers: Layers, frame_size: int | None = None, variant: str = "bimobilenet") -> bytes:
    arrays = {f"{name}:{key}": a for name, layer in layers.items() for key, a in layer.items()}
    # The lowest version that will do, so that older releases read all that they can.
    about = {"version": "2", "frame_size": str(frame_size)} if frame_size else {"version": "1"}
    if variant != "bimobilenet":
        about |= {"version": "3", "variant": variant}
    parts = (name.encode() + arrays[name].tobytes() for name in sorted(arrays))
    digest = hashlib.sha256(about.get("frame_size", "").encode() + b"".join(parts)).hexdigest()
    return safetensors.numpy.save(arrays, {"format": "mattekd bits", **about, "sha256": digest})
