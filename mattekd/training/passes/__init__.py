"""The passes that train a network, and the order in which an iteration runs them."""

import logging
from collections.abc import Mapping, Sequence

from mattekd.config.settings import Settings
from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.sets.labelled import HeldOutFootage
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sources.split import Split
from mattekd.errors import MattekdError
from mattekd.model.parts import Call, Mode
from mattekd.training.passes.base import Pass, ScoredPass, Slots
from mattekd.training.passes.matting import MattingPass
from mattekd.training.passes.segmentation import SegmentationPass
from mattekd.training.passes.sets import SetFinder, Sets
from mattekd.training.passes.unlabeled import FootagePass, StoredLabelPass

log = logging.getLogger(__name__)

Families = Sequence[type[Pass]]
NETWORK_FAMILIES: Families = (MattingPass, FootagePass, SegmentationPass)


def open_sets(
    settings: Settings,
    families: Families = NETWORK_FAMILIES,
    split: Split | None = None,
    errors: list[str] | None = None,
) -> Sets:
    """Return the sets of the run's passes by their names, and `valid` if there is one.

    `split` holds what earlier runs held out, and gains what this one does. With `errors`, a
    family's error is added to those, and does not hide the other families.
    """
    finder, sets = SetFinder(settings, split or Split()), Sets()
    for family in families:
        try:
            if settings.wants(family.family):
                sets |= family.open_sets(finder, sets)
        except MattekdError as error:
            if errors is None:
                raise
            errors.append(str(error))
    if errors:
        return sets
    if not sets:
        raise MattekdError(f"There is no data for --passes in {settings.prefix}.")
    if settings.train_hr and "hr" not in sets:
        log.warning("--train-hr is not used: it runs only beside the matting pass on true mattes.")
    if settings.auxiliary_weights and not {"seg_video", "seg_image"} & sets.keys():
        log.warning("--auxiliary-weights is not used: there is no segmentation pass.")
    return sets


def iteration_of(
    settings: Settings, batch_size: int, sets: Sets, families: Families = NETWORK_FAMILIES
) -> Slots:
    """Return the slots of the passes that have a set."""
    slots = []
    for family in families:
        for slot in family.slots(settings, batch_size, sets):
            if present := [each for each in slot if each.name in sets]:
                slots.append(present)
    # The first pass counts the epoch, so it cannot take turns.
    return [*([each] for each in slots[0]), *slots[1:]]


def validation_pass(settings: Settings, sets: Mapping[str, SampleSet]) -> ScoredPass:
    if isinstance(held_out := sets["valid"], HeldOutFootage):
        ratio = min((settings.frame_size or held_out.size) / held_out.size, 1)
        return StoredLabelPass("valid", 1, settings.seq_length_lr, Call.matting(ratio))
    if not isinstance(sets["valid"], MattingSet):
        return SegmentationPass("valid", 1, 1, Call(Mode.SEGMENTATION))
    if "hr" in sets:
        return MattingPass(
            "valid", 1, settings.seq_length_hr, Call.matting(settings.downsample_ratio)
        )
    return MattingPass("valid", 1, settings.seq_length_lr, Call.matting(settings.low_ratio))
