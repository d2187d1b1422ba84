"""Finding the sets that a run's settings call for, and saying what is missing."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mattekd.config.sections.data import DEFAULT_PREFIX
from mattekd.config.settings import Settings, flag
from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sets.segmentation import (
    MaskedStills,
    MaskFolder,
    StillSegmentationSet,
    VideoSegmentationSet,
)
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.dataset.sources.annotations import Coco, VideoInstances
from mattekd.dataset.sources.foregrounds import Foregrounds, find_splits
from mattekd.dataset.sources.layouts import subfolder
from mattekd.dataset.sources.pieces import apart_from, hold_out_footage
from mattekd.dataset.sources.split import Split
from mattekd.dataset.unreadable import readable_in
from mattekd.errors import MattekdError, blaming
from mattekd.media.footage import Footage
from mattekd.media.index import Clips
from mattekd.storage.checkpoint import checkpoints_in, read_manifest
from mattekd.storage.runs import RUN_FILE, read_record

log = logging.getLogger(__name__)

LAYOUT = {
    "videomatte_dir": "VideoMatte240K_JPEG_SD",
    "videomatte_hd_dir": "VideoMatte240K_JPEG_HD",
    "imagematte_dir": "ImageMatte",
    "background_images_dir": "Backgrounds",
    "background_videos_dir": "BackgroundVideos",
    "coco_images_dir": "coco/train2017",
    "coco_panoptic_dir": "coco/annotations/panoptic_train2017",
    "coco_annotations": "coco/annotations/panoptic_train2017.json",
    "supervisely_dir": "SuperviselyPersonDataset",
    "segmentation_dir": "Segmentation",
    "youtubevis_frames_dir": "YouTubeVIS/train/JPEGImages",
    "youtubevis_annotations": "YouTubeVIS/train/instances.json",
}
_OTHER_PLACES = {
    "coco_annotations": "coco/annotations/instances_train2017.json",
    "coco_panoptic_dir": "coco/panoptic_train2017",  # RobustVideoMatting's.
}
_FEW_BACKGROUNDS = 20

Sets = dict[str, SampleSet]


def paths_of(settings: Settings) -> dict[str, Path]:
    """Return the places that the settings name, by a set's own flag or by --prefix."""
    given = {name: path for name in LAYOUT if (path := getattr(settings, name))}
    for name, path in given.items():
        if not path.exists():
            raise MattekdError(f"{flag(name)}: {path} does not exist.")
    if (prefix := settings.prefix) is None:
        return given
    if not prefix.is_dir() and not ((given or settings.unlabeled) and prefix == DEFAULT_PREFIX):
        raise MattekdError(f"--prefix: {prefix} is not a folder.")
    usual = {name: prefix / path for name, path in LAYOUT.items()}
    for name, path in _OTHER_PLACES.items():
        if not usual[name].exists() and (prefix / path).exists():
            usual[name] = prefix / path
    return usual | given


def split_of(state: Mapping[str, Any]) -> Split:
    """Return the split that a checkpoint's state records."""
    if (record := state.get("held_out")) is not None:
        return Split(deepcopy(record))
    stored = state.get("settings", {})
    used_all = bool(stored.get("unlabeled") and not stored.get("labels"))
    return Split(by_position=True, used_all_footage=used_all)


def split_behind(start: Path | str | None) -> Split:
    """Return the split of the run that these weights, or this folder, belong to, or a new one."""
    if isinstance(start, Path):
        for folder in (start, *checkpoints_in(start if start.is_dir() else start.parent)[::-1]):
            with suppress(OSError, ValueError, KeyError):
                return split_of(read_manifest(folder)["state"])
        if result := read_record((start if start.is_dir() else start.parent) / RUN_FILE):
            return split_of(result.state)
    return Split()


class SetFinder:
    """Lists each folder once."""

    def __init__(self, settings: Settings, split: Split) -> None:
        self.settings, self.split, self.paths = settings, split, paths_of(settings)
        self._splits = cache(self._find_splits)
        self._background_kinds = cache(self._find_background_kinds)

    def existing(self, name: str) -> Path | None:
        return path if (path := self.paths.get(name)) and path.exists() else None

    def matting(self) -> Sets:
        settings, sets = self.settings, Sets(lr=self.matting_set())
        if settings.train_hr:
            if settings.dataset == "videomatte" and not self.existing("videomatte_hd_dir"):
                log.warning(
                    "%s is missing, so --train-hr enlarges the SD clips, and the refiner sees no "
                    "fine detail.",
                    self._place("videomatte_hd_dir"),
                )
            sets["hr"] = self.matting_set(hr=True)
        return sets

    def matting_set(
        self, hr: bool = False, frames: int | None = None, with_mistakes: bool = False
    ) -> MattingSet:
        dataset = self.settings.dataset
        if self._folder(hr=False) is None:
            other = "imagematte" if dataset == "videomatte" else "videomatte"
            hint = f", or use --dataset {other}" if self.existing(f"{other}_dir") else ""
            raise MattekdError(
                f"--dataset {dataset} needs {self.paths[f'{dataset}_dir']}, with "
                f"train/fgr and train/pha inside. Set --prefix or --{dataset}-dir{hint}."
            )
        people, (size, usual) = self._splits(self._folder(hr))[0], self._shape(hr)
        scenes, frames = self._backgrounds if people.clean else [], frames or usual
        return MattingSet(
            people, scenes, training=True, size=size, frames=frames, with_mistakes=with_mistakes
        )

    def validation(self, refined: bool) -> Sets:
        folder, (size, frames) = self._folder(refined), self._shape(refined)
        if folder is None or (people := self._splits(folder)[1]) is None:
            log.warning(
                "There are no true mattes to validate on. A set needs a valid/, or five clips."
            )
            return {}
        scenes = self._scenes("valid") if people.clean else []
        if people.clean and not scenes:
            log.warning("There are no validation backgrounds, so it uses the training ones.")
            scenes = self._backgrounds
        return {"valid": MattingSet(people, scenes, training=False, size=size, frames=frames)}

    def unlabeled(self, labelled: bool) -> UnlabeledSet:
        settings = self.settings
        assert settings.unlabeled is not None
        with blaming("--unlabeled: "):
            footage = Footage(settings.unlabeled)
        held = hold_out_footage(footage, self.split, wanted=settings.labels is not None)
        if not labelled:
            return UnlabeledSet(footage, held, None, settings.resolution_lr, 1)
        scenes = apart_from(self._scenes("train"), footage, held)
        return UnlabeledSet(footage, held, scenes, settings.resolution_lr, settings.seq_length_lr)

    def segmentation(self, validated: bool) -> Sets:
        """With `validated`, a part is held out as `valid`: of the stills if there are any."""
        missing: list[str] = []
        # These passes have no refiner, so their samples are as small as the network's frames.
        size = max(round(self.settings.resolution_lr * self.settings.low_ratio), 64)
        frames = self.settings.seq_length_lr
        videos, (stills, own_valid) = self._videos(missing), self._stills(missing)
        parts = [self.split.divide("masks", s.images, validated and not own_valid) for s in stills]
        train, valid = ([(s, p[n]) for s, p in zip(stills, parts, strict=True)] for n in (0, 1))
        valid = [(source, np.arange(len(source.images))) for source in own_valid] or valid
        sets: Sets = {}
        if validated and any(used.size > 0 for _, used in valid):
            sets["valid"] = StillSegmentationSet(valid, size, training=False)
        if videos is not None:
            clips, held = self.split.divide("masks", videos.videos, validated and not sets)
            if validated and not sets and len(held):
                sets["valid"] = VideoSegmentationSet(videos, held, size, frames, training=False)
            sets["seg_video"] = VideoSegmentationSet(videos, clips, size, frames)
        if stills:
            sets["seg_image"] = StillSegmentationSet(train, size)
        if missing and self.settings.prefix and not (validated and sets):
            cost = (
                "The segmentation pass sees fewer real people and scenes."
                if sets
                else "There is no segmentation pass; without one RVM's person mIoU falls from "
                "61 to 38."
            )
            log.warning("Training without %s. %s", ", ".join(missing), cost)
        if self.settings.disable_validation:
            sets.pop("valid", None)
        elif validated and sets and "valid" not in sets:
            log.warning(
                "There are too few masks to hold any out, or an earlier run has trained on all, "
                "so there is no validation."
            )
        return sets

    def _place(self, name: str) -> Path | str:
        return self.paths.get(name) or flag(name)

    def _folder(self, hr: bool) -> Path | None:
        dataset, high = self.settings.dataset, self.existing("videomatte_hd_dir")
        return high if hr and dataset == "videomatte" and high else self.existing(f"{dataset}_dir")

    def _find_splits(self, folder: Path) -> tuple[Foregrounds, Foregrounds | None]:
        stills, low = self.settings.dataset == "imagematte", self._folder(hr=False)
        smaller = None if low in (None, folder) else self._splits(low)[0].colour
        return find_splits(
            folder, stills, self.split, not self.settings.disable_validation, smaller
        )

    def _shape(self, hr: bool) -> tuple[int, int]:
        """Return the side and the length of a matting sample."""
        if hr:
            return self.settings.resolution_hr, self.settings.seq_length_hr
        return self.settings.resolution_lr, self.settings.seq_length_lr

    def _scenes(self, split: str) -> list[Clips]:
        return [kind for kind in self._background_kinds(split) if len(kind)]

    def _find_background_kinds(self, split: str) -> tuple[Clips, Clips]:
        def listed(name: str, stills: bool) -> Clips:
            if (root := self.paths.get(name)) is None:
                return Clips(Path(flag(name)), [])
            is_all_training = split == "train" and root.is_dir() and not subfolder(root, "valid")
            folder = subfolder(root, split) or (root if is_all_training else None)
            return readable_in(folder, stills) if folder else Clips(root / split, [])

        return listed("background_images_dir", True), listed("background_videos_dir", False)

    @cached_property
    def _backgrounds(self) -> list[Clips]:
        stills, clips = self._background_kinds("train")
        if not (found := self._scenes("train")):
            raise MattekdError(
                f"There are no images in {stills.root} and no clips in {clips.root}. "
                "Training needs one kind of background."
            )
        if not len(clips):
            log.warning("No clips in %s: the network will never see a moving scene.", clips.root)
        elif not len(stills):
            log.warning("No images in %s: the backgrounds will be less varied.", stills.root)
        if (count := len(stills) + len(clips)) < _FEW_BACKGROUNDS:
            log.warning(
                "There are only %d backgrounds: the network may learn them by heart.", count
            )
        return found

    def _present(self, missing: list[str], title: str, *names: str) -> list[Path]:
        absent = [name for name in names if not self.existing(name)]
        if absent and any(getattr(self.settings, name) for name in names):
            raise MattekdError(
                f"{title} also needs {self.paths.get(absent[0], 'more')}. Set {flag(absent[0])}."
            )
        if absent:
            missing.append(f"{title} (no {self._place(absent[0])})")
        return [] if absent else [self.paths[name] for name in names]

    def _videos(self, missing: list[str]) -> VideoInstances | None:
        names = "youtubevis_frames_dir", "youtubevis_annotations"
        if not (found := self._present(missing, "YouTube-VIS", *names)):
            return None
        instances = VideoInstances(found[0], found[1], self.settings.segmentation_categories)
        if not len(instances.videos):
            missing.append(f"{found[1]} (no video of a wanted category)")
        return instances if len(instances.videos) else None

    def _stills(self, missing: list[str]) -> tuple[list[MaskedStills], list[MaskedStills]]:
        """Return the sources for training, and those that the user has set aside to validate."""
        settings, train, valid = self.settings, list[MaskedStills](), list[MaskedStills]()
        if found := self._present(missing, "COCO", "coco_images_dir", "coco_annotations"):
            id_maps = self.paths.get("coco_panoptic_dir", found[1].with_suffix(""))
            train.append(
                coco := Coco(found[0], id_maps, found[1], settings.segmentation_categories)
            )
            if coco.is_panoptic and not id_maps.exists():
                raise MattekdError(f"COCO panoptic also needs {id_maps}. Set --coco-panoptic-dir.")
        own_labels = settings.segmentation_labels or (), settings.ignore_label
        self._present(missing, "Supervisely Person", "supervisely_dir")
        for name, labels in (("supervisely_dir", ((), None)), ("segmentation_dir", own_labels)):
            if root := self.existing(name):
                train.append(MaskFolder(subfolder(root, "train") or root, *labels))
                if folder := subfolder(root, "valid"):
                    valid.append(MaskFolder(folder, *labels))
        missing += [f"{s.images.root} (no wanted image)" for s in train if not len(s.images)]
        return [source for source in train if len(source.images)], valid
