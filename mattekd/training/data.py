"""Finding the sets that a run's settings call for, and saying what is missing."""

import logging
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from mattekd.config.settings import Settings, flag
from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.sets.matting import MattingSet
from mattekd.dataset.sets.segmentation import (
    MaskedStills,
    MaskFolder,
    StillSegmentationSet,
    VideoSegmentationSet,
)
from mattekd.dataset.sets.unlabeled import Footage, UnlabeledSet
from mattekd.dataset.sources.annotations import Coco, VideoInstances
from mattekd.dataset.sources.foregrounds import Foregrounds, find_splits, hold_out
from mattekd.dataset.sources.layouts import subfolder
from mattekd.errors import MattekdError, blaming
from mattekd.media import index
from mattekd.media.index import Clips
from mattekd.paths import user_path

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
_COCO_INSTANCES = "coco/annotations/instances_train2017.json"
_FEW_BACKGROUNDS = 20

Sets = dict[str, SampleSet]


def paths_of(settings: Settings) -> dict[str, Path]:
    prefix = user_path(settings.prefix)
    given = {name: user_path(path) for name in LAYOUT if (path := getattr(settings, name))}
    for name, path in given.items():
        if not path.exists():
            raise MattekdError(f"{flag(name)}: {path} does not exist.")
    if not prefix.is_dir() and not (
        (given or settings.unlabeled) and settings.prefix == Settings.prefix
    ):
        raise MattekdError(f"--prefix: {prefix} is not a folder.")
    usual = {name: prefix / path for name, path in LAYOUT.items()}
    if not usual["coco_annotations"].exists() and (prefix / _COCO_INSTANCES).exists():
        usual["coco_annotations"] = prefix / _COCO_INSTANCES
    return usual | given


class SetFinder:
    """Lists each folder once."""

    def __init__(self, settings: Settings, with_mistakes: bool = False) -> None:
        self._with_mistakes = with_mistakes
        self._settings, self.paths = settings, paths_of(settings)
        self._splits = cache(self._find_splits)
        self._background_kinds = cache(self._find_background_kinds)

    @property
    def settings(self) -> Settings:
        return self._settings

    def matting(self) -> Sets:
        settings, low = self._settings, self._folder(hr=False)
        if not low.is_dir():
            other = "imagematte" if settings.dataset == "videomatte" else "videomatte"
            hint = f", or use --dataset {other}" if self.paths[f"{other}_dir"].is_dir() else ""
            raise MattekdError(
                f"--dataset {settings.dataset} needs {low}, with train/fgr and train/pha inside. "
                f"Set --prefix or --{settings.dataset}-dir{hint}."
            )
        sets: Sets = {"lr": self._matting_set(self._splits(low)[0], hr=False)}
        if settings.train_hr:
            if settings.dataset == "videomatte" and self._folder(hr=True) == low:
                log.warning(
                    "%s is missing, so --train-hr enlarges the SD clips, and the refiner sees no "
                    "fine detail.",
                    self.paths["videomatte_hd_dir"],
                )
            sets["hr"] = self._matting_set(self._splits(self._folder(hr=True))[0], hr=True)
        return sets

    def validation(self, refined: bool) -> Sets:
        folder = self._folder(refined)
        people = self._splits(folder)[1] if folder.is_dir() else None
        if people is None:
            log.warning(
                "%s is missing, so there is no validation and no best-*.pth.", folder / "valid"
            )
            return {}
        kinds = self._background_kinds("valid")
        scenes = [kind for kind in kinds if len(kind)]
        if people.clean and not scenes:
            log.warning("There are no validation backgrounds, so it uses the training ones.")
        return {"valid": self._matting_set(people, refined, scenes, training=False)}

    def unlabeled(self, labelled: bool) -> UnlabeledSet:
        settings = self._settings
        assert settings.unlabeled is not None
        with blaming("--unlabeled: "):
            footage = Footage(user_path(settings.unlabeled), settings.seq_length_lr)
        if not labelled:
            return UnlabeledSet(footage, None, settings.resolution_lr, 1)
        scenes = [kind for kind in self._background_kinds("train") if len(kind)]
        return UnlabeledSet(footage, scenes, settings.resolution_lr, settings.seq_length_lr)

    def segmentation(self, validated: bool) -> Sets:
        """With `validated`, a part is held out as `valid`: of the stills if there are any."""
        missing: list[str] = []
        # These passes have no refiner, so their samples are as small as the network's frames.
        size = max(round(self._settings.resolution_lr * self._settings.low_ratio), 64)
        frames = self._settings.seq_length_lr
        videos, (stills, own_valid) = self._videos(missing), self._stills(missing)
        train = [(source, np.arange(len(source.images))) for source in stills]
        valid = [(source, np.arange(len(source.images))) for source in own_valid]
        if validated and not valid:
            splits = [hold_out(len(source.images)) for source in stills]
            train, valid = (
                [(s, p[n]) for s, p in zip(stills, splits, strict=True)] for n in (0, 1)
            )
        sets: Sets = {}
        if validated and any(used.size > 0 for _, used in valid):
            sets["valid"] = StillSegmentationSet(valid, size, training=False)
        if videos is not None:
            clips = np.arange(len(videos.videos))
            if validated and not sets and len((split := hold_out(len(clips)))[1]):
                clips = split[0]
                sets["valid"] = VideoSegmentationSet(videos, split[1], size, frames, training=False)
            sets["seg_video"] = VideoSegmentationSet(videos, clips, size, frames)
        if stills:
            sets["seg_image"] = StillSegmentationSet(train, size)
        if missing and not (validated and sets):
            cost = (
                "The segmentation pass sees fewer real people and scenes."
                if sets
                else "There is no segmentation pass; without one RVM's person mIoU falls from "
                "61 to 38."
            )
            log.warning("Training without %s. %s", ", ".join(missing), cost)
        if self._settings.disable_validation:
            sets.pop("valid", None)
        elif validated and sets and "valid" not in sets:
            log.warning("There are too few masks to hold any out, so there is no validation.")
        return sets

    def _folder(self, hr: bool) -> Path:
        dataset, high = self._settings.dataset, self.paths["videomatte_hd_dir"]
        return (
            high
            if hr and dataset == "videomatte" and high.exists()
            else self.paths[f"{dataset}_dir"]
        )

    def _find_splits(self, folder: Path) -> tuple[Foregrounds, Foregrounds | None]:
        settings = self._settings
        return find_splits(
            folder, settings.dataset == "imagematte", not settings.disable_validation
        )

    def _matting_set(
        self,
        people: Foregrounds,
        hr: bool,
        scenes: list[Clips] | None = None,
        training: bool = True,
    ) -> MattingSet:
        settings = self._settings
        size = settings.resolution_hr if hr else settings.resolution_lr
        frames = settings.seq_length_hr if hr else settings.seq_length_lr
        scenes = (scenes or self._backgrounds) if people.clean else []
        shape = {"size": size, "frames": frames}
        mistakes = self._with_mistakes
        return MattingSet(people, scenes, training=training, with_mistakes=mistakes, **shape)

    def _find_background_kinds(self, split: str) -> tuple[Clips, Clips]:
        def listed(name: str, lister: Callable[[Path], Clips]) -> Clips:
            root = self.paths[name]
            folder = subfolder(root, split)
            if (
                folder is None
                and split == "train"
                and root.is_dir()
                and not subfolder(root, "valid")
            ):
                folder = root
            return lister(folder) if folder else Clips(root / split, [])

        return (
            listed("background_images_dir", index.stills_in),
            listed("background_videos_dir", index.clips_in),
        )

    @cached_property
    def _backgrounds(self) -> list[Clips]:
        stills, clips = self._background_kinds("train")
        found = [kind for kind in (stills, clips) if len(kind)]
        if not found:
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
        absent = [name for name in names if not self.paths[name].exists()]
        if absent and any(getattr(self._settings, name) for name in names):
            raise MattekdError(
                f"{title} also needs {self.paths[absent[0]]}. Set {flag(absent[0])}."
            )
        if absent:
            missing.append(f"{title} (no {self.paths[absent[0]]})")
        return [] if absent else [self.paths[name] for name in names]

    def _videos(self, missing: list[str]) -> VideoInstances | None:
        names = "youtubevis_frames_dir", "youtubevis_annotations"
        if not (found := self._present(missing, "YouTube-VIS", *names)):
            return None
        instances = VideoInstances(found[0], found[1], self._settings.segmentation_categories)
        if not len(instances.videos):
            missing.append(f"{found[1]} (no video of a wanted category)")
        return instances if len(instances.videos) else None

    def _stills(self, missing: list[str]) -> tuple[list[MaskedStills], list[MaskedStills]]:
        """Return the sources for training, and those that the user has set aside to validate."""
        settings, train, valid = self._settings, list[MaskedStills](), list[MaskedStills]()
        if found := self._present(missing, "COCO", "coco_images_dir", "coco_annotations"):
            id_maps = self.paths["coco_panoptic_dir"]
            train.append(
                coco := Coco(found[0], id_maps, found[1], settings.segmentation_categories)
            )
            if coco.is_panoptic and not id_maps.exists():
                raise MattekdError(f"COCO panoptic also needs {id_maps}. Set --coco-panoptic-dir.")
        train += map(MaskFolder, self._present(missing, "Supervisely Person", "supervisely_dir"))
        if (own := self.paths["segmentation_dir"]).exists():
            labels = settings.segmentation_labels or (), settings.ignore_label
            train.append(MaskFolder(subfolder(own, "train") or own, *labels))
            if folder := subfolder(own, "valid"):
                valid.append(MaskFolder(folder, *labels))
        missing += [f"{s.images.root} (no wanted image)" for s in train if not len(s.images)]
        return [source for source in train if len(source.images)], valid
