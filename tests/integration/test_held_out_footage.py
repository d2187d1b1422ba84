"""What is held out of footage, and the labels that are stored of it."""

import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import mattekd
from mattekd import cli
from mattekd.config.settings import Settings
from mattekd.dataset.sampling import seeded
from mattekd.dataset.sources import pieces, split
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.dataset.sources.labels import Labelled, LabelStore, encoded, shown_to_teacher
from mattekd.dataset.sources.split import Split
from mattekd.errors import MattekdError
from mattekd.media.footage import Footage, Piece
from mattekd.storage.digests import digest_of_text
from mattekd.training.passes.sets import SetFinder, split_behind
from mattekd.workflows.footage.held_out import hold_out
from tests.support.keyer import write_footage
from tests.support.marks import slow
from tests.support.pictures import ALPHA, COLOUR, save
from tests.support.videos import write_video


def photograph(number, size=(96, 64)):
    blocks = seeded(number).integers(0, 256, (8, 12, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR)


def frames(chosen):
    return {(each.clip, number) for each in chosen for number in each.numbers}


class Lengths(SimpleNamespace):
    def __len__(self):
        return len(self.lengths)

    def file(self, clip):
        return SimpleNamespace(name=str(clip))


@pytest.fixture
def of_lengths(monkeypatch):
    """Return a function that makes footage of unlike clips, with no files."""
    monkeypatch.setattr(
        split, "clip_id", lambda footage, clip: digest_of_text(footage.lengths, clip)
    )
    for module in (pieces, split):
        monkeypatch.setattr(module, "middle_of", lambda _, n: seeded(n).integers(0, 256, (8, 8, 3)))
    return lambda lengths: Lengths(lengths=np.array(lengths), is_one_file=np.array(lengths) > 0)


@pytest.mark.parametrize("seed", [*range(12), *map(slow, range(12, 40))])
def test_no_held_out_frame_or_neighbour_is_trained_on(of_lengths, seed):
    rng = seeded(seed)
    videos, photographs = rng.choice([0, 1, 2, 3, 7, 80]), rng.choice([3, 7, 500])
    lengths = [*(2 ** rng.uniform(1, 14, videos)).astype(int), *[1] * photographs]
    footage, most = of_lengths(rng.permutation(lengths)), int(rng.choice([128, 500, 5000]))
    held = pieces.hold_out_footage(footage, Split())
    train, valid = pieces.choose_pieces(footage, held, most)
    report, free = pieces.scored(held, "report", 200), frames(pieces.trained_on(footage, held))
    assert train
    assert valid
    assert frames(train) <= free
    assert len(frames(train)) <= most
    for clip, number in frames([*valid, *report]):
        assert 0 <= number < footage.lengths[clip]
        assert not {(clip, number + step) for step in (-1, 0, 1)} & free
    for clip in np.flatnonzero(footage.lengths > 1800):
        assert sum(own == clip for own, _ in free) > 0.6 * footage.lengths[clip]


def test_validation_and_the_report_cover_every_long_recording(of_lengths):
    held = pieces.hold_out_footage(of_lengths([9000] * 3), Split())
    valid, report = (frames(pieces.scored(held, role, 200)) for role in ("valid", "report"))
    assert not valid & report
    for scored in (valid, report):
        assert len({(clip, number // 3000) for clip, number in scored}) == 9


def test_a_checkpoint_with_no_record_keeps_its_footage_apart(of_lengths):
    held = pieces.hold_out_footage(of_lengths([150] * 8 + [1] * 4), Split(by_position=True))
    assert frames(held) == {(9, 0)} | {(clip, n) for clip in (2, 6) for n in range(150)}
    assert pieces.scored(held, "report", 100) == [Piece(6, range(100)), Piece(9, range(1))]
    held = pieces.hold_out_footage(of_lengths([40, 40]), Split(by_position=True))
    assert held == [(0, "valid", range(10))]


def test_edited_copies_of_a_held_out_photograph_are_not_trained_on(tmp_path):
    for number in range(8):
        photograph(number).save(tmp_path / f"{number}.png")
        photograph(number, (72, 48)).save(tmp_path / f"small {number}.jpg")
    footage = Footage(tmp_path)
    held = pieces.hold_out_footage(footage, Split())
    taken, free = (
        {footage.file(each.clip).stem[-1] for each in chosen}
        for chosen in (held, pieces.trained_on(footage, held))
    )
    assert taken
    assert free == set("01234567") - taken


def test_a_black_picture_is_never_what_is_held_out(tmp_path):
    photograph(0).save(tmp_path / "person.png")
    for number in range(4):
        Image.new("RGB", (64 + number, 64)).save(tmp_path / f"{number}.png")
    footage, held = hold_out(tmp_path, Split())
    assert [footage.file(each.clip).name for each in held] == ["person.png"]


def test_folders_of_frames_are_held_out_whole(tmp_path):
    for take in range(4):
        save(tmp_path / f"take{take}/{{}}.png", [np.asarray(photograph(take))] * 5)
    assert [(h.role, h.numbers) for h in hold_out(tmp_path, Split()).held] == [("valid", range(5))]


def test_the_frame_size_is_that_of_most_frames(tmp_path):
    write_video(tmp_path / "a.mp4", [np.asarray(photograph(9, (1024, 64)))] * 8)
    for number in range(6):
        photograph(number).save(tmp_path / f"{number}.png")
    assert hold_out(tmp_path, Split()).size == (512, 32)


@pytest.fixture
def run(keyer, tmp_path):
    write_footage(tmp_path / "footage", 4, 0)

    def train(**own):
        places = {"unlabeled": tmp_path / "footage", "labels": tmp_path / "labels"}
        places |= {"checkpoint_dir": tmp_path / "run", "log_dir": tmp_path / "run"}
        small = {"resolution_lr": 64, "seq_length_lr": 2, "num_workers": 0, "resume": "auto"}
        network = {"model_variant": "tiny", "teacher_checkpoint": keyer, "backbone_weights": "none"}
        return mattekd.train(**places, **small, **network, **own, disable_mixed_precision=True)

    return train


def test_a_run_goes_on_after_files_are_added_and_labels_are_damaged(run, tmp_path):
    def reported():
        footage, held = hold_out(tmp_path / "footage", split_behind(tmp_path / "run"))
        return [(footage.file(each.clip).read_bytes(), each.role) for each in held]

    run(max_steps=1)
    before, labels = reported(), {p: p.read_bytes() for p in tmp_path.glob("labels/*/*.zip")}
    for number in range(20):
        write_video(tmp_path / f"footage/0 {number}.mp4", [np.asarray(photograph(number))] * 2)
    (tmp_path / "footage/broken.mp4").write_bytes(before[0][0][:900])
    for (path, whole), kept in zip(labels.items(), (0, 1000, -5, None), strict=True):
        path.write_bytes(whole[:kept] if kept is not None else whole[:99] + b"123" + whole[102:])
    assert run(max_steps=2).step == 2
    assert reported() == before
    assert all(path.stat().st_size == len(whole) for path, whole in labels.items())
    assert not any(path.read_bytes()[99:102] == b"123" for path in labels)


def test_labels_of_version_1_serve_only_the_picture_that_they_show(tmp_path):
    (tmp_path / "footage").mkdir()
    for name, number in (("a", 0), ("b", 1)):
        letterboxed = Image.new("RGB", (512, 384))
        letterboxed.paste(photograph(number, (512, 288)), (0, 48))
        letterboxed.save(tmp_path / f"footage/{name}.bmp")
    store = LabelStore(tmp_path, "t", Footage(tmp_path / "footage"))
    first, second = (Piece(clip, range(1)) for clip in (0, 1))
    content, (picture,) = store.footage.file(0).read_bytes(), shown_to_teacher(store.footage, first)
    key = b"range(0, 1)" + content[: 2**16] + content[-(2**16) :] + str(len(content)).encode()
    (tmp_path / "v1-t").mkdir()
    label = encoded([Labelled(picture, picture, picture[..., :1])])
    (tmp_path / f"v1-t/{hashlib.sha256(key).hexdigest()[:32]}.zip").write_bytes(label)
    assert store.take_over(first, [picture])
    assert not store.take_over(second, shown_to_teacher(store.footage, second))
    assert [store.has(piece, every_byte=True) for piece in (first, second)] == [True, False]

    store.path(first).write_bytes(label[:99] + b"123" + label[102:])
    with pytest.raises(MattekdError, match="made again"):
        store.read(first, [0])
    assert not store.has(first, every_byte=False)


def test_a_broken_video_of_a_labelled_set_is_left_out_and_listed(tmp_path):
    for name in "ab":
        write_video(tmp_path / f"people/fgr/{name}.mp4", COLOUR)
        write_video(tmp_path / f"people/pha/{name}.mp4", ALPHA)
        write_video(tmp_path / f"scenes/{name}.mp4", COLOUR)
    for broken in ("people/pha/a.mp4", "scenes/b.mp4"):
        (tmp_path / broken).write_text("damaged")
    folders = {"videomatte_dir": tmp_path / "people", "background_videos_dir": tmp_path / "scenes"}
    samples = SetFinder(Settings(**folders), Split()).matting()["lr"]
    kept = samples.people.colour, samples.people.alpha, *samples.backgrounds
    assert [(len(each), each.file(0).stem) for each in kept] == [(1, "b"), (1, "b"), (1, "a")]
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in folders.items()]
    with pytest.raises(SystemExit, match="2 problem"):
        cli.main(["check-data", *flags, "--passes=matting", f"--sheet={tmp_path}/sheet.png"])


def test_masks_of_0_and_1_among_full_mattes_are_read_as_stills_and_refused_as_clips(tmp_path):
    for clip, white in enumerate((255, 255, 1)):
        save(tmp_path / f"set/img/{clip}/{{}}.png", COLOUR[:2])
        save(tmp_path / f"set/pha/{clip}/{{}}.png", ALPHA[:2] // 255 * white)
    _, matte = find_foregrounds(tmp_path / "set", stills=True).open(4, np.arange(1))
    assert (matte.decode(matte.frames[0], 1) == ALPHA[0]).all()
    flags = [f"--videomatte-dir={tmp_path}/set", "--passes=matting", f"--sheet={tmp_path}/s.png"]
    with pytest.raises(SystemExit, match="1 problem"):
        cli.main(["check-data", *flags])
