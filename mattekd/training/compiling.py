"""--compile: torch's compiler for the student, the terms and the teachers."""

from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import torch

from mattekd.config.ds_config import EngineConfig
from mattekd.distill import Distiller
from mattekd.distill.teachers.opaque import OpaqueTeacher
from mattekd.errors import MattekdError, first_line
from mattekd.model.parts import Tappable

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


def compile_networks(
    student: Tappable, teachers: Mapping[str, Tappable], distiller: Distiller
) -> None:
    """Replace the methods of these instances, so that the step calls them as it always does."""
    distiller.keep_hooks()  # Of all passes at once: a later hook would outdate the graphs.
    methods = [(student, "run", "the student"), (distiller, "forward", "the terms")]
    for name, network in teachers.items():
        if not isinstance(network, OpaqueTeacher):
            methods.append((network, "run", f"the teacher '{name}'"))
    for module, method, what in methods:
        setattr(module, method, compiled(getattr(module, method), what))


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
