"""The names that matting sets give their folders, and finding those folders in a download."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mattekd.media import index
from mattekd.media.images import is_image
from mattekd.media.video import is_video

_PHOTOGRAPHS = (
    "original",  # AM-2k, AIM-500
    "original_image",  # P3M-500-NP
    "blurred_image",  # P3M-10k, P3M-500-P
    "clip_img",  # AISegment
)
_FRAMES = (
    "com",  # RobustVideoMatting's benchmark
    "har",  # YouTubeMatte
)
FOLDER_NAMES = {
    "train": ("train", "training", "training_set"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing", "test_set"),
    "fgr": ("fgr", "fg", "foreground", "foregrounds"),
    "img": ("img", "image", "images", "im", "src", *_FRAMES, *_PHOTOGRAPHS),
    "pha": ("pha", "alpha", "alphas", "matte", "mattes", "mask", "masks", "gt", "matting"),
    "seg": ("seg", "mask", "masks", "label", "labels", "msk", "gt"),
}
"""For each role, its names in lower case. Where a folder has several, the first wins."""
_LAYERS = ("pha", "fgr", "img")
_SPLITS = ("train", "valid", "test")


class Part(NamedTuple):
    """A folder of a set that holds layers: mattes, foregrounds or whole pictures."""

    name: str
    """Its path inside the set, which is "." for the set's own folder."""
    layers: dict[str, Path]
    """Folders by role. With none, the part holds pictures or videos of no known role."""

    @property
    def is_complete(self) -> bool:
        return "pha" in self.layers and len(self.layers) > 1

    @property
    def split(self) -> str | None:
        return split_of(self.name)

    @property
    def holds_photographs(self) -> bool:
        """Whether even the pictures in a layer's subfolders are unrelated."""
        return "img" in self.layers and self.layers["img"].name.lower() in _PHOTOGRAPHS

    @property
    def is_clip(self) -> bool:
        """Whether the pictures directly in its layers are frames, as in the video benchmarks."""
        names = {folder.name.lower() for folder in self.layers.values()}
        return names == {"pha"} or not names.isdisjoint(("fgr", *_FRAMES))


def split_of(path: str) -> str | None:
    """Return `train`, `valid` or `test`, if a path inside a set leads through such a folder."""
    folders = path.lower().split("/")
    return next((s for name in folders for s in _SPLITS if name in FOLDER_NAMES[s]), None)


def subfolder(folder: Path, role: str) -> Path | None:
    """Return the subfolder for `train`, `fgr` and the like, under any of its usual names."""
    return _named(index.entries(folder, ordered=False), role) if folder.is_dir() else None


def find_parts(root: Path) -> list[Part]:
    """Return the parts at any depth, outer ones first."""
    return _parts_in(root, PurePosixPath(), ())


def _parts_in(root: Path, name: PurePosixPath, above: tuple[Path, ...]) -> list[Part]:
    if not (trail := index.descend(root / name, above)):
        return []
    found = index.entries(root / name)
    own = Part(str(name), {role: path for role in _LAYERS if (path := _named(found, role))})
    unlisted = own.layers.values() if own.is_complete else ()
    below = {
        Path(entry.path): _parts_in(root, name / entry.name, trail)
        for entry in found
        if entry.is_dir() and Path(entry.path) not in unlisted
    }
    for role, folder in list(own.layers.items()):
        if any("pha" in part.layers for part in below.get(folder, [])):
            del own.layers[role]  # A subset that happens to be called `images`, say.
        else:
            below.pop(folder, None)
    # What lies beside mattes, such as trimaps, belongs to them.
    inner = [p for parts in below.values() for p in parts if p.layers or "pha" not in own.layers]
    has_media = any(is_image(entry.name) or is_video(entry.name) for entry in found)
    return [own, *inner] if own.layers or has_media else inner


def _named(found: Sequence[os.DirEntry[str]], role: str) -> Path | None:
    folders = {entry.name.lower(): entry.path for entry in found if entry.is_dir()}
    return next((Path(folders[name]) for name in FOLDER_NAMES[role] if name in folders), None)
