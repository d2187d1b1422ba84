"""--labels: the teacher mattes the footage once, and the ranks share the work."""

import hashlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from mattekd.config.sections.distillation import PICTURE_TEACHER_SETTINGS
from mattekd.config.settings import Settings
from mattekd.console import ProgressBar
from mattekd.cores import usable_cores
from mattekd.dataset.sets.labelled import HeldOutFootage, LabelledFootage
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.dataset.sources.labels import Labelled, LabelStore, encoded, shown_to_teacher
from mattekd.dataset.sources.pieces import choose_pieces, frames_in
from mattekd.dataset.unreadable import by_file, require_readable
from mattekd.distill.teachers.failures import FAILED, not_finite
from mattekd.distill.teachers.frozen import Teacher
from mattekd.errors import MattekdError, listing
from mattekd.inference.in_torch import to_bytes, to_floats
from mattekd.media.footage import Footage, Piece, spread
from mattekd.model import MattingNetwork
from mattekd.model.parts import Call, Mode, Tappable
from mattekd.storage.digests import digest_of_weights
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.passes.sets import Sets
from mattekd.training.teachers import TeacherSource

log = logging.getLogger(__name__)

_FIRST_LOOK, _LEAST_PEOPLED = 100, 0.1
"""Of so many pieces, this share must show someone."""
_TRIAL_FRAMES = 48
_MOST_THREADS = 8
"""They decode and encode beside the teacher, which on a GPU takes far less time."""


class LabellingStoppedError(Exception):
    """The ranks have agreed to stop. What was labelled is kept."""


class Labeller(NamedTuple):
    """The teacher whose mattes are stored."""

    network: Tappable
    source: TeacherSource

    def fingerprint(self, settings: Settings) -> str:
        """Tell its labels from another teacher's."""
        shaping = [getattr(settings, n) for n in ("teacher_size", *PICTURE_TEACHER_SETTINGS)]
        digest = hashlib.sha256(repr(shaping).encode())
        if (path := self.source.fetch()).is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        else:
            digest.update(digest_of_weights(self.network.state_dict()).encode())
        for checksum in self.source.files()[path.is_file() :]:
            digest.update(checksum.encode())
        return digest.hexdigest()[:16]


def labelled_sets(
    settings: Settings,
    opened: Sets,
    teacher: Labeller,
    cluster: Cluster,
    interrupted: Callable[[], bool] | None,
    cleanup: ExitStack,
) -> Sets:
    """Make the missing labels. Return `unlabeled`, and `valid` if none is open. A collective."""
    root, most_frames = settings.labels, settings.max_labelled_frames
    unlabelled = opened["unlabeled"]
    assert root is not None
    assert isinstance(unlabelled, UnlabeledSet)
    if interrupted is None:
        root = Path(cleanup.enter_context(TemporaryDirectory(prefix="mattekd-")))
        most_frames = min(most_frames, _TRIAL_FRAMES)
        log.warning("This trial labels only a few frames, so its epoch is shorter than the run's.")
    footage = unlabelled.footage
    store = LabelStore(root, cluster.broadcast(teacher.fingerprint(settings)), footage)
    train, valid = choose_pieces(footage, unlabelled.held, most_frames)
    network = Teacher(teacher.network, settings.teacher_size).to(cluster.device)
    labeller = _Labelling(store, network, cluster, interrupted or (lambda: False))
    validates = not settings.disable_validation and "valid" not in opened

    first = labeller.label(train[:_FIRST_LOOK], "Looking for people in", every_byte=True)
    if labeller.failed and not first:
        raise MattekdError(f"{teacher.source.title} {FAILED} on all of {labeller.failed_files()}.")
    with cluster.together("reading labels"):
        peopled = sum(store.read(piece, [0])[0].has_person for piece in first)
        if first and peopled < _LEAST_PEOPLED * len(first):
            raise MattekdError(
                f"The teacher finds a person in only {peopled} of {len(first)} samples of "
                f"{footage.root}. A student can learn only from footage that shows people."
            )
    train = first + labeller.label(train[_FIRST_LOOK:], "Labelling")
    valid = labeller.label(valid, "Labelling held-out", every_byte=True) if validates else []
    network.cpu()  # The student is refitted and paired with it there.
    if labeller.failed:
        what = f"{teacher.source.title} {FAILED} on {labeller.failed_files()}"
        log.warning("%s. Those frames are left out.", what)
    require_readable(labeller.problems.values(), len(train), settings.max_unreadable_share)
    for problem in by_file(labeller.problems.values()).values():
        log.warning("%s It is left out.", problem)

    scenes, size = unlabelled.backgrounds or (), settings.resolution_lr
    sets: Sets = {"unlabeled": LabelledFootage(store, train, scenes, size, settings.seq_length_lr)}
    if valid:
        longest = max(max(store.read(piece, [0])[0].pha.shape) for piece in valid)
        sets["valid"] = HeldOutFootage(store, valid, longest)
    elif validates:
        log.warning(
            "There is too little footage to hold any out, or an earlier run has trained on all of "
            "it, so there is no validation."
        )
    return sets


def seconds_beside_teacher(footage: Footage) -> float:
    """Time what decoding and encoding add to the labelling of a frame."""
    start, frames = time.perf_counter(), 0
    for clip in spread(range(len(footage)), 4):
        piece = Piece(clip, range(footage.lengths[clip])[:8])  # Others may lie far from a keyframe.
        with suppress(MattekdError):
            pictures = shown_to_teacher(footage, piece)
            encoded(Labelled(each, each, each[..., :1]) for each in pictures)
            frames += len(pictures)
    return (time.perf_counter() - start) / max(frames, 1) / _threads()


def _threads() -> int:
    return min(usable_cores(), _MOST_THREADS)


class _Labelling:
    def __init__(
        self,
        store: LabelStore,
        teacher: Teacher,
        cluster: Cluster,
        interrupted: Callable[[], bool],
    ) -> None:
        self._store, self._teacher = store, teacher
        self._cluster, self._interrupted = cluster, interrupted
        self.problems: dict[Piece, str] = {}
        self.failed: set[Piece] = set()
        """Those on which the teacher has failed."""

    def failed_files(self) -> str:
        return listing(sorted({self._store.footage.file(piece.clip) for piece in self.failed}))

    def label(self, pieces: Sequence[Piece], doing: str, every_byte: bool = False) -> list[Piece]:
        """Return those of the pieces that could be read, once every node has their labels."""
        cluster = self._cluster
        own_node = next(node for node in cluster.nodes if cluster.rank in node)
        # The second round finds nothing to do where the nodes share a disk.
        for team in (list(range(cluster.world_size)), own_node):
            share = pieces[team.index(cluster.rank) :: len(team)]
            self._label_share([p for p in share if self._is_missing(p, every_byte)], doing)
            for problems, failed in cluster.gather((self.problems, self.failed)):
                self.problems |= problems
                self.failed |= failed
        return [piece for piece in pieces if self._is_usable(piece)]

    def _is_usable(self, piece: Piece) -> bool:
        return piece not in self.problems and piece not in self.failed

    def _is_missing(self, piece: Piece, every_byte: bool) -> bool:
        self._cluster.watchdog.note("looking for labels")
        return self._is_usable(piece) and not self._store.has(piece, every_byte)

    def _label_share(self, share: list[Piece], doing: str) -> None:
        cluster, frames = self._cluster, frames_in(share)
        rounds, threads = max(cluster.gather(len(share))), _threads()
        if not rounds:
            return
        log.info("%s footage: %d frames.", doing, sum(cluster.gather(frames)))
        with (
            ProgressBar(0, frames, disable=cluster.rank > 0) as bar,
            ThreadPoolExecutor(threads) as pool,
        ):
            reads = deque(pool.submit(self._read, piece) for piece in share[:threads])
            writes = deque[Future[None]]()
            for number in range(rounds):
                if self._interrupted():
                    raise LabellingStoppedError
                with cluster.together("labelling footage"):
                    for later in share[number + threads : number + threads + 1]:
                        reads.append(pool.submit(self._read, later))
                    for piece in share[number : number + 1]:
                        labelled = list(self._matted(pictures := reads.popleft().result()))
                        if len(labelled) < len(pictures):
                            self.failed.add(piece)
                        elif labelled:
                            writes.append(pool.submit(self._store.write, piece, labelled))
                        bar.update(len(piece.numbers))
                    while len(writes) > (threads if number < rounds - 1 else 0):
                        writes.popleft().result()

    def _read(self, piece: Piece) -> list[np.ndarray]:
        """Return the pictures that the teacher has to matte: none, if they need or allow none."""
        try:
            pictures = shown_to_teacher(self._store.footage, piece)
        except MattekdError as error:
            self.problems[piece] = str(error)
            return []
        return [] if self._store.take_over(piece, pictures) else pictures

    @torch.inference_mode()
    def _matted(self, pictures: list[np.ndarray]) -> Iterator[Labelled]:
        """Stop early if the teacher fails."""
        call = Call(Mode.MATTING)
        # An opaque teacher may hand no states back, so it must see the piece at once.
        step = 1 if isinstance(self._teacher.network, MattingNetwork) else max(len(pictures), 1)
        for first in range(0, len(pictures), step):
            shown = pictures[first : first + step]
            prediction = self._teacher(to_floats(shown, self._cluster.device)[None], call)
            if not_finite([prediction.fgr, prediction.pha, *prediction.rec]).any():
                return
            call = call._replace(rec=tuple(prediction.rec))
            fgr, pha = (to_bytes(clip[0].float()) for clip in (prediction.fgr, prediction.pha))
            yield from map(Labelled, shown, fgr, pha)
