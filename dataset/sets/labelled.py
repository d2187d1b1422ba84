"""Footage with a teacher's stored mattes, in whole frames as a network meets them in use."""

from collections.abc import Sequence

import cv2
import numpy as np

from mattekd.dataset.augment import geometry, hardening
from mattekd.dataset.sampling import Crop, Rng, Sample, back_and_forth
from mattekd.dataset.sources.identity import clips_id
from mattekd.dataset.sources.labels import Labelled, LabelStore
from mattekd.media.footage import Piece
from mattekd.media.frames import Source, open_frames
from mattekd.media.images import Size
from mattekd.media.index import Clips
from mattekd.storage.digests import digest_of_text

_VIDEO_SHARE = 0.4
_PASTE_CHANCE, _EMPTY_CHANCE, _HARD_CHANCE = 0.4, 0.2, 0.5
_CLUTTER_CHANCE, _CLOTHES_CHANCE = 0.5, 0.4
_MOST_ZOOM = 1.6
_MOST_SCENE_ZOOM = 1.8
"""Samples are smaller than the frames in use, and it is large things that pass for people."""
_SHAPES = ((9 / 16, 1), (9 / 16, 1), (3 / 4, 3 / 4), (7 / 8, 5 / 8))
"""Heights and widths of equal area, as shares of the long side of a wide frame."""
_LARGEST_SAMPLE = 384
"""Larger ones would magnify most labels. They take longer, and teach no better."""


def draw_whole_frame(rng: Rng, size: int) -> Crop:
    shape, size = _SHAPES[rng.integers(len(_SHAPES))], min(size, _LARGEST_SAMPLE)
    return Crop(*(max(round(share * size / 4), 8) * 4 for share in shape))


class HeldOutFootage:
    """Samples of `img`, `fgr` and `pha`, each a whole piece as it was labelled."""

    def __init__(self, store: LabelStore, pieces: Sequence[Piece], size: int) -> None:
        self.store, self.pieces, self.size = store, pieces, size

    def __len__(self) -> int:
        return len(self.pieces)

    def describe(self, index: int) -> str:
        return str(self.store.footage.file(self.pieces[index].clip))

    def fingerprint(self) -> str:
        return digest_of_text(
            self.store.folder.name, sorted(self.store.path(p).name for p in self.pieces)
        )

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample:
        places = range(len((piece := self.pieces[index]).numbers))
        frames = self.store.read(piece, places)
        layers = zip(*(frames[place] for place in places), strict=True)
        return dict(zip(Labelled._fields, map(np.stack, layers), strict=True))


class LabelledFootage(HeldOutFootage):
    """The same, augmented: as filmed, with the people pasted on another scene, or with nobody."""

    def __init__(
        self,
        store: LabelStore,
        pieces: Sequence[Piece],
        backgrounds: Sequence[Clips],
        size: int,
        frames: int,
    ) -> None:
        """With no backgrounds, scenes come from the footage, and their people count too."""
        videos = [piece for piece in pieces if len(piece.numbers) > 1]
        wanted = (len(pieces) - len(videos)) * _VIDEO_SHARE / (1 - _VIDEO_SHARE)
        # Photographs are cheaper to label, and would otherwise crowd the videos out.
        repeats = min(int(wanted / max(len(videos), 1)), 32)
        super().__init__(store, [*pieces, *videos * (repeats - 1)], size)
        self.backgrounds, self._frames = backgrounds, frames

    def fingerprint(self) -> str:
        return digest_of_text(super().fingerprint(), *map(clips_id, self.backgrounds))

    def load(self, index: int, rng: Rng, crop: Crop, frames: int | None = None) -> Sample:
        frames = frames or self._frames
        stored = self._draw_frames(self.pieces[index], rng, frames)
        pastes = rng.random() < _PASTE_CHANCE or _zoom_to_fill(stored[0], crop) > _MOST_ZOOM
        if rng.random() < _EMPTY_CHANCE and (scene := self._empty(rng, stored, crop)) is not None:
            if rng.random() < _CLOTHES_CHANCE:
                hardening.lay_out_clothes(rng, scene, stored[0].img, stored[0].pha)
            img, fgr, pha = scene, scene.copy(), np.zeros_like(scene[..., :1])
        elif pastes and stored[0].has_clear_person:
            fgr, pha = _pasted(rng, stored, crop)
            _vary_colour(rng, fgr)
            img, fgr, pha = self._on_a_scene(rng, fgr, pha, crop)
        else:
            img, fgr, pha = _as_filmed(rng, stored, crop)
        _vary_colour(rng, img, fgr)
        if rng.random() < _HARD_CHANCE:
            hardening.film_badly(rng, img, fgr)
        return {"img": img, "fgr": fgr, "pha": pha}

    def _draw_frames(self, piece: Piece, rng: Rng, frames: int) -> list[Labelled]:
        length, speed = len(piece.numbers), rng.choice((1, 1, 2))
        places = back_and_forth(rng.integers(2 * length) + speed * np.arange(frames), length)
        stored = self.store.read(piece, places.tolist())
        return [stored[place] for place in places]

    def _on_a_scene(
        self, rng: Rng, fgr: np.ndarray, pha: np.ndarray, crop: Crop
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not self.backgrounds:
            other = self._draw_frames(self.pieces[int(rng.integers(len(self)))], rng, len(fgr))
            scene, behind_fgr, behind_pha = _as_filmed(rng, other, crop)
            showing = (behind_pha * ((255 - pha) / np.float32(255))).round().astype(np.uint8)
            return (
                _blend(fgr, pha, scene, 255 - pha),
                _blend(fgr, pha, behind_fgr, showing),
                pha + showing,
            )
        scene = self._scene(rng, crop, len(fgr))
        return _blend(fgr, pha, scene, 255 - pha), fgr, pha

    def _empty(self, rng: Rng, stored: list[Labelled], crop: Crop) -> np.ndarray | None:
        """Return the room beside the people, which is what a user's will be like, or a scene."""
        columns = beside_people(np.max([frame.pha for frame in stored], axis=0))
        if columns is None or (self.backgrounds and rng.random() < 0.5):
            return self._scene(rng, crop, len(stored)) if self.backgrounds else None
        strips = [np.ascontiguousarray(frame.img[:, columns]) for frame in stored]
        height, width = strips[0].shape[:2]
        scale, moves = crop.height / height * rng.uniform(1, 1.6), rng.random() < 0.3
        matrices = _placed(rng, (width, height), crop, scale, len(stored), moves)
        return _warp(strips, matrices, crop, cv2.BORDER_REFLECT)

    def _scene(self, rng: Rng, crop: Crop, frames: int) -> np.ndarray:
        scene = self._background(rng, crop, frames)
        for _ in range(rng.integers(1, 3) if rng.random() < _CLUTTER_CHANCE else 0):
            hardening.clutter(rng, scene, self._background(rng, crop, 1)[0])
        return scene

    def _background(self, rng: Rng, crop: Crop, frames: int) -> np.ndarray:
        kind = self.backgrounds[int(rng.integers(len(self.backgrounds)))]
        length = kind.lengths[clip := int(rng.integers(len(kind)))]
        numbers = back_and_forth(rng.integers(length) + np.arange(frames), length)
        source = open_frames(kind.frames(clip, numbers), "RGB")
        scale = max(np.divide(crop[::-1], source.size)) * rng.uniform(1, _MOST_SCENE_ZOOM)
        matrices = _placed(rng, source.size, crop, scale, frames, moves=rng.random() < 0.3)
        scene = geometry.warp_clip(
            source, matrices, crop, detail=self.size, border=cv2.BORDER_REFLECT
        )
        _vary_colour(rng, scene)
        return scene


def beside_people(alpha: np.ndarray) -> slice | None:
    """Return the wider side of a picture that shows nobody, if that is a quarter of its height."""
    (height, width), taken = alpha.shape[:2], np.flatnonzero(alpha.max(0) > 16)
    if not len(taken):  # The teacher may have missed someone.
        return None
    margin = height // 20
    left, right = taken[0] - margin, width - 1 - taken[-1] - margin
    if 4 * max(left, right) < height:
        return None
    return slice(left) if left > right else slice(width - right, width)


def _zoom_to_fill(frame: Labelled, crop: Crop) -> float:
    """Return by how much a picture as high as the crop must grow to fill its width too."""
    height, width = frame.pha.shape[:2]
    return max(crop.width / crop.height * height / width, 1)


def _as_filmed(rng: Rng, stored: list[Labelled], crop: Crop) -> list[np.ndarray]:
    """Fill the crop. Mirrored scraps of people at its sides would teach false blobs there."""
    height, width = stored[0].pha.shape[:2]
    zoom = min(_zoom_to_fill(stored[0], crop), _MOST_ZOOM)
    scale = crop.height / height * max(rng.uniform(1, 1.3), zoom)
    moves = rng.random() < (0.7 if stored[0] is stored[-1] else 0.2)
    matrices = _placed(rng, (width, height), crop, scale, len(stored), moves)
    return [_warp(layer, matrices, crop, cv2.BORDER_REFLECT) for layer in zip(*stored, strict=True)]


def _pasted(rng: Rng, stored: list[Labelled], crop: Crop) -> tuple[np.ndarray, np.ndarray]:
    """Return the people alone, standing on the crop's lower edge."""
    height, width = stored[0].pha.shape[:2]
    scale = crop.height / height * rng.uniform(0.65, 1.3)
    matrices = _placed(rng, (width, height), crop, scale, len(stored), moves=rng.random() < 0.7)
    _, fgr, pha = zip(*stored, strict=True)
    return _warp(fgr, matrices, crop, cv2.BORDER_REFLECT), _warp(pha, matrices, crop)


def _placed(rng: Rng, size: Size, crop: Crop, scale: float, frames: int, moves: bool) -> np.ndarray:
    """Return (T, 3, 3) that put a picture in the crop. If it is too high, it loses feet first."""
    spare_width, spare_height = np.subtract(crop[::-1], np.multiply(size, scale))
    down = spare_height * (0.55 if spare_height > 0 else rng.uniform(-0.5, 0.1))
    place = geometry.shift(rng.uniform(-0.5, 0.5) * spare_width, down) @ geometry.mirror(rng)
    # A sway keeps its speed, and the picture in view, however long the clip is.
    phases = rng.uniform(0, 7, 5) + rng.uniform(0.03, 0.4, 5) * np.arange(frames)[:, None] * moves
    poses = np.sin(phases) * rng.uniform(0, 1, 5) * (6, 0.08, 0.03, 0.05, 3) + (0, 0, 0, 1, 0)
    poses[:, 3] *= scale
    return place @ np.stack([geometry.affine(pose, size) for pose in poses])


def _warp(
    layer: Sequence[np.ndarray], matrices: np.ndarray, crop: Crop, border: int = cv2.BORDER_CONSTANT
) -> np.ndarray:
    pictures, (height, width) = {id(each): each for each in layer}, layer[0].shape[:2]
    source = Source([id(each) for each in layer], (width, height), lambda key, _: pictures[key])
    return geometry.warp_clip(source, matrices, crop, detail=max(height, width), border=border)


def _blend(
    first: np.ndarray, first_share: np.ndarray, second: np.ndarray, second_share: np.ndarray
) -> np.ndarray:
    shares = (share.astype(np.float32) for share in (first_share, second_share))
    frames = zip(first, second, *shares, strict=True)
    return np.stack([cv2.blendLinear(*frame) for frame in frames])


def _vary_colour(rng: Rng, *clips: np.ndarray) -> None:
    """Give all frames one change of exposure, white balance, saturation and black level."""
    if rng.random() < 0.5:
        gains, saturation = (
            np.exp(rng.normal(0, 0.2) + rng.normal(0, 0.06, 3)),
            rng.uniform(0.6, 1.3),
        )
        mixing = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) / 3)
        matrix = np.column_stack([mixing, np.full(3, rng.normal(0, 8))])
        for frame in (frame for clip in clips for frame in clip):
            cv2.transform(frame, matrix, dst=frame)
