"""Finding the clips and photographs to compare on, and their true mattes."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mattekd.dataset.sources.layouts import find_parts
from mattekd.errors import MattekdError
from mattekd.evaluation.folders import ScoredFolder
from mattekd.inference.sources import look_like_frames
from mattekd.media import index
from mattekd.media.frames import is_moving
from mattekd.media.images import is_image


class Listed(NamedTuple):
    """A clip or a photograph. Its pictures and its mattes are each one file, or one a frame."""

    name: str
    pictures: list[Path]
    mattes: Sequence[Path] = ()
    is_foreground: bool = False
    """Whether the pictures still need a background."""

    @property
    def is_photograph(self) -> bool:
        return len(self.pictures) == 1 and not is_moving(self.pictures[0])


def list_footage(
    paths: Sequence[Path], truth: ScoredFolder | None, input_type: str
) -> list[Listed]:
    """List these files and folders. With none, list the pictures of `truth` itself."""
    for path in paths:
        if not path.exists():
            raise MattekdError(f"--footage: {path} does not exist.")
    if truth is None:
        return _unlabelled(paths, input_type)
    if own := _own_pictures(truth, paths):
        return own
    if len(paths) != 1:
        raise MattekdError(
            f"{truth.root} holds no com/ or image/ for this footage, so --footage must be one "
            "folder whose files are named like the mattes."
        )
    return _paired(paths[0], truth, input_type)


def _unlabelled(paths: Sequence[Path], input_type: str) -> list[Listed]:
    paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))  # noqa: PTH100
    common = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    found: list[Listed] = []
    for path in paths:
        folder = (path if path.is_dir() else path.parent).relative_to(common)
        for name, files in _inputs(path).items():
            found += _split(str(folder / name), files, (), _is_clip(files, input_type))
    return found


def _own_pictures(truth: ScoredFolder, paths: Sequence[Path]) -> list[Listed]:
    """List the pictures that a test set has itself, as far as they lie under the paths."""
    root, wanted = truth.root.resolve(), [path.resolve() for path in paths]
    found = []
    for name, series in truth.series.items():
        if role := next((role for role in ("img", "fgr") if role in series.files), None):
            pictures, mattes = ([root / f for f in series.files[r]] for r in (role, "pha"))
            found += [
                each._replace(is_foreground=role == "fgr")
                for each in _split(name, pictures, mattes, series.is_clip)
                if not wanted or any(map(each.pictures[0].is_relative_to, wanted))
            ]
    return found


def _paired(path: Path, truth: ScoredFolder, input_type: str) -> list[Listed]:
    inputs, inner = _inputs(path), truth.root.resolve()
    if inner.is_relative_to(path.resolve()):
        inputs = {
            n: f for n, f in inputs.items() if not f[0].parent.resolve().is_relative_to(inner)
        }
        if not inputs:
            raise MattekdError(f"--footage: {path} holds only the true mattes.")
    if len(inputs) == len(truth.series) == 1 and "." in (*inputs, *truth.series):
        inputs = dict(zip(truth.series, inputs.values(), strict=True))
    found: list[Listed] = []
    for name, partner in index.partners(path, inputs, truth.root, truth.series).items():
        pictures, names = inputs[name], truth.series[partner].files["pha"]
        is_video = is_moving(pictures[0]) or is_moving(truth.root / names[0])
        if not is_video:
            ours = [picture.name for picture in pictures]
            names = index.paired_frames(pictures[0].parent, ours, truth.root, names)
        mattes = [truth.root / each for each in names]
        found += _split(name, pictures, mattes, is_video or _is_clip(pictures, input_type))
    return found


def _inputs(path: Path) -> dict[str, list[Path]]:
    """Return each video, and the pictures of each folder. Of a test set, only its inputs."""
    if not path.is_dir():
        return {"." if is_image(path.name) and not is_moving(path) else path.stem: [path]}
    found = {
        name: [path / file for file in files]
        for name, files in index.list_clips(path, stills=False, is_clip=True).items()
    }
    for part in find_parts(path):
        for role, folder in part.layers.items() if part.is_complete else ():
            layer = folder.relative_to(path)
            for name in [name for name in found if Path(name).is_relative_to(layer)]:
                files = found.pop(name)
                if role == ("img" if "img" in part.layers else "fgr"):
                    found[str(part.name / Path(name).relative_to(layer))] = files
    if not found:
        raise MattekdError(f"--footage: {path} holds no videos or pictures.")
    return found


def _is_clip(files: list[Path], input_type: str) -> bool:
    if len(files) == 1:
        return is_moving(files[0])
    if input_type != "auto":
        return input_type == "frames"
    try:
        return look_like_frames(files)
    except MattekdError:  # A damaged picture is reported when it is read.
        return False


def _split(
    name: str, pictures: list[Path], mattes: Sequence[Path], is_clip: bool
) -> Iterator[Listed]:
    """Yield one clip, or each photograph."""
    if is_clip:
        if is_moving(pictures[0]):
            name = posixpath.join(posixpath.dirname(name), pictures[0].name)
        yield Listed(pictures[0].parent.name if name == "." else name, pictures, mattes)
        return
    for number, picture in enumerate(pictures):
        own = posixpath.normpath(f"{name}/{picture.name}")
        yield Listed(own, [picture], mattes[number : number + 1])
