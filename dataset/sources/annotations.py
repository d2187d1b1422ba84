"""Masks from the annotation files of COCO (panoptic or instances) and YouTube-VIS."""

import json
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from mattekd.dataset.sources.identity import file_id
from mattekd.errors import MattekdError, first_line, listing, suggestion
from mattekd.media.frames import Source
from mattekd.media.images import Size, read_image
from mattekd.media.index import Clips, Strings

_WORN = ("backpack", "tie")
MOST_BYTES = 2 << 30


class Coco:
    """The images that show a wanted category. With persons come backpacks and ties."""

    def __init__(
        self, images: Path, id_maps: Path, annotations: Path, categories: Collection[str]
    ) -> None:
        """`id_maps` is read only for panoptic annotations."""
        self._path = annotations
        with _annotation_file(annotations, "COCO") as content:
            main = _category_ids(annotations, content, categories)
            worn = _WORN if "person" in categories else ()
            wanted = main | _category_ids(annotations, content, worn, required=False)
            entries = content["annotations"]
            self.is_panoptic = bool(entries) and "segments_info" in entries[0]
            files = {str(i["id"]): _path(i["file_name"]) for i in content.get("images", [])}
            if self.is_panoptic:
                found = {_path(entry["file_name"]): entry["segments_info"] for entry in entries}
                files = {
                    name: files.get(str(entry.get("image_id")), f"{name.rpartition('.')[0]}.jpg")
                    for name, entry in zip(found, entries, strict=True)
                }
            else:
                found = defaultdict(list)
                for entry in entries:
                    found[str(entry["image_id"])].append(entry)
            keys = [k for k, shown in found.items() if any(_category(s) in main for s in shown)]
            if unknown := [key for key in keys if key not in files]:
                raise ValueError(f"image {unknown[0]} is annotated, but is not among its images")
            self.images = _clips(images, ([files[key]] for key in keys))
            self._id_maps = _clips(id_maps, ([key] for key in keys if self.is_panoptic))
            shape = (lambda s: int(s["id"])) if self.is_panoptic else (lambda s: s["segmentation"])
            sizes = {str(image["id"]): _stated_size(image) for image in content.get("images", [])}
            self._shapes = Strings(
                json.dumps([sizes.get(k), [shape(s) for s in found[k] if _category(s) in wanted]])
                for k in keys
            )

    def masks_id(self, used: np.ndarray) -> str:
        return file_id(self._path)

    def mask(self, index: int, size: Size) -> np.ndarray:
        stated, shapes = json.loads(self._shapes[index])
        if not self.is_panoptic:
            return _union(shapes, stated, size, self._path, self.images.file(index))
        colours = read_image(self._id_maps.file(index), "RGB", size)
        ids = colours @ np.array([1, 256, 256**2], dtype=np.int32)
        return np.isin(ids, shapes) * np.uint8(255)


class VideoInstances:
    """The YouTube-VIS videos that show a wanted category. The mask is the union of its objects."""

    def __init__(self, frames: Path, annotations: Path, categories: Collection[str]) -> None:
        self._path = annotations
        with _annotation_file(annotations, "YouTube-VIS") as content:
            wanted = _category_ids(annotations, content, categories)
            tracks = defaultdict(list)
            for annotation in content["annotations"]:
                if _category(annotation) in wanted:
                    tracks[str(annotation["video_id"])].append(annotation["segmentations"])
            if unknown := sorted(tracks.keys() - {str(v["id"]) for v in content["videos"]}):
                raise ValueError(f"video {unknown[0]} is annotated, but is not among its videos")
            videos = [v for v in content["videos"] if str(v["id"]) in tracks and v["file_names"]]
            self.videos = _clips(frames, (map(_path, v["file_names"]) for v in videos))
            self._masks = Strings(
                json.dumps([_stated_size(video), [mask for mask in masks if mask]])
                for video in videos
                for _, *masks in zip(video["file_names"], *tracks[str(video["id"])], strict=True)
            )

    def masks_id(self) -> str:
        return file_id(self._path)

    def mask(self, video: int, number: int, size: Size) -> np.ndarray:
        stated, masks = json.loads(self._masks[self.videos.starts[video] + number])
        return _union(masks, stated, size, self._path, self.videos.frames(video, [number])[0])

    def masks(self, video: int, numbers: np.ndarray, size: Size) -> Source:
        return Source(numbers.tolist(), size, lambda number, _: self.mask(video, number, size))


def _stated_size(image: dict[str, Any]) -> list[Any] | None:
    sides = [image.get("width"), image.get("height")]
    return sides if all(sides) else None


def _union(
    shapes: list[Any], stated: list[Any] | None, size: Size, annotations: Path, image: object
) -> np.ndarray:
    try:
        # An outline has no size of its own, so it would miss a picture that was scaled or turned.
        if stated and tuple(map(float, stated)) != size:
            raise ValueError("it is for {}×{}, and the picture is {}×{}".format(*stated, *size))
        masks = [mask for shape in shapes for mask in _compressed(shape, size)]
        if not masks:
            return np.zeros(size[::-1], dtype=np.uint8)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return rle.decode(rle.merge(masks)) * np.uint8(255)  # Warns of NumPy 2's copy keyword.
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise MattekdError(
            f"{annotations} has a bad mask for {image}: {first_line(error)}."
        ) from error


def _compressed(shape: Any, size: Size) -> list[dict[str, Any]]:
    """Convert polygons or either kind of run lengths. pycocotools trusts them, so check first."""
    width, height = size
    if isinstance(shape, list):
        if not shape:
            raise ValueError("an object has no outline")
        nested = shape if isinstance(shape[0], list) else [shape]
        polygons = [np.array(points, dtype=float) for points in nested if len(points) >= 6]
        if not all((abs(points) < 4 * max(size)).all() for points in polygons):
            raise ValueError("a point of an outline is no number, or lies far outside the image")
        return rle.frPyObjects([p.tolist() for p in polygons], height, width) if polygons else []
    if [int(side) for side in shape["size"]] != [height, width]:
        raise ValueError(f"its size is {shape['size']}, and the frame's is {[height, width]}")
    counts = shape["counts"]
    runs = _runs(counts) if isinstance(counts, str) else [int(run) for run in counts]
    if sum(runs) != width * height or min(runs) < 0:
        raise ValueError("its runs do not add up to its size")
    return [rle.frPyObjects({"size": [height, width], "counts": runs}, height, width)]


def _runs(text: str) -> list[int]:
    """Read COCO's string: five bits a character, and from the fourth run on, differences."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= (code & 16) << shift - 4
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _category(annotation: dict[str, Any]) -> int:
    return int(annotation["category_id"])


def _path(name: object) -> str:
    return _text(name, "a file's name").replace("\\", "/")


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} is {json.dumps(value):.40}, not text")
    return value.strip()


def _clips(root: Path, clips: Iterable[Iterable[str]]) -> Clips:
    def on_disk(name: str) -> str:
        """macOS stores an accent apart from its letter, in names or in the annotations."""
        if name.isascii():
            return name
        forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
        return next((form for form in forms if (root / form).exists()), name)

    return Clips(root, [list(map(on_disk, clip)) for clip in clips])


def _category_ids(
    path: Path, content: dict[str, Any], names: Collection[str], required: bool = True
) -> set[int]:
    # By name, because the ids differ between editions.
    known = {
        int(c["id"]): _text(c["name"], "a category's name").lower() for c in content["categories"]
    }
    for name in names:
        if required and name not in known.values():
            raise MattekdError(
                f"{path} has no category '{name}'.{suggestion(name, known.values())} It has "
                f"{listing(known.values())}. See --segmentation-categories."
            )
    return {number for number, name in known.items() if name in names}


@contextmanager
def _annotation_file(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise MattekdError(f"{path} is larger than {MOST_BYTES >> 30} GiB. Split it.")
        yield json.loads(path.read_bytes())
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    except UnicodeError as error:
        raise MattekdError(f"{path} is not UTF-8 text. Save it as that.") from error
    except json.JSONDecodeError as error:
        line = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        found = f"has {line!r}" if line else "ends"
        raise MattekdError(
            f"{path} is not valid JSON: it {found} at line {error.lineno}, column {error.colno}. "
            "JSON allows no comments, and no comma before a closing bracket."
        ) from error
    except KeyError as error:
        raise MattekdError(f"{path} is not a {kind} file: {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise MattekdError(f"{path} is not a {kind} file: {first_line(error)}.") from error
