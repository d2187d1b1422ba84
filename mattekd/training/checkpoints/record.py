"""What a run is made from, and what becomes of a run that is carried on from something else."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mattekd.config.sections.engine import EngineSettings
from mattekd.config.sections.output import OutputSettings
from mattekd.config.sections.paths import PathSettings
from mattekd.config.sections.run import RunSettings
from mattekd.config.settings import Settings, as_stored_today, flag
from mattekd.config.terms import TermSpec
from mattekd.distill.terms.base import TERMS
from mattekd.errors import MattekdError, blaming
from mattekd.model.parts import Tappable
from mattekd.paths import user_path
from mattekd.registry import PLUGINS, code_of
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.digests import digest_of_file, digest_of_text, digest_of_weights
from mattekd.storage.weights import TEACHER, read_weights
from mattekd.training.checkpoints.state import START, Input, RunState
from mattekd.training.setup.networks import backbone_start
from mattekd.training.tasks import task_of
from mattekd.training.teachers import DEFAULT_TERMS, TeacherSource, checksum_of_terms, terms_of

log = logging.getLogger(__name__)

DATA = "the checksum of set "
"""How the keys of the sets' contents begin in a run's `layout`."""
_STARTS = {"checkpoint": START, "backbone_weights": "the backbone's first weights"}
_OPTIONS = ("Adam's options", "the JSON's scheduler")
_SECTIONS = (EngineSettings, OutputSettings, PathSettings, RunSettings)
_FREE = {field.name for section in _SECTIONS for field in fields(section)} - {"seed", "epoch_start"}
_FREE |= {"num_workers", "max_unreadable_share", "sync_bn", "activation_checkpointing"}
_FREE |= {"prefix", "unlabeled", "labels", "codebook", "schedule_minutes"}
_FREE |= {"teacher_checkpoint", "foundation_teacher", "extra_teachers"}
"""They say how, how long or from which path a run trains. A finished one is the same result."""


def made_from(
    settings: Settings,
    sources: Mapping[str, TeacherSource],
    teachers: Mapping[str, Tappable],
    resumed: Checkpoint | None,
) -> dict[str, Input]:
    """Return what the settings name only by a path or not at all, by its content."""
    inputs = {
        f"{TEACHER} '{name}'": Input(
            checksum=digest_of_text(digest_of_weights(teachers[name].state_dict()), *each.files()),
            source=str(each.location or "published"),
        )
        for name, each in sources.items()
    }
    if not task_of(settings).has_network:
        return inputs
    if PLUGINS:
        checksum = digest_of_text(*sorted(map(code_of, PLUGINS.values())))
        inputs["the code of --plugin"] = Input(checksum=checksum, source=", ".join(PLUGINS))
    terms = terms_of(settings, teachers, resumed) if settings.distill else []
    return inputs | dict(_terms(settings, terms)) | dict(_starts(settings, resumed is not None))


def _terms(settings: Settings, terms: list[TermSpec]) -> Iterator[tuple[str, Input]]:
    if terms and settings.distill_terms is None:
        yield DEFAULT_TERMS, Input(checksum=checksum_of_terms(terms), source="")
    for term in terms:
        name = term.options.get("file", getattr(TERMS.get(term.kind), "file", None))
        if isinstance(name, str) and (file := user_path(name)).is_file():
            yield (
                f"the file of term '{term.name}'",
                Input(checksum=digest_of_file(file), source=name),
            )


def _starts(settings: Settings, resuming: bool) -> Iterator[tuple[str, Input]]:
    """A resumed run needs its starting weights no more, so only those still named are read."""
    own = settings.checkpoint_dir.resolve()
    given = {"checkpoint": settings.checkpoint, "backbone_weights": backbone_start(settings)}
    for name, start in given.items():
        if resuming and getattr(settings, name) is None:
            continue
        if not isinstance(start, Path):
            yield _STARTS[name], Input(checksum=str(start), source=str(start))
        elif start.exists() and not (resuming and own in (start.resolve(), start.resolve().parent)):
            with blaming(f"{flag(name)}: "):
                checksum = (
                    digest_of_file(start)
                    if start.is_file()
                    else digest_of_weights(read_weights(start))
                )
            yield _STARTS[name], Input(checksum=checksum, source=str(start))


def carried_on(before: RunState, now: RunState, settings: Settings, place: Path) -> RunState:
    """Return the state to go on from, or refuse. `now` is the state that a new run would have.

    A run that has ended keeps its record, since nothing will be made from the new one.
    """
    if before.has_ended(settings):
        check_finished(before, now, settings, place)
        return replace(before, layout=now.layout | before.layout, held_out=now.held_out)
    changes, unasked = _differences(before, now)
    if unasked and not settings.accept_changes:
        raise MattekdError(
            f"Since {place} was saved, {unasked[0]}. Choose another --checkpoint-dir to start "
            "anew, or carry on with --accept-changes."
        )
    said = [*unasked, *changes.values()]
    for change in said:
        log.warning("Changed since the checkpoint: %s.", change)
    starts = {name: each for name, each in before.made_from.items() if name in _STARTS.values()}
    return replace(
        before,
        settings=now.settings | {name: before.settings.get(name) for name in _STARTS},
        layout=now.layout,
        made_from=before.made_from | now.made_from | starts,
        held_out=now.held_out,
        changes=[*before.changes, *((before.progress.step, change) for change in said)],
    )


def check_finished(before: RunState, now: RunState, settings: Settings, place: Path) -> None:
    """Refuse to pass a finished run off as one that is made from something else."""
    (changes, differences), task = _differences(before, now), task_of(settings)
    shaping = task.shaping_settings or (*now.settings.keys() - _FREE, *_OPTIONS)
    differences += [said for name, said in changes.items() if name in shaping]
    differences += [said for name, said in changes.items() if name.startswith(DATA)]
    if differences and not settings.accept_changes:
        raise MattekdError(
            f"{place} is from a finished run, and since then {differences[0]}. "
            f"{task.how_to_start_anew}, or keep it with --accept-changes."
        )


def _differences(before: RunState, now: RunState) -> tuple[dict[str, str], list[str]]:
    """Return by name what a resumed run takes over, and then what the command may not mean."""
    changes = _changed_settings(before, now) | _changed_layout(before, now)
    return changes, _changed_inputs(before, now) + _lost_sets(before, now, changes)


def _changed_settings(before: RunState, now: RunState) -> dict[str, str]:
    defaults = Settings(crop_shapes="published").as_json()  # For settings newer than `before`.
    stored: dict[str, Any] = defaults | before.settings
    return {
        name: f"{flag(name)} was {old}, and is {value}"
        for name, value in now.settings.items()
        if name not in ("resume", "accept_changes", *_STARTS)
        and (old := as_stored_today(name, stored[name])) != value
        and not (name == "prefix" and value is None)
    }


def _changed_layout(before: RunState, now: RunState) -> dict[str, str]:
    changed = {
        name: f"{name.replace('Adam', 'the optimizer')} was {old}, and is {value}"
        for name, value in now.layout.items()
        if (old := before.layout.get(name, value)) != value
    }
    return changed | {
        name: f"the files of set {name.removeprefix(DATA)} have changed"
        for name in changed
        if name.startswith(DATA)
    }


def _changed_inputs(before: RunState, now: RunState) -> list[str]:
    return [
        f"{name} has changed" + (f" ({each['source']})" if each["source"] else "")
        for name, each in now.made_from.items()
        if before.made_from.get(name, each)["checksum"] != each["checksum"]
    ]


def _lost_sets(before: RunState, now: RunState, changes: Mapping[str, str]) -> list[str]:
    """A set that is not found is left out, so a disk that is not mounted would go unnoticed."""
    if changes.keys() & {"passes", "train_hr", "unlabeled"}:
        return []
    lost = (name for name in before.layout if name.startswith(DATA) and name not in now.layout)
    return [f"set {name.removeprefix(DATA)} is no longer found" for name in lost]
