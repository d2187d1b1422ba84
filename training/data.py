"""Finding the sets that a run's settings call for, and saying what is missing."""

import logging
from collections.abc import Callable
from pathlib import Path

from mattekd.dataset import index
from mattekd.dataset.annotations import Panoptic, VideoInstances
from mattekd.dataset.index import Clips
from mattekd.dataset.matting import MattingSet
from mattekd.dataset.sampling import SampleSet
from mattekd.dataset.segmentation import (
    MaskedStills,
    MaskFolder,
    StillSegmentationSet,
    VideoSegmentationSet,
)
from mattekd.errors import MattekdError
from mattekd.training.settings import Settings, flag

log = logging.getLogger(__name__)

_LAYOUT = {
    "videomatte_dir": "VideoMatte240K_JPEG_SD",
    "videomatte_hd_dir": "VideoMatte240K_JPEG_HD",
    "imagematte_dir": "ImageMatte",
    "background_images_dir": "Backgrounds",
    "background_videos_dir": "BackgroundVideos",
    "coco_images_dir": "coco/train2017",
    "coco_panoptic_dir": "coco/annotations/panoptic_train2017",
    "coco_annotations": "coco/annotations/panoptic_train2017.json",
    "supervisely_dir": "SuperviselyPersonDataset",
    "youtubevis_frames_dir": "YouTubeVIS/train/JPEGImages",
    "youtubevis_annotations": "YouTubeVIS/train/instances.json",
}


def open_sets(settings: Settings) -> dict[str, SampleSet]:
    """Return `lr`, and those of `hr`, `valid`, `seg_video` and `seg_image` that there are."""
    paths = _paths(settings)
    return _matting_sets(settings, paths) | _segmentation_sets(settings, paths)


def _paths(settings: Settings) -> dict[str, Path]:
    prefix = Path(settings.prefix).expanduser()
    given = {name: Path(path).expanduser() for name in _LAYOUT if (path := getattr(settings, name))}
    for name, path in given.items():
        if not path.exists():
            raise MattekdError(f"{flag(name)}: {path} does not exist.")
    if not prefix.is_dir() and not (given and settings.prefix == Settings.prefix):
        raise MattekdError(f"--prefix: {prefix} is not a folder.")
    return {name: prefix / usual for name, usual in _LAYOUT.items()} | given


def _matting_sets(settings: Settings, paths: dict[str, Path]) -> dict[str, SampleSet]:
    stills = settings.dataset == "imagematte"
    low = high = paths[f"{settings.dataset}_dir"]
    if not (low / "train").is_dir():
        raise MattekdError(
            f"--dataset {settings.dataset} needs {low / 'train'}, with fgr/ and pha/ inside. "
            f"Set --prefix or --{settings.dataset}-dir."
        )
    if settings.train_hr and not stills:
        if paths["videomatte_hd_dir"].exists():
            high = paths["videomatte_hd_dir"]
        else:
            log.warning(
                "%s is missing, so --train-hr enlarges the SD clips, and the refiner sees no "
                "fine detail.",
                paths["videomatte_hd_dir"],
            )

    def foregrounds(folder: Path) -> tuple[Clips, Clips]:
        pair = (index.paired_stills if stills else index.paired_clips)(
            folder / "fgr", folder / "pha"
        )
        if not len(pair[0]):
            wanted = "images" if stills else "folders of frames"
            raise MattekdError(f"{folder / 'fgr'} holds no {wanted}.")
        return pair

    def matting(
        pair: tuple[Clips, Clips], scenes: list[Clips], hr: bool, train: bool
    ) -> MattingSet:
        size = settings.resolution_hr if hr else settings.resolution_lr
        frames = settings.seq_length_hr if hr else settings.seq_length_lr
        return MattingSet(pair, scenes, stills=stills, training=train, size=size, frames=frames)

    people, scenes = foregrounds(low / "train"), _backgrounds(paths, "train")
    sets: dict[str, SampleSet] = {"lr": matting(people, scenes, hr=False, train=True)}
    if settings.train_hr:
        people = people if high == low else foregrounds(high / "train")
        sets["hr"] = matting(people, scenes, hr=True, train=True)
    if settings.disable_validation:
        return sets
    if not (high / "valid").is_dir():
        log.warning("%s is missing, so there is no validation and no best-*.pth.", high / "valid")
        return sets
    people, scenes = foregrounds(high / "valid"), _backgrounds(paths, "valid") or scenes
    return sets | {"valid": matting(people, scenes, hr=settings.train_hr, train=False)}


def _backgrounds(paths: dict[str, Path], split: str) -> list[Clips]:
    def listed(name: str, lister: Callable[[Path], Clips]) -> Clips:
        folder = paths[name] / split
        return lister(folder) if folder.is_dir() else Clips(folder, [])

    stills = listed("background_images_dir", index.stills_in)
    clips = listed("background_videos_dir", index.clips_in)
    found = [kind for kind in (stills, clips) if len(kind)]
    neither = f"There are no images in {stills.root} and no folders of frames in {clips.root}"
    if split == "valid":
        if not found:
            log.warning("%s, so validation uses the training backgrounds.", neither)
    elif not found:
        raise MattekdError(f"{neither}. Training needs one kind of background.")
    elif not len(clips):
        log.warning("No clips in %s: the network will never see a moving scene.", clips.root)
    elif not len(stills):
        log.warning("No images in %s: the backgrounds will be less varied.", stills.root)
    return found


def _segmentation_sets(settings: Settings, paths: dict[str, Path]) -> dict[str, SampleSet]:
    missing: list[str] = []

    def find(title: str, *names: str) -> list[Path]:
        absent = [name for name in names if not paths[name].exists()]
        if absent and any(getattr(settings, name) for name in names):
            raise MattekdError(f"{title} also needs {paths[absent[0]]}. Set {flag(absent[0])}.")
        if absent:
            missing.append(f"{title} (no {paths[absent[0]]})")
        return [] if absent else [paths[name] for name in names]

    def has_people(clips: Clips) -> bool:
        if not len(clips):
            missing.append(f"{clips.root} (no image of a person)")
        return len(clips) > 0

    sets: dict[str, SampleSet] = {}
    if found := find("YouTube-VIS", "youtubevis_frames_dir", "youtubevis_annotations"):
        instances = VideoInstances(*found)
        if has_people(instances.videos):
            size, frames = settings.resolution_lr, settings.seq_length_lr
            sets["seg_video"] = VideoSegmentationSet(instances, size, frames)
    sources: list[MaskedStills] = []
    if found := find("COCO", "coco_images_dir", "coco_panoptic_dir", "coco_annotations"):
        sources.append(Panoptic(*found))
    if found := find("Supervisely Person", "supervisely_dir"):
        sources.append(MaskFolder(found[0] / "img", found[0] / "seg"))
    if sources := [source for source in sources if has_people(source.images)]:
        sets["seg_image"] = StillSegmentationSet(sources, settings.resolution_lr)
    if missing:
        cost = (
            "The segmentation pass sees fewer real people and scenes."
            if sets
            else "There is no segmentation pass; without one RVM's person mIoU falls from 61 to 38."
        )
        log.warning("Training without %s. %s", ", ".join(missing), cost)
    return sets
