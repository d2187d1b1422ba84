"""`mattekd compose`: a seeded test set in the published benchmark's layout."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from mattekd import __version__
from mattekd.dataset.augment import geometry
from mattekd.dataset.augment.augmenter import draw_track
from mattekd.dataset.sampling import Crop, Rng, back_and_forth, seeded
from mattekd.dataset.sources.foregrounds import Foregrounds, find_foregrounds
from mattekd.dataset.sources.layouts import subfolder
from mattekd.errors import MattekdError
from mattekd.media.footage import Footage
from mattekd.media.frames import Source, open_frames
from mattekd.media.images import Size
from mattekd.media.index import Clips
from mattekd.ratios import SMALLEST_SIDE
from mattekd.storage import atomic
from mattekd.storage.outputs import check_outputs

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LONGEST_SIDE = 4096
_CHUNK = 8


def compose(
    foregrounds: Path,
    backgrounds: Sequence[Path],
    output: Path,
    *,
    clips: int,
    frames: int,
    size: Size,
    seed: int,
) -> None:
    """Write `clips` clips for each folder of backgrounds, and `compose.json`, which says how."""
    if min(clips, frames) < 1 or min(size) < SMALLEST_SIDE or seed < 0:
        raise MattekdError(
            f"--clips and --frames start at 1, --size at {SMALLEST_SIDE}, and --seed at 0."
        )
    if max(size) > LONGEST_SIDE:
        raise MattekdError(f"--size takes sides of at most {LONGEST_SIDE} pixels.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise MattekdError(
            f"{output} exists. Choose a new folder, so that no old clip is mixed in."
        )
    check_outputs({"--output": output / "compose.json"}, {})
    if held_out := subfolder(foregrounds, "test") or subfolder(foregrounds, "valid"):
        log.info("The foregrounds come from %s.", held_out)
        foregrounds = held_out
    people = find_foregrounds(foregrounds, stills=False)
    if not people.clean:
        raise MattekdError(f"{foregrounds} has no clean foregrounds to put on another background.")
    record = {"version": FORMAT_VERSION, "mattekd": __version__, "seed": seed, "size": list(size)}
    order, made = seeded(seed, "people").permutation(len(people.clips)), {}
    with atomic.staged_folder(output) as partial:
        for number, folder in enumerate(backgrounds):
            scenes = Footage(folder)
            subset = f"{number}_{'motion' if scenes.lengths.max() > 1 else 'static'}"
            for clip in tqdm(range(clips), subset, disable=None):
                rng, name = seeded(seed, number, clip), f"{subset}/{clip:04d}"
                person = int(order[clip % len(order)])
                made[name] = _write_clip(partial / name, rng, people, person, scenes, frames, size)
        content = json.dumps({**record, "frames": frames, "clips": made}, indent=2)
        (partial / "compose.json").write_text(f"{content}\n")


def _write_clip(
    folder: Path, rng: Rng, people: Foregrounds, person: int, scenes: Clips, frames: int, size: Size
) -> dict[str, object]:
    scene = int(rng.integers(len(scenes)))
    lengths = people.colour.lengths[person], scenes.lengths[scene]
    starts = [int(rng.integers(max(length - frames, 0) + 1)) for length in lengths]
    # A short clip plays back and forth, and a still is moved.
    own, behind = (
        back_and_forth(start + np.arange(frames), n)
        for start, n in zip(starts, lengths, strict=True)
    )
    poses = np.tile([0.0, 0, 0, 1, 0], (frames, 1))
    if lengths[0] == 1:
        poses = draw_track(rng, frames)
    for first in range(0, frames, _CHUNK):
        part = slice(first, first + _CHUNK)
        moves = np.stack([geometry.affine(pose, size) for pose in poses[part]])
        fgr, pha = (
            _fit(layer, size, moves, cover=False) for layer in people.open(person, own[part])
        )
        bgr = _fit(
            open_frames(scenes.frames(scene, behind[part]), "RGB"), size, np.eye(3), cover=True
        )
        com = (
            (bgr + (fgr.astype(np.float32) - bgr) * (pha / np.float32(255)))
            .round()
            .astype(np.uint8)
        )
        for layer, clip in (("com", com), ("fgr", fgr), ("pha", pha[..., 0])):
            (folder / layer).mkdir(parents=True, exist_ok=True)
            for number, pixels in enumerate(clip, first):
                Image.fromarray(pixels).save(folder / layer / f"{number:05d}.png", compress_level=1)
    return {
        "foreground": str(people.colour.frames(person, starts[:1])[0]),
        "background": str(scenes.frames(scene, starts[1:])[0]),
    }


def _fit(source: Source, size: Size, moves: np.ndarray, cover: bool) -> np.ndarray:
    scale = (max if cover else min)(size[0] / source.size[0], size[1] / source.size[1])
    return geometry.warp_clip(
        source,
        moves @ np.diag([scale, scale, 1]),
        Crop(size[1], size[0]),
        detail=min(source.size),
        border=cv2.BORDER_REPLICATE if cover else cv2.BORDER_CONSTANT,
    )
