"""The weights in a checkpoint that DeepSpeed's own `save_checkpoint` wrote, in any ZeRO stage.

DeepSpeed's `zero_to_fp32.py` runs the files' pickles, fails in ZeRO 0, and loses frozen parameters
in ZeRO 1.
"""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mattekd.errors import MattekdError, listing
from mattekd.storage.outputs import CHECKPOINT_MANIFEST
from mattekd.storage.tensor_files import read_tensor_file

log = logging.getLogger(__name__)

_STATES = re.compile(r"(bf16_)?(zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt")
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_RANKS_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_RANKS_MASTERS = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_MOST_RANKS = 100_000

_Weights = dict[str, Tensor]


def is_deepspeed_checkpoint(path: Path) -> bool:
    """Return whether this is a folder of tags, a tag's folder, or a file in one."""
    if not path.is_dir():
        return path.is_file() and bool(_STATES.fullmatch(path.name))
    ours = (f"{depth}{CHECKPOINT_MANIFEST}" for depth in ("step-*/", "*/step-*/"))
    return _is_tag(path) or (bool(_tags_in(path)) and not any(any(path.glob(p)) for p in ours))


def files_of(path: Path) -> list[Path]:
    """Return the DeepSpeed files that reading this path may open."""
    tags = [path, *_tags_in(path)] if path.is_dir() else [path.parent]
    return [file for tag in tags for file in _states_in(tag)]


def read_deepspeed_checkpoint(path: Path) -> Mapping[str, Any]:
    """Return the module's whole state dict, with the fp32 master weights where there are any."""
    tag = _choose_tag(path) if path.is_dir() else path.parent
    try:
        return _read_tag(tag, named=None if path.is_dir() else path.name)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise MattekdError(
            f"The files in {tag} do not fit together as one DeepSpeed checkpoint."
        ) from error


def _states_in(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*_states.pt") if _STATES.fullmatch(file.name)]


def _is_tag(folder: Path) -> bool:
    return bool(_states_in(folder))


def _tags_in(folder: Path) -> list[Path]:
    return sorted({file.parent for file in folder.glob("*/*_states.pt") if _is_tag(file.parent)})


def _choose_tag(folder: Path) -> Path:
    if _is_tag(folder):
        return folder
    names = [tag.name for tag in _tags_in(folder)]
    if (folder / "latest").is_file():
        latest = (folder / "latest").read_text(errors="replace").strip()
        if latest not in names:
            raise MattekdError(
                f"{folder / 'latest'} names {latest!r:.80}, which is missing. "
                f"Name one of the folders {listing(names)}."
            )
        return folder / latest
    if len(names) > 1:
        raise MattekdError(f"{folder} holds several checkpoints: {listing(names)}. Name one.")
    return folder / names[0]


def _read_tag(tag: Path, named: str | None) -> Mapping[str, Any]:
    in_stage_3 = named != _WHOLE_MODEL and any(tag.glob(_RANKS_MODEL.format("*")))
    if in_stage_3 and not named and (tag / _WHOLE_MODEL).exists():
        raise MattekdError(
            f"{tag} was saved twice, once in ZeRO 3. Name the file of the run that you mean: "
            f"{_RANKS_MODEL.format(0)} for ZeRO 3, or {_WHOLE_MODEL}."
        )
    (model,) = _read_all(tag, [_RANKS_MODEL.format(0) if in_stage_3 else _WHOLE_MODEL])
    if "buffer_names" not in model:  # Only its name is DeepSpeed's.
        return model
    if model["module"] is None or model.get("mp_world_size", 1) > 1:
        raise MattekdError(f"{tag} is from a pipeline or tensor-parallel run, which is not read.")
    weights = dict(model["module"])
    ranks = range(min(model["dp_world_size"], _MOST_RANKS))
    # Not by the files that are there: a tag that is saved again keeps another precision's shards.
    dtypes = {value.dtype for name, value in weights.items() if name not in model["buffer_names"]}
    prefix = "bf16_" if torch.bfloat16 in dtypes else ""
    shards = [prefix + _RANKS_MASTERS.format(rank) for rank in ranks]
    if in_stage_3:
        others = _read_all(tag, [_RANKS_MODEL.format(rank) for rank in ranks[1:]])
        weights |= _frozen_of_stage_3([model, *others])
        if model["param_shapes"]:
            weights |= _masters_of_stage_3(model, _read_all(tag, shards))
    elif not model["param_shapes"]:
        weights |= _masters_of_stage_0(model, tag)
    elif named and not any((tag / shard).exists() for shard in shards):
        log.warning(
            "%s lacks %s, so the weights are read in the precision that they were trained in.",
            *(tag, listing(shards, limit=4)),
        )
    else:
        weights |= _masters_of_stages_1_and_2(model, _read_all(tag, shards))
    shared = model.get("shared_params") or {}
    weights |= {alias: weights[name] for alias, name in shared.items() if name in weights}
    # ZeRO 3 leaves an empty tensor for a parameter that was neither frozen nor trained.
    saved = {name: value.detach() for name, value in weights.items() if value.numel()}
    return {name: v.float() if v.is_floating_point() else v for name, v in saved.items()}


def _read_all(tag: Path, names: Sequence[str]) -> list[Any]:
    if missing := [name for name in names if not (tag / name).is_file()]:
        raise MattekdError(f"{tag} lacks {listing(missing, limit=4)}.")
    return [read_tensor_file(tag / name, skip_objects=True) for name in names]


def _masters_of_stage_0(model: Mapping[str, Any], tag: Path) -> _Weights:
    """Name each master after the next parameter that it rounds to, since DeepSpeed names none."""
    optimizer = model["optimizer"] or {}
    is_flat = "fp32_groups_flat" in optimizer  # With FusedAdam, each group is one vector.
    groups = [optimizer["fp32_groups_flat"]] if is_flat else optimizer.get("fp32_groups", [])
    buffers = set(model["buffer_names"])
    waiting = [(name, value) for name, value in model["module"].items() if name not in buffers]
    masters = {}
    for master in (master for group in groups for master in group):
        rest = master.detach().flatten()
        while rest.numel():
            fitting = (
                index
                for index, (_, value) in enumerate(waiting)
                if (is_flat or value.shape == master.shape) and _begins_with(rest, value)
            )
            if (found := next(fitting, None)) is None:
                log.warning("%s: the masters do not fit the 16-bit weights, which are read.", tag)
                return {}
            name, value = waiting[found]
            masters[name], rest = rest[: value.numel()].view(value.shape), rest[value.numel() :]
            waiting = waiting[found + 1 :] + waiting[:found]
    return masters


def _begins_with(master: Tensor, rounded: Tensor) -> bool:
    return torch.equal(master[: rounded.numel()].to(rounded.dtype), rounded.flatten())


def _masters_of_stages_1_and_2(model: Mapping[str, Any], shards: Sequence[Any]) -> _Weights:
    """Each group is one vector, of which each rank holds a stretch."""
    states, masters = [shard["optimizer_state_dict"] for shard in shards], {}
    for index, shapes in enumerate(model["param_shapes"]):
        rest = torch.cat([state["single_partition_of_fp32_groups"][index] for state in states])
        paddings = states[0].get("param_alignment_paddings")
        gaps = paddings[index] if paddings else [0] * len(shapes)
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            size = math.prod(shape)
            masters[name], rest = rest[:size].view(shape), rest[size + gap :]
    return masters


def _masters_of_stage_3(model: Mapping[str, Any], shards: Sequence[Any]) -> _Weights:
    """Each rank holds an equal piece of every parameter, one after the other."""
    shapes = {name: shape for group in model["param_shapes"] for name, shape in group.items()}
    sizes = [math.ceil(math.prod(shape) / len(shards)) for shape in shapes.values()]
    flats = (torch.cat(shard["optimizer_state_dict"]["fp32_flat_groups"]) for shard in shards)
    pieces = zip(*(flat.split(sizes) for flat in flats), strict=True)
    return {name: _joined(own, shapes[name]) for name, own in zip(shapes, pieces, strict=True)}


def _frozen_of_stage_3(models: Sequence[Mapping[str, Any]]) -> _Weights:
    return {
        name: _joined((model["frozen_param_fragments"][name] for model in models), shape)
        for name, shape in (models[0].get("frozen_param_shapes") or {}).items()
    }


def _joined(pieces: Iterable[Tensor], shape: Sequence[int]) -> Tensor:
    """Join pieces, the last of which may be padded."""
    return torch.cat([piece.flatten() for piece in pieces])[: math.prod(shape)].view(shape)
