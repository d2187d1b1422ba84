"""A run's distillation pairs, and the passes in which each takes part."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.config.terms import TermSpec
from mattekd.distill.pairs import Link, find_links, layers_to_pair
from mattekd.distill.survey import TappedNetwork
from mattekd.errors import MattekdError
from mattekd.model.parts import PARTS, Tappable
from mattekd.training.passes import Pass

log = logging.getLogger(__name__)


def links_with_passes(
    specs: Sequence[TermSpec],
    student: Tappable,
    teachers: Mapping[str, Tappable],
    passes: Sequence[Pass],
    kept: Mapping[str, Tensor],
    settings: Settings,
) -> dict[Link, list[str]]:
    """`kept` has, by tap, the channels that the student has inherited of the first teacher's."""
    ours, found = TappedNetwork(student), dict[Link, list[str]]()
    theirs = {name: TappedNetwork(network) for name, network in teachers.items()}
    are_defaults = settings.distill_terms is None
    for spec in specs:
        sides = ours, theirs[spec.teacher or next(iter(theirs))]
        if are_defaults and "convolutions" in spec.taps and not all(map(layers_to_pair, sides)):
            continue  # The mattes still teach.
        count = len(found)
        for link in find_links(spec, ours, theirs):
            pair, from_parent = link.pair, link.teacher == next(iter(teachers))
            if from_parent and pair.student == pair.teacher and not (pair.aligned or spec.adapter):
                link = replace(link, kept=kept.get(pair.student))
            teacher = teachers[link.teacher]
            if settings.teacher_size and teacher.modes_of(pair.teacher) == PARTS["refiner"]:
                if "convolutions" in spec.taps:
                    continue
                raise MattekdError(
                    f"Distillation term '{spec.name}': with --teacher-size, the teacher's "
                    f"{pair.teacher} does not always run."
                )
            if names := [each.name for each in passes if _applies(link, each, student, teacher)]:
                found[link] = sorted(names)
        if len(found) == count:
            log.warning("Distillation term '%s' applies to none of the passes.", spec.name)
    if not found:
        raise MattekdError("No tap of the student pairs with one of a teacher in any pass.")
    return found


def _applies(link: Link, current: Pass, student: Tappable, teacher: Tappable) -> bool:
    wanted = link.spec.passes is None or current.name in link.spec.passes
    trained = current.call.mode in student.modes_of(link.pair.student)
    if not (wanted and trained and current.frames >= link.term.least_frames):
        return False
    if current.call.mode not in teacher.modes_of(link.pair.teacher):
        raise MattekdError(
            f"Distillation term '{link.spec.name}': the teacher's {link.pair.teacher} does not run "
            f"in the {current.name} pass. Leave that pass out of the term's `passes`."
        )
    return True
