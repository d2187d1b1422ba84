"""`mattekd.train`: training from Python."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mattekd.config.flags import settings_from
from mattekd.config.settings import TYPES
from mattekd.errors import MattekdError, suggestion
from mattekd.training.distributed.launch import find_launchers, read_launch
from mattekd.training.result import Callback, TrainingResult

_Path = str | os.PathLike[str]
_Paths = _Path | Sequence[_Path] | None


def train(
    config: _Paths = None,
    *,
    callback: Callback | None = None,
    stages: _Paths = None,
    plugin: _Paths = None,
    **settings: Any,
) -> TrainingResult:
    """Train or distil a network in this process, as `mattekd train` does.

    Args:
        config: A recipe, or several, of which a later one wins.
        callback: Called on rank 0 with a step and the values logged at it. If it returns True,
            the run saves and stops. If it raises, the run saves and the exception is passed on.
        stages: Recipes, or a folder of them, to run in order.
        plugin: A Python file, or several, to run first.
        **settings: Any flag, with underscores for dashes. These win over the recipes.

    Raises:
        MattekdError: The run could not start, or failed.
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
    """
    started = time.time()
    for name in settings:
        if name not in TYPES:
            known = [*TYPES, "config", "callback", "stages", "plugin"]
            raise MattekdError(f"'{name}' is not a setting.{suggestion(name, known)}")
    if callback is not None and not callable(callback):
        raise MattekdError(f"callback must be a function of (step, values), not {callback!r:.80}.")
    given = {name: _plain(value) for name, value in settings.items()}
    given["config"] = _paths(config, "config")
    if stage_files := _paths(stages, "stages"):
        given["stages"] = stage_files
    parsed, plugins = settings_from(given), _paths(plugin, "plugin")
    launch = read_launch(next(iter(parsed.values())))

    # Imported late, so that a wrong setting is answered before torch has loaded.
    from mattekd.training.api.process_state import borrowed_process
    from mattekd.training.session import Session

    launchers = find_launchers()
    with borrowed_process(launch.rank):
        return Session(parsed, launch, launchers, started, in_process=True).run(plugins, callback)


def _plain(value: Any) -> Any:
    """Give paths as text, which the settings that take a path or a name expect."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _paths(given: _Paths, argument: str) -> list[str]:
    plain = [] if given is None else _plain(given)
    paths = plain if isinstance(plain, list) else [plain]
    if not all(isinstance(path, str) for path in paths):
        raise MattekdError(
            f"{argument} takes a path or a list of paths, not {given!r:.80}. "
            "Give a dict of settings as **settings."
        )
    return paths
