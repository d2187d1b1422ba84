"""Where each result of `infer` goes, and in what form."""

import string
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

from mattekd.errors import MattekdError
from mattekd.media.readers import Reader
from mattekd.media.writers import (
    CONTAINERS,
    PICTURES,
    FolderWriter,
    PictureWriter,
    VideoWriter,
    Writer,
    require_fit,
)
from mattekd.storage.outputs import check_ours, is_ours


class Destination(NamedTuple):
    layer: str
    """`composition`, `alpha` or `foreground`."""
    path: Path
    form: Literal["video", "picture", "folder"]
    left_over: tuple[Path, ...] = ()
    """Numbered pictures that lie in a clip's folder, and that this run does not write."""

    @property
    def holds_alpha(self) -> bool:
        suffix = self.path.suffix.lower()
        if self.form == "video":
            return CONTAINERS[suffix][2] is not None
        return self.form == "folder" or PICTURES[suffix]

    def files(self, source: Reader) -> list[Path]:
        """Return every file that will be written or removed."""
        if self.form == "folder":
            return [*(self.path / f"{name}.png" for name in source.names()), *self._surplus(source)]
        return [self.path]

    def with_left_over(self, source: Reader, written: set[Path]) -> "Destination":
        numbered = set(self.path.glob("*[0-9].png")) if source.related else set()
        return self._replace(left_over=tuple(sorted(numbered - written)))

    def check_namesakes(self, source: Reader, is_named: bool) -> None:
        """Spare the user's files where infer chooses the names, and keep two clips apart."""
        flag, files = f"--output-{self.layer}", self.files(source)
        if self.form == "folder" or not is_named:
            check_ours(flag, files)
        if other := min(filter(is_ours, set(self.left_over) - set(files)), default=None):
            raise MattekdError(
                f"{flag}: {other} is a result of other footage. Give each clip its own folder."
            )

    def open(self, source: Reader, mbps: float | None, cleanup: ExitStack) -> Writer:
        if self.form == "video":
            return VideoWriter(self.path, source, mbps, self.layer == "alpha", cleanup)
        if self.form == "picture":
            return PictureWriter(self.path, cleanup)
        return FolderWriter(self.path, self._surplus(source), cleanup)

    def _surplus(self, source: Reader) -> list[Path]:
        """Return the frames of a longer clip, whose names continue this one's."""
        series = {name.rstrip(string.digits) for name in source.names()}
        return [file for file in self.left_over if file.stem.rstrip(string.digits) in series]


def destination(layer: str, path: Path, source: Reader, output_type: str | None) -> Destination:
    suffix, flag = path.suffix.lower(), f"--output-{layer}"
    if suffix in CONTAINERS and output_type != "png_sequence":
        if not source.related:
            raise MattekdError(f"{flag}: photographs make no video. Name a picture or a folder.")
        require_fit(path, source.size)
        return Destination(layer, path, "video")
    if suffix in PICTURES and output_type != "video":
        if source.length > 1:
            raise MattekdError(f"{flag}: {path} is one picture. Name a folder or a video.")
        require_fit(path, source.size)
        return Destination(layer, path, "picture")
    unknown_file = output_type is None and _looks_like_file(path)
    if output_type == "video" or suffix in CONTAINERS or unknown_file:
        raise MattekdError(
            f"{flag}: {path} does not fit. A video ends in {', '.join(CONTAINERS)}, and "
            "--output-type png_sequence takes a folder."
        )
    return Destination(layer, path, "folder")


def default_output(source: Path, as_folder: bool, suffix: str = "") -> Path:
    source = source.resolve()
    name = f"{source.name if source.is_dir() else source.stem}_matted"
    return Path(name.replace(".", "_") if as_folder else f"{name}{suffix}")


def outputs_for_each(
    root: Path, videos: list[Path], folders: Mapping[str, Path], output_type: str | None
) -> dict[Path, dict[str, Path]]:
    """Give each video a result in each folder, at the place that it has under `root`."""
    for layer, folder in folders.items():
        if folder.is_file() or (folder.suffix.lower() in CONTAINERS and not folder.is_dir()):
            raise MattekdError(
                f"--output-{layer}: {root} is a folder of videos, so {folder} must be a folder too."
            )
    stems = {video: video.relative_to(root).with_suffix("") for video in videos}
    uses = Counter(str(stem).casefold() for stem in stems.values())
    outputs = {}
    for video, stem in stems.items():
        name = str(stem) if uses[str(stem).casefold()] == 1 else f"{stem}_{video.suffix[1:]}"
        name += "" if output_type == "png_sequence" else ".mp4"
        outputs[video] = {layer: folder / name for layer, folder in folders.items()}
    return outputs


def _looks_like_file(path: Path) -> bool:
    extension = path.suffix[1:]
    return extension.isalnum() and not extension.isdigit() and not path.is_dir()
