"""One set of data for both trainers. Stills become clips, since stage 1 reads only those."""

from pathlib import Path

_CLIPS_AND_STILLS = {"VideoMatte240K_JPEG_SD": "ImageMatte", "BackgroundVideos": "Backgrounds"}


def link_as_clips(prefix: Path, output: Path) -> None:
    """Fill `output` with links to the training data, each still as a clip of one frame."""
    for clips, stills in _CLIPS_AND_STILLS.items():
        for file in (prefix / clips / "train").rglob("*.jpg"):
            _link(output / file.relative_to(prefix), file)
        for file in (prefix / stills / "train").rglob("*.jpg"):
            role = file.parent.relative_to(prefix / stills)
            _link(output / clips / role / file.stem / "0000.jpg", file)
    for name in ("coco", "SuperviselyPersonDataset", "YouTubeVIS"):
        _link(output / name, prefix / name)


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():
        link.symlink_to(target.resolve())
