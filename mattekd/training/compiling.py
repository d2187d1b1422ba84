"""--compile: torch's compiler for the student with its terms, and for the teachers."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from mattekd.config.ds_config import EngineConfig
from mattekd.errors import MattekdError, first_line

P = ParamSpec("P")
R = TypeVar("R")

SECONDS_TO_COMPILE = 3600
"""Added to --distributed-timeout, since a rank that compiles looks like one that hangs."""
_MOST_GRAPHS = 1024
"""Each pass has up to 16 shapes, with carried states and without. torch's own limit is 8."""


def check_can_compile(*configs: EngineConfig) -> None:
    if any(config.zero_stage == 3 for config in configs):
        raise MattekdError(
            "--compile cannot follow ZeRO 3, which fetches each layer's weights as it runs. "
            "Use a stage from 0 to 2."
        )


def compiled(function: Callable[P, R], what: str) -> Callable[P, R]:
    """One graph for each shape. A break in it is an error, and not a silent loss of speed."""
    graph = torch.compile(function, fullgraph=True, dynamic=False)
    limits = {"recompile_limit": _MOST_GRAPHS, "accumulated_recompile_limit": _MOST_GRAPHS}

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with torch._dynamo.config.patch(limits):
                return graph(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise MattekdError(
                f"torch cannot compile {what}: {first_line(error)}. Leave out --compile, or set "
                "TORCH_LOGS=graph_breaks to see where it stops."
            ) from error

    return run
