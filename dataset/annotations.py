"""Person masks from the annotation files of COCO panoptic and YouTube-VIS."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from mattekd.dataset.images import Size, read_image
from mattekd.dataset.index import Clips, Strings
from mattekd.errors import MattekdError, first_line

_WORN = ("backpack", "tie")


class Panoptic:
    """The COCO images with a person. The mask covers persons, backpacks and ties."""

    def __init__(self, images: Path, id_maps: Path, annotations: Path) -> None:
        names, segments = [], []
        with _annotation_file(annotations, "COCO panoptic") as content:
            persons = _category_ids(content, "person")
            wanted = persons | _category_ids(content, *_WORN)
            for annotation in content["annotations"]:
                found = annotation["segments_info"]
                if any(segment["category_id"] in persons for segment in found):
                    names.append(annotation["file_name"])
                    segments.append([s["id"] for s in found if s["category_id"] in wanted])
            self.images = Clips(images, [[f"{name.rpartition('.')[0]}.jpg"] for name in names])
            self._id_maps = Clips(id_maps, [[name] for name in names])
            self._segments = Strings(json.dumps([int(i) for i in ids]) for ids in segments)

    def mask(self, index: int, size: Size) -> np.ndarray:
        colours = read_image(self._id_maps.frames(index, [0])[0], "RGB", size)
        ids = colours @ np.array([1, 256, 256**2], dtype=np.int32)
        return np.isin(ids, json.loads(self._segments[index])) * np.uint8(255)


class VideoInstances:
    """The YouTube-VIS videos with a person. The mask is the union of the persons."""

    def __init__(self, frames: Path, annotations: Path) -> None:
        self._path = annotations
        with _annotation_file(annotations, "YouTube-VIS") as content:
            persons = _category_ids(content, "person")
            tracks = defaultdict(list)
            for annotation in content["annotations"]:
                if annotation["category_id"] in persons:
                    tracks[annotation["video_id"]].append(annotation["segmentations"])
            videos = [v for v in content["videos"] if v["id"] in tracks and v["file_names"]]
            self.videos = Clips(frames, [video["file_names"] for video in videos])
            self._masks = Strings(
                json.dumps([mask for mask in masks if mask])
                for video in videos
                for _, *masks in zip(video["file_names"], *tracks[video["id"]], strict=True)
            )

    def mask(self, video: int, number: int, size: Size) -> np.ndarray:
        masks = json.loads(self._masks[self.videos.starts[video] + number])
        if not masks:
            return np.zeros(size[::-1], dtype=np.uint8)
        try:
            merged = rle.merge([_compressed(mask, size) for mask in masks])
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return rle.decode(merged) * np.uint8(255)  # Warns of NumPy 2's copy keyword.
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            frame = self.videos.frames(video, [number])[0]
            raise MattekdError(
                f"{self._path} has a bad mask for {frame}: {first_line(error)}."
            ) from error


def _compressed(mask: dict[str, Any], size: Size) -> dict[str, Any]:
    width, height = size
    if mask["size"] != [height, width]:
        raise ValueError(f"its size is {mask['size']}, and the frame's is {[height, width]}")
    if isinstance(mask["counts"], str):
        return mask
    if sum(mask["counts"]) != width * height:
        raise ValueError("its runs do not add up to its size")
    return rle.frPyObjects(mask, height, width)


def _category_ids(content: dict[str, Any], *names: str) -> set[int]:
    # By name, because the ids differ between editions.
    return {c["id"] for c in content["categories"] if c["name"].strip().lower() in names}


@contextmanager
def _annotation_file(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    try:
        yield json.loads(path.read_bytes())
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    except KeyError as error:
        raise MattekdError(f"{path} is not a {kind} file: {error} is missing.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise MattekdError(f"{path} is not a {kind} file: {first_line(error)}.") from error
