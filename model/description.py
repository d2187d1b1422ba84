"""What a weights file says of its network: JSON, kept as a tensor of bytes among the weights.

So it goes wherever a state dict goes, and reading it runs no code. See docs/checkpoints.md.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mattekd.errors import BadValueError, MattekdError
from mattekd.model.architectures import ARCHITECTURES

KEY = "description"
_VERSION = 2
"""2 has `quantize`. A network that is not rounded gets 1, which older releases read."""


class Description(NamedTuple):
    variant: str
    widths: dict[str, int]
    frame_size: int | None = None
    quantize: dict[str, str] | None = None

    def encode(self) -> Tensor:
        size = self.frame_size
        if size is not None and (type(size) is not int or size < 16):
            raise BadValueError(f"A frame size is a whole number of at least 16, not {size!r}.")
        fields = {k: v for k, v in self._asdict().items() if v or k != "quantize"}
        text = json.dumps({"version": _VERSION if self.quantize else 1, **fields})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    @classmethod
    def decode(cls, encoded: Tensor) -> "Description":
        try:
            stored = json.loads(bytes(encoded.to(torch.uint8).tolist()))
            if stored["version"] > _VERSION:
                raise MattekdError(
                    f"The network's description has version {stored['version']}, and this release "
                    f"reads up to {_VERSION}. Upgrade mattekd."
                )
            variant, widths = str(stored["variant"]), dict(stored["widths"])
            schemes = {pattern: str(x) for pattern, x in stored.get("quantize", {}).items()}
            return cls(variant, widths, stored["frame_size"], schemes or None)
        except (AttributeError, ValueError, KeyError, TypeError) as error:
            raise MattekdError("The network's description is damaged.") from error


def description_of(weights: Mapping[str, Tensor]) -> Description | None:
    """Read a state dict's description, or recognise a published variant by its keys and shapes."""
    if KEY in weights:
        return Description.decode(weights[KEY])
    bits = tuple(weights["bits"].flatten().tolist()) if "bits" in weights else None
    for variant, architecture in ARCHITECTURES.items():
        if architecture.published_key in weights and architecture.bits == bits:
            layers = architecture.width_layers.items()
            found = {name: weights.get(f"{path}.weight") for name, path in layers}
            widths = {name: len(x) for name, x in found.items() if x is not None and x.ndim}
            return Description(variant, dict(widths.items() - architecture.all_widths({}).items()))
    return None
