"""Finding the sets that a run's settings call for, and saying what is missing."""

import logging
from collections.abc import Callable
from dataclasses import replace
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
from mattekd.dataset.unlabeled import Footage, UnlabeledSet
from mattekd.errors import MattekdError, blaming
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


def open_sets(settings: Settings, has_labeller: bool = True) -> dict[str, SampleSet]:
    """Return the sets of the run's passes by their names, and `valid` if there is one.

    `has_labeller` says whether a teacher can matte the unlabelled footage.
    """
    paths = _paths(settings)
    if settings.trains_codebook:
        if settings.unlabeled is not None:
            return {"codebook": _unlabeled_set(settings, paths, labelled=False)}
        stills = replace(settings, seq_length_lr=1, train_hr=False)
        return {"codebook": _matting_sets(stills, paths)["lr"]}
    # Unlabelled footage is enough, unless the user has pointed at labelled data too.
    folder = paths[f"{settings.dataset}_dir"]
    named = settings.passes or getattr(settings, f"{settings.dataset}_dir")
    optional = settings.unlabeled is not None and not named
    sets: dict[str, SampleSet] = {}
    if settings.wants("matting") and optional and not (folder / "train").is_dir():
        log.warning("There is no %s, so no matting pass has true labels.", folder / "train")
    elif settings.wants("matting"):
        sets |= _matting_sets(settings, paths)
    if settings.wants("unlabeled"):
        sets["unlabeled"] = _unlabeled_set(settings, paths, has_labeller)
    if settings.wants("segmentation"):
        sets |= _segmentation_sets(settings, paths)
    if not sets:
        raise MattekdError(f"There is no data for --passes {settings.passes} in {settings.prefix}.")
    if not settings.disable_validation and ("lr" in sets or ("unlabeled" in sets and has_labeller)):
        sets |= _validation_set(settings, paths, refined="hr" in sets)
    return sets


def _paths(settings: Settings) -> dict[str, Path]:
    prefix = Path(settings.prefix).expanduser()
    given = {name: Path(path).expanduser() for name in _LAYOUT if (path := getattr(settings, name))}
    for name, path in given.items():
        if not path.exists():
            raise MattekdError(f"{flag(name)}: {path} does not exist.")
    if not prefix.is_dir() and not (
        (given or settings.unlabeled) and settings.prefix == Settings.prefix
    ):
        raise MattekdError(f"--prefix: {prefix} is not a folder.")
    return {name: prefix / usual for name, usual in _LAYOUT.items()} | given


def _unlabeled_set(settings: Settings, paths: dict[str, Path], labelled: bool) -> UnlabeledSet:
    assert settings.unlabeled is not None
    with blaming("--unlabeled: "):
        footage = Footage(Path(settings.unlabeled).expanduser(), settings.seq_length_lr)
    if not labelled:
        return UnlabeledSet(footage, None, settings.resolution_lr, 1)
    scenes = [kind for kind in _background_kinds(paths, "train") if len(kind)]
    return UnlabeledSet(footage, scenes, settings.resolution_lr, settings.seq_length_lr)


def _matting_sets(settings: Settings, paths: dict[str, Path]) -> dict[str, SampleSet]:
    low, high = (_foreground_folder(settings, paths, hr) for hr in (False, True))
    if not (low / "train").is_dir():
        raise MattekdError(
            f"--dataset {settings.dataset} needs {low / 'train'}, with fgr/ and pha/ inside. "
            f"Set --prefix or --{settings.dataset}-dir."
        )
    people, scenes = _foregrounds(settings, low / "train"), _backgrounds(paths)
    sets: dict[str, SampleSet] = {"lr": _matting(settings, people, scenes, hr=False, train=True)}
    if settings.train_hr:
        if high != low:
            people = _foregrounds(settings, high / "train")
        elif settings.dataset == "videomatte":
            log.warning(
                "%s is missing, so --train-hr enlarges the SD clips, and the refiner sees no "
                "fine detail.",
                paths["videomatte_hd_dir"],
            )
        sets["hr"] = _matting(settings, people, scenes, hr=True, train=True)
    return sets


def _validation_set(
    settings: Settings, paths: dict[str, Path], refined: bool
) -> dict[str, SampleSet]:
    folder = _foreground_folder(settings, paths, refined) / "valid"
    if not folder.is_dir():
        log.warning("%s is missing, so there is no validation and no best-*.pth.", folder)
        return {}
    kinds = _background_kinds(paths, "valid")
    if not (scenes := [kind for kind in kinds if len(kind)]):
        log.warning("%s, so validation uses the training backgrounds.", _neither(*kinds))
        scenes = _backgrounds(paths)
    return {"valid": _matting(settings, _foregrounds(settings, folder), scenes, refined, False)}


def _foreground_folder(settings: Settings, paths: dict[str, Path], hr: bool) -> Path:
    if hr and settings.dataset == "videomatte" and paths["videomatte_hd_dir"].exists():
        return paths["videomatte_hd_dir"]
    return paths[f"{settings.dataset}_dir"]


def _foregrounds(settings: Settings, folder: Path) -> tuple[Clips, Clips]:
    stills = settings.dataset == "imagematte"
    pair = (index.paired_stills if stills else index.paired_clips)(folder / "fgr", folder / "pha")
    if not len(pair[0]):
        wanted = "images" if stills else "folders of frames"
        raise MattekdError(f"{folder / 'fgr'} holds no {wanted}.")
    return pair


def _matting(
    settings: Settings, people: tuple[Clips, Clips], scenes: list[Clips], hr: bool, train: bool
) -> MattingSet:
    size = settings.resolution_hr if hr else settings.resolution_lr
    frames = settings.seq_length_hr if hr else settings.seq_length_lr
    stills = settings.dataset == "imagematte"
    return MattingSet(people, scenes, stills=stills, training=train, size=size, frames=frames)


def _background_kinds(paths: dict[str, Path], split: str) -> tuple[Clips, Clips]:
    def listed(name: str, lister: Callable[[Path], Clips]) -> Clips:
        folder = paths[name] / split
        return lister(folder) if folder.is_dir() else Clips(folder, [])

    return (
        listed("background_images_dir", index.stills_in),
        listed("background_videos_dir", index.clips_in),
    )


def _neither(stills: Clips, clips: Clips) -> str:
    return f"There are no images in {stills.root} and no folders of frames in {clips.root}"


def _backgrounds(paths: dict[str, Path]) -> list[Clips]:
    stills, clips = _background_kinds(paths, "train")
    found = [kind for kind in (stills, clips) if len(kind)]
    if not found:
        raise MattekdError(f"{_neither(stills, clips)}. Training needs one kind of background.")
    if not len(clips):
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
