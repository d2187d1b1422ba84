"""`mattekd taps`: a table of a network's taps."""

import torch

from mattekd.distill.survey import TappedNetwork
from mattekd.distill.teachers.foundation import Foundation, fetch_foundation, is_foundation
from mattekd.distill.teachers.kinds import kind_of_teacher
from mattekd.distill.teachers.plugged import TEACHERS, PluggedTeacher
from mattekd.errors import MattekdError, suggestion
from mattekd.model import load_network
from mattekd.model.architectures import ARCHITECTURES
from mattekd.model.parts import Tappable, matches
from mattekd.model.plugged import build_network
from mattekd.paths import user_path


def list_taps(source: str, pattern: str, resolution: int) -> str:
    if not 16 <= resolution <= 2048:
        raise MattekdError(f"--resolution must be 16 to 2048, not {resolution}.")
    network = _network(source)
    kinds = {path: type(each).__name__.lstrip("_") for path, each in network.root.named_modules()}
    tapped = TappedNetwork(network, size=resolution)
    rows = [
        (name, kinds.get(name, ""), " × ".join(map(str, tapped.taps[name])))
        for name in tapped.names
        if matches(name, pattern)
    ]
    if not rows:
        raise MattekdError(f"No tap of {source} matches '{pattern}'.")
    rows.insert(0, ("tap", "module", "C × H × W"))
    names, modules = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{name:{names}}  {kind:{modules}}  {shape}" for name, kind, shape in rows)


def _network(source: str) -> Tappable:
    path = user_path(source)
    if source in ARCHITECTURES or (source.startswith("timm/") and not path.exists()):
        return build_network(source)
    if is_foundation(path) or (not path.exists() and "dinov2" in source.lower()):
        return Foundation(fetch_foundation(source))
    if source in TEACHERS:
        return PluggedTeacher(source, torch.device("cpu")).try_out()
    if kind_of_teacher(path) == "onnx":
        raise MattekdError(f"{source} has no features. As a teacher, it gives only its mattes.")
    if not path.exists():
        raise MattekdError(
            f"{source} is not a file or a variant.{suggestion(source, ARCHITECTURES)}"
        )
    return load_network(path)
