"""What the one reader of footage takes a folder to hold."""

from itertools import pairwise

import numpy as np
import pytest

from mattekd import MattekdError
from mattekd.dataset.sources.identity import frames_id
from mattekd.dataset.unreadable import require_readable
from mattekd.media.footage import Footage, Piece, sample, spread_runs
from tests.support.pictures import pan, photographs, save, scene
from tests.support.videos import number_shown, numbered_frames, write_video


def lengths(footage):
    return {footage.names[clip]: footage.lengths[clip] for clip in range(len(footage))}


def test_videos_frames_and_stills_are_found_side_by_side_at_any_depth(tmp_path, caplog):
    write_video(tmp_path / "day/a.mp4", numbered_frames(5))
    save(tmp_path / "day/cover.jpg", photographs(1))
    save(tmp_path / "day/take/{:04}.png", pan(0))
    save(tmp_path / "day/take/poster.png", photographs(1))
    save(tmp_path / "IMG_{:04}.jpg", photographs(2))
    assert lengths(Footage(tmp_path)) == {
        "day/a.mp4": 5,
        "day/cover.jpg": 1,
        "day/take": 8,
        "day/take/poster.png": 1,
        "IMG_0000.jpg": 1,
        "IMG_0001.jpg": 1,
    }
    assert not caplog.messages


@pytest.mark.parametrize("pattern", ["{:05}.png", "IMG_{:04}.jpg", "shot_{}_v2.png"])
@pytest.mark.parametrize(
    "look",
    [lambda p: p, lambda p: p // 8, lambda p: np.pad(p, ((6, 6), (0, 0), (0, 0)))],
    ids=["plain", "dark", "letterboxed"],
)
def test_numbered_pictures_of_one_size_are_told_by_content(tmp_path, pattern, look):
    save(tmp_path / "frames" / pattern, map(look, pan(0)))
    save(tmp_path / "photos" / pattern, map(look, photographs()))
    assert Footage(tmp_path / "frames").lengths.tolist() == [8]
    assert Footage(tmp_path / "photos").lengths.tolist() == [1] * 8
    assert Footage(tmp_path / "frames", "photos").lengths.tolist() == [1] * 8
    assert Footage(tmp_path / "photos", "frames").lengths.tolist() == [8]


def test_takes_in_one_folder_are_clips_of_their_own_but_seconds_are_not(tmp_path):
    for take in range(3):
        save(tmp_path / f"takes/take{take}_{{}}.png", pan(take))
    assert Footage(tmp_path / "takes").lengths.tolist() == [8] * 3
    for second, frame in enumerate(pan(0), 56):
        save(tmp_path / f"timed/12-{second // 60:02}-{second % 60:02}.png", [frame])
    assert Footage(tmp_path / "timed").lengths.tolist() == [8]


def test_a_broken_frame_or_one_of_another_size_does_not_cost_the_clip(tmp_path):
    save(tmp_path / "{}.png", [*pan(0, 20), scene(0)])
    (tmp_path / "0.png").write_bytes(b"")
    footage = Footage(tmp_path)
    assert (lengths(footage), list(footage.left_out)) == ({".": 19, "20.png": 1}, ["0.png"])


def test_what_cannot_be_used_is_named_and_the_rest_is_read(tmp_path, caplog):
    whole = write_video(tmp_path / "a.mp4", numbered_frames(30), muxer={"movflags": "faststart"})
    (tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[:-500])
    save(tmp_path / "icon.png", [scene(0)[:8, :8]])
    for name in ("empty.jpg", "raw.braw", "phone.heic"):
        (tmp_path / name).touch()
    footage = Footage(tmp_path)
    assert lengths(footage) == {"a.mp4": 30}
    assert set(footage.left_out) == {"cut.mp4", "empty.jpg", "icon.png"}
    assert all(file.name in caplog.text for file in tmp_path.iterdir() if file != whole)
    whole.unlink()
    with pytest.raises(MattekdError, match="is cut off"):
        Footage(tmp_path)


def test_a_piece_of_a_folder_is_known_by_its_own_frames(tmp_path):
    save(tmp_path / "{}.png", pan(0))
    before = [frames_id(Footage(tmp_path), 0, numbers) for numbers in (range(4), range(4, 8))]
    save(tmp_path / "7.png", pan(0, 9)[8:])
    assert frames_id(Footage(tmp_path), 0, range(4)) == before[0]
    assert frames_id(Footage(tmp_path), 0, range(4, 8)) != before[1]


def test_a_sample_comes_from_every_clip_and_from_all_over_a_long_one(tmp_path):
    write_video(tmp_path / "long.mp4", numbered_frames(200))
    write_video(tmp_path / "short.mp4", numbered_frames(3))
    footage = Footage(tmp_path)
    pieces = sample(footage.whole().pieces, 5, 10)
    assert pieces == [*(Piece(0, range(n, n + 10)) for n in (20, 70, 120, 170)), Piece(1, range(3))]
    assert [number_shown(frame) for frame in footage.read(pieces[2])] == list(range(120, 130))


def test_runs_lie_inside_the_clip_and_never_overlap():
    for length, count, frames in np.random.default_rng(0).integers(1, 60, (500, 3)).tolist():
        runs = spread_runs(length, count, frames)
        assert len(runs) == max(min(count, length // frames), 1)
        assert 0 <= runs[0].start < runs[-1].stop <= length
        assert all(first.stop <= second.start for first, second in pairwise(runs))


@pytest.mark.parametrize(("allowed", "share"), [(0, 0), (3, 0.001), (13, 0.1)])
def test_three_and_a_share_may_be_unreadable(allowed, share):
    problems = [f"Cannot read {n}: no frame {frame}." for n in range(allowed) for frame in (1, 2)]
    require_readable(problems, 100, share)
    with pytest.raises(MattekdError, match=r"Cannot read a\. .* --max-unreadable-share"):
        require_readable([*problems, "Cannot read a."], 100, share)
