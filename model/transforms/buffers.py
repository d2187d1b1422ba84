"""A network's buffers, which `forward` may write, resize or rebind. They stay in fp32."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

Place = tuple[nn.Module, str]


def buffers_of(layers: Iterable[nn.Module]) -> dict[Place, Tensor]:
    return {(x, name): b for x in layers for name, b in x._buffers.items() if b is not None}


class Buffers:
    """A network's buffers, with a copy to go back to."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = [layer for layer in network.modules() if layer._buffers]

    def remember(self) -> None:
        self._kept = _joined(buffers_of(self._layers))

    def roll_back(self) -> None:
        """Undo a skipped step in BatchNorm, and wherever else it has left what is not finite.

        The rest stays, since a layer that initialises itself may not do so again.
        """
        for shapes, flat in self._kept:
            for (layer, name), kept in _split(shapes, flat).items():
                buffer = layer.get_buffer(name)
                if isinstance(layer, _BatchNorm) or not buffer.isfinite().all():
                    buffer.data = kept.clone()

    def finite_everywhere(self) -> bool:
        """Return whether BatchNorm's statistics are. A collective."""
        own = buffers_of(self._layers).items()
        moments = [buffer for (_, name), buffer in own if name in ("running_mean", "running_var")]
        if not moments:
            return True
        total = torch.cat([each.flatten() for each in moments]).sum()
        dist.all_reduce(total)
        return bool(total.isfinite())

    @torch.no_grad()
    def take_from_first_rank(self) -> None:
        """Make all ranks agree with the one whose buffers are saved."""
        own = buffers_of(self._layers)
        saved = {(x, n): b for (x, n), b in own.items() if n not in x._non_persistent_buffers_set}
        for shapes, flat in _joined(saved):
            dist.broadcast(flat.view(torch.uint8), src=0)
            torch._foreach_copy_([own[place] for place in shapes], [*_split(shapes, flat).values()])


def _joined(buffers: dict[Place, Tensor]) -> list[tuple[dict[Place, torch.Size], Tensor]]:
    """Copy the buffers with one kernel for each dtype."""
    alike: dict[torch.dtype, dict[Place, torch.Size]] = defaultdict(dict)
    for place, buffer in buffers.items():
        alike[buffer.dtype][place] = buffer.shape
    return [(same, torch.cat([buffers[p].flatten() for p in same])) for same in alike.values()]


def _split(shapes: dict[Place, torch.Size], flat: Tensor) -> dict[Place, Tensor]:
    pieces = zip(shapes.items(), flat.split([s.numel() for s in shapes.values()]), strict=True)
    return {place: piece.view(shape) for (place, shape), piece in pieces}


def mix_precisions(network: nn.Module, precision: str) -> None:
    """Let the layers that have fp32 buffers work beside 16-bit weights, and return 16 bits.

    In 16 bits a running mean would stall, so the buffers are not cast as `Module.half` would.
    """
    half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    buffers = buffers_of(network.modules())
    layer: Any
    for layer in {x for (x, _), buffer in buffers.items() if buffer.is_floating_point()}:
        if half and type(layer).forward is not _BatchNorm.forward:
            layer.forward = partial(_mixed, half, layer.forward)
            for key, hook in layer._forward_pre_hooks.items():  # Such as `spectral_norm`.
                layer._forward_pre_hooks[key] = partial(_mixed, half, hook)


def _mixed(half: torch.dtype, function: Callable, *args: Any, **kwargs: Any) -> Any:
    with _Promoting(half):
        result = function(*args, **kwargs)
    return tree_map_only(Tensor, lambda x: x.to(half) if x.dtype == torch.float32 else x, result)


class _Promoting(TorchFunctionMode):
    """Runs an operation on both precisions in fp32, as torch does only with elementwise ones."""

    def __init__(self, half: torch.dtype) -> None:
        self._half = half

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        halves = [x for x in tensors if x.dtype == self._half]
        if not halves or all(x.dtype != torch.float32 for x in tensors):
            return func(*args, **kwargs)
        weighted = any(isinstance(x, nn.Parameter) for x in halves)
        written = kwargs.get("out", args[0] if name.endswith("_") else None)
        if written is halves[0] or ("batch_norm" in name and not weighted):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, self._promoted, (args, kwargs))
        result = func(*args, **kwargs)
        # Otherwise all that follows a normalised input would run in fp32.
        back = weighted and written is None and getattr(result, "dtype", None) == torch.float32
        return result.to(self._half) if back else result

    def _promoted(self, x: Tensor) -> Tensor:
        return x.float() if x.dtype == self._half else x
