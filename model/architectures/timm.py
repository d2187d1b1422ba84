"""The convolutional backbones of timm (Wightman, 2019), as `timm/NAME`."""

import re
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mattekd.errors import BadValueError, MattekdError, first_line, require, suggestion
from mattekd.model.architectures.base import Architecture, Backbone
from mattekd.model.blocks.ops import halve, normalize
from mattekd.storage.weights import read_weights

_STRIDES = (2, 4, 8, 16)


class TimmBackbone(Backbone):
    """The deepest feature at each stride. With none at stride 2, the halved picture stands in."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        try:
            try:
                self._options: dict[str, Any] = {"output_stride": 16}
                strides = self._create().feature_info.reduction()
            except (AssertionError, TypeError):  # It cannot dilate, so it loses its last stage.
                self._options = {}
                strides = self._create().feature_info.reduction()
        except Exception as error:  # Each of timm's families raises its own.
            raise BadValueError(
                f"timm/{name} gives no feature maps: {first_line(error)}"
            ) from error
        deepest = {stride: index for index, stride in enumerate(strides) if stride in _STRIDES}
        if not deepest.keys() >= set(_STRIDES[1:]):
            raise BadValueError(
                f"timm/{name} has features at strides {strides}. The decoder needs 4, 8 and 16."
            )
        self._options["out_indices"] = tuple(deepest.values())
        self.body = self._create()
        for module in self.body.modules():
            if isinstance(module, nn.AvgPool2d) and module.padding not in (0, (0, 0)):
                module.register_forward_pre_hook(_channels_first)
        self._statistics = self.body.pretrained_cfg["mean"], self.body.pretrained_cfg["std"]
        if self.body.pretrained_cfg.get("fixed_input_size"):
            raise BadValueError(f"timm/{name} takes pictures of one size only.")

    def forward(self, image: Tensor) -> list[Tensor]:
        x = normalize(image, *self._statistics)
        features = list(self.body(x))
        return features if len(features) == len(_STRIDES) else [halve(x), *features]

    def load_pretrained(self, variant: str, file: str | PathLike[str] | None) -> None:
        source = {} if file is None else {"state_dict": read_weights(Path(file))}
        try:
            trained = self._create(pretrained=True, pretrained_cfg_overlay=source)
        except Exception as error:  # No such weights, no network, or a file that does not fit.
            raise MattekdError(
                f"Cannot load {file or 'the published weights'} into {variant}: {first_line(error)}"
            ) from error
        self.body.load_state_dict(trained.state_dict())

    def _create(self, **more: Any) -> Any:
        timm = require("timm", "timm")
        return timm.create_model(self._name, features_only=True, **self._options, **more)


def _channels_first(_pool: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """On CUDA, torch 2.11 gives wrong gradients for padded pooling of a channels-last input."""
    return inputs[0].contiguous()


def timm_architecture(name: str) -> Architecture:
    timm = require("timm", "timm")
    # The name may come from a weights file, and timm would follow `hf-hub:` or `local-dir:` in it.
    if not (re.fullmatch(r"[\w.-]+", name) and timm.is_model(name)):
        nearest = suggestion(name.partition(".")[0], timm.list_models())
        raise BadValueError(f"timm has no model '{name}'.{nearest}")
    return Architecture(
        partial(TimmBackbone, name),
        download=lambda: TimmBackbone(name).load_pretrained(f"timm/{name}", None),
    )
