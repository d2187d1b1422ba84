"""Frame n is the n-th frame that a player shows, for every reader."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mattekd import MattekdError
from mattekd.dataset import checks
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.media.footage import Footage
from mattekd.media.frames import count_frames, open_frames
from mattekd.media.images import read_image
from mattekd.media.track import VideoTrack
from mattekd.media.video import VideoFrame
from tests.support.fields import write_fields
from tests.support.videos import (
    counting_frames,
    frames_of,
    number_shown,
    numbered_frames,
    write_video,
)

CONTAINERS = {
    "libx264": ("mp4", "mov", "mkv", "avi", "ts", "m2ts", "flv"),
    "libx265": ("mp4", "mkv", "ts"),
    "mpeg4": ("avi", "mp4", "mkv"),
    "mpeg2video": ("mpg", "ts", "mov", "mxf"),
    "libvpx": ("webm",),
    "libvpx-vp9": ("webm", "mp4"),
    "mjpeg": ("avi", "mov"),
    "prores_ks": ("mov",),
    "ffv1": ("mkv", "avi"),
    "wmv2": ("wmv",),
}
PIXELS = {"mjpeg": "yuvj420p", "prores_ks": "yuv422p10le"}
WITH_B_FRAMES = ("libx264", "libx265", "mpeg4", "mpeg2video")


def by_number(frames):
    source = open_frames(frames, "RGB")
    return [number_shown(source.decode(frame, 1)) for frame in frames]


def assert_every_reader_shows(path, expected):
    assert [number_shown(frame.pixels) for frame in frames_of(path)] == expected
    clips = Footage(path.parent)
    assert clips.lengths.tolist() == [len(expected)]
    rng = np.random.default_rng(len(expected))
    runs = [first + np.arange(3) for first in rng.integers(len(expected) - 2, size=5)]
    for numbers in (*runs, rng.integers(len(expected), size=5), range(len(expected))):
        assert by_number(clips.frames(0, numbers)) == [expected[n] for n in numbers]


@pytest.fixture
def decoded(monkeypatch):
    """A list that grows by one for each frame that any decoder puts out."""
    seen, decode = [], VideoTrack.decode
    monkeypatch.setattr(VideoTrack, "decode", lambda *a: (seen.append(1) or f for f in decode(*a)))
    return seen


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("codec", "suffix"), [(c, s) for c in CONTAINERS for s in CONTAINERS[c]])
def test_every_reader_returns_frame_n_for_n(tmp_path, codec, suffix, seed):
    rng = np.random.default_rng([seed, *f"{codec}{suffix}".encode()])
    count, constant = int(rng.integers(30, 60)), seed == 0 or suffix == "mxf"
    rate = 25 if suffix == "mxf" else rng.choice([24, 25, 60, Fraction(30000, 1001)])
    steps = rng.choice([1] if constant else [1, 1, 1, 1, 2, 3, 12], count)
    times = (np.cumsum(steps) - steps[0]).tolist()
    options = {
        "g": str(rng.choice([4, 9, 16, 250])),
        "bf": str(rng.choice([0, 2, 3]) if codec in WITH_B_FRAMES else 0),
        "x264-params": f"open-gop={rng.integers(2)}:b-adapt=0:scenecut=0",
        "x265-params": "log-level=none:pools=1",
    }
    if codec.startswith("libx"):
        options["preset"] = "veryfast"
    path = write_video(
        *(tmp_path / f"a.{suffix}", numbered_frames(count), codec, PIXELS.get(codec, "yuv420p")),
        rate=rate,
        times=times,
        tick=1 / Fraction(rate),
        options=options,
    )
    assert_every_reader_shows(path, list(range(count)))
    if constant or suffix not in ("avi", "wmv", "mpg"):  # These do not store each frame's time.
        frames = frames_of(path)
        shown = [float(frame.time - frames[0].time) for frame in frames]
        assert shown == pytest.approx([float(time / rate) for time in times], abs=2e-3)


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [
        *(("libx264", suffix) for suffix in ("h264", "f4v", "3g2", "m2t")),
        *(("mpeg2video", suffix) for suffix in ("m2v", "vob")),
        ("libx265", "hevc"),
        ("wmv2", "asf"),
        ("rawvideo", "y4m"),
    ],
)
def test_rarer_containers_and_bare_streams_are_numbered_too(tmp_path, codec, suffix):
    options = {"x265-params": "log-level=none:pools=1"}
    path = write_video(
        tmp_path / f"a.{suffix}", numbered_frames(30), codec, rate=25, options=options
    )
    assert_every_reader_shows(path, list(range(30)))
    frames, seconds = frames_of(path), 29 / 25
    if suffix == "vob":  # It has one time stamp in 2 kB, which FFmpeg may give to the wrong frame.
        with av.open(str(path)) as container:
            first, *_, last = container.decode(video=0)
        seconds = last.time - first.time
    assert frames[-1].time - frames[0].time == pytest.approx(seconds, abs=2e-3)


@pytest.mark.parametrize("hidden", [3, 7, 16])
@pytest.mark.parametrize("open_gop", [0, 1])
def test_an_edit_list_hides_frames(tmp_path, hidden, open_gop):
    times = [100 * (n - hidden) for n in range(50)]
    options = {"x264-params": f"open-gop={open_gop}:b-adapt=0"}
    path = write_video(tmp_path / "a.mp4", numbered_frames(50), times=times, options=options)
    assert_every_reader_shows(path, list(range(hidden, 50)))


@pytest.mark.parametrize("edits", [[(3, 12), (30, 45)], [(30, 45), (2, 20)], [(0, 20), (10, 33)]])
def test_an_edit_list_cuts_moves_and_repeats(tmp_path, edits):
    path = write_video(tmp_path / "a.mp4", numbered_frames(50), muxer={"movie_timescale": "1000"})
    with av.open(str(path)) as container:
        ticks = int(1 / container.streams.video[0].time_base / 10)
    content = bytearray(path.read_bytes())
    count = content.rindex(b"elst") + 8
    delay = int.from_bytes(content[count + 8 : count + 12])
    entries = (struct.pack(">III", 100 * (b - a), delay + a * ticks, 1 << 16) for a, b in edits)
    content[count : count + 16] = struct.pack(">I", 2) + b"".join(entries)
    for box in (b"moov", b"trak", b"edts", b"elst"):  # Each is one entry longer.
        size = slice(content.rindex(box) - 4, content.rindex(box))
        content[size] = struct.pack(">I", int.from_bytes(content[size]) + 12)
    path.write_bytes(content)
    assert_every_reader_shows(path, [n for edit in edits for n in range(*edit)])


@pytest.mark.parametrize(("codec", "suffix"), [("libx264", "ts"), ("mpeg2video", "mpg")])
def test_joined_streams_play_one_after_the_other(tmp_path, codec, suffix):
    path, frames = tmp_path / f"a.{suffix}", numbered_frames(75)
    parts = [
        write_video(
            *(path, frames[25 * part : 25 * part + 25], codec),
            rate=25,
            times=list(range(start, start + 25)),
            tick=Fraction(1, 25),
        ).read_bytes()
        for part, start in enumerate([0, 0, 9000])
    ]
    path.write_bytes(b"".join(parts))
    assert_every_reader_shows(path, list(range(75)))
    # A program stream stamps few of its frames, and FFmpeg's guess for the others may skip one.
    steps = set(np.diff([25 * frame.time for frame in frames_of(path)]))
    assert steps <= ({1} if suffix == "ts" else {1, 2})


@pytest.mark.parametrize("suffix", ["ts", "mkv"])
@pytest.mark.parametrize("params", ["scenecut=0", "open-gop=1:b-adapt=0", "intra-refresh=1"])
def test_a_recording_may_begin_between_keyframes(tmp_path, suffix, params):
    whole = tmp_path / f"a.{suffix}"
    write_video(whole, numbered_frames(60), options={"x264-params": params})
    (path := tmp_path / "late" / whole.name).parent.mkdir()
    with av.open(str(whole)) as source, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[3:-1]:
            packet.stream = stream
            output.mux(packet)
    shown = [number_shown(frame.pixels) for frame in frames_of(path)]
    assert shown == list(range(shown[0], 60))
    assert_every_reader_shows(path, shown)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_is_a_clip(tmp_path, suffix):
    pictures = [Image.fromarray(frame) for frame in numbered_frames(9)]
    (path := tmp_path / f"fgr/a.{suffix}").parent.mkdir()
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=[40, 90, 20] * 3)
    assert_every_reader_shows(path, list(range(9)))
    assert [1000 * frame.time for frame in frames_of(path)][:4] == [0, 40, 130, 150]
    (tmp_path / "pha/a").mkdir(parents=True)
    for number, picture in enumerate(pictures):
        picture.convert("L").save(tmp_path / f"pha/a/{number}.png")
    for layer in find_foregrounds(tmp_path, stills=False).open(0, np.array([7, 2])):
        assert [number_shown(layer.decode(frame, 1)) for frame in layer.frames] == [7, 2]
    with pytest.raises(MattekdError, match="is an animation"):
        read_image(path, "RGB")


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_and_mirrored_as_a_player_shows_it(tmp_path, turns, mirror):
    frames = counting_frames(1)
    path = write_video(tmp_path / "a.mp4", frames, rotation=90 * turns, mirror=mirror)
    expected = np.rot90(frames[0], turns)[:, :: -1 if mirror else 1]
    source = open_frames([VideoFrame(path, 0)], "RGB")
    assert source.size == expected.shape[1::-1]
    for pixels in (source.decode(source.frames[0], 1), frames_of(path)[0].pixels):
        assert abs(pixels - expected.astype(int)).mean() < 2


@pytest.mark.parametrize("kept", [0.5, 0.93])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv"])
def test_a_file_that_ends_early_is_an_error(tmp_path, suffix, kept):
    noise = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    path = write_video(tmp_path / f"a.{suffix}", noise, rate=30, muxer={"movflags": "faststart"})
    assert count_frames(path) == 30
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    # Between two frames, where nothing looks damaged. FLV states only its length in seconds.
    end = starts[int(30 * kept)] + (200 if suffix == "flv" else 0)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(MattekdError, match="is cut off"):
        count_frames(path)


def test_a_transport_stream_that_ends_within_a_frame_is_an_error(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(10, 64, 64, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.ts", noise)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(MattekdError, match=r"is cut off|Invalid data"):
        count_frames(path)


def test_there_is_no_frame_past_the_end(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(5))
    with pytest.raises(MattekdError, match="has no frame 5"):
        open_frames([VideoFrame(path, 5)], "RGB")


@pytest.mark.parametrize(
    ("suffix", "codec", "pixels"),
    [
        *((suffix, "libx264", "yuv420p") for suffix in ("mp4", "mkv", "avi", "ts")),
        ("avi", "mpeg4", "yuv420p"),
        ("avi", "ffv1", "bgra"),
        ("mov", "qtrle", "argb"),
        ("mov", "png", "rgba"),
        ("webm", "libvpx", "yuva420p"),
        ("webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_a_read_decodes_only_from_the_keyframe_before_it(tmp_path, decoded, suffix, codec, pixels):
    path, regular = tmp_path / f"a.{suffix}", {"keyint_min": "7"}
    write_video(path, numbered_frames(200), codec, pixels, options=regular)
    count_frames(path)
    for number in (60, 130, 199):
        decoded.clear()
        assert by_number([VideoFrame(path, number)]) == [number]
        assert len(decoded) <= 7


@pytest.mark.parametrize(
    ("suffix", "codec", "interlaced"),
    [
        *((suffix, "libx264", True) for suffix in ("mts", "mp4", "mkv")),
        *((suffix, "libx264", False) for suffix in ("ts", "flv")),
        *((suffix, "mpeg2video", True) for suffix in ("ts", "mxf")),
        ("mp4", "mpeg4", False),
        ("webm", "libvpx", False),
    ],
)
def test_counting_decodes_only_the_ends(tmp_path, decoded, suffix, codec, interlaced):
    options = {"bf": "2", "flags": "+ildct"} if interlaced else {"bf": "2"}
    path = tmp_path / f"a.{suffix}"
    write_video(path, numbered_frames(200, 64, 64), codec, rate=25, options=options)
    assert count_frames(path) == 200
    assert len(decoded) < 20
    assert_every_reader_shows(path, list(range(200)))


def test_a_stream_with_one_keyframe_is_decoded_only_if_it_looks_cut(tmp_path, decoded):
    noise = np.random.default_rng(0).integers(256, size=(100, 64, 64, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.ts", noise, options={"g": "999", "sc_threshold": "0"})
    assert count_frames(path) == 100
    assert len(decoded) < 20
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(MattekdError, match=r"is cut off|Invalid data"):
        count_frames(path)


@pytest.mark.parametrize("stamps_each_field", [False, True])
def test_a_camcorders_two_fields_count_as_one_frame(tmp_path, decoded, stamps_each_field):
    path = write_fields(tmp_path / "00001.MTS", numbered_frames(60, 64, 64), stamps_each_field)
    assert count_frames(path) == 60
    assert len(decoded) < 20
    assert_every_reader_shows(path, list(range(60)))


def test_fields_that_were_copied_into_an_mp4_count_likewise(tmp_path):
    camera = write_fields(tmp_path / "00001.MTS", numbered_frames(20, 64, 64), True)
    (path := tmp_path / "copy/a.mp4").parent.mkdir()
    with av.open(str(camera)) as source, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[:-1]:
            packet.stream = stream
            output.mux(packet)
    assert_every_reader_shows(path, list(range(20)))


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_the_alpha_of_a_webm_may_have_other_keyframes_than_its_colour(tmp_path, codec):
    frames = numbered_frames(60)
    path = write_video(
        tmp_path / "a.webm", np.concatenate([frames, frames[..., :1] // 8], 3), codec, "yuva420p"
    )

    def alphas(numbers):
        source = open_frames([VideoFrame(path, number) for number in numbers], "alpha")
        return np.stack([source.decode(frame, 1) for frame in source.frames])

    in_one_pass = alphas(range(60))
    for number in range(30):
        assert (alphas([number, number + 30]) == in_one_pass[number::30]).all()


def test_checking_a_video_with_one_keyframe_decodes_each_frame_once(tmp_path, decoded):
    write_video(tmp_path / "a.mp4", numbered_frames(200), options={"g": "999", "sc_threshold": "0"})
    clips = Footage(tmp_path)
    decoded.clear()
    origin = checks.Origin(clips, range(len(clips)))
    pieces = origin.pieces(whole_videos=True)
    findings = [checks.examine(origin, piece) for piece in pieces]
    assert not any(each.problem for each in findings)
    assert sum(len(each.piece.numbers) for each in findings) == len(decoded) == 200


def test_a_streamed_run_can_be_read_again(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(100))
    source = open_frames([VideoFrame(path, n) for n in range(100)], "RGB")
    order = [5, 5, 90, 3, 99]
    assert [number_shown(source.decode(source.frames[n], 1)) for n in order] == order


def test_no_cut_of_a_gif_passes_for_whole(tmp_path):
    first, *others = map(Image.fromarray, numbered_frames(3, 16, 16))
    first.save(path := tmp_path / "a.gif", save_all=True, append_images=others)
    content = path.read_bytes()
    for end in range(len(content)):
        path.write_bytes(content[:end])
        with pytest.raises(MattekdError, match=r"cut off|damaged"):
            frames_of(path)
    path.write_bytes(content + bytes(100))
    assert [number_shown(frame.pixels) for frame in frames_of(path)] == [0, 1, 2]


@pytest.mark.parametrize("order", ["ab", "aba", "aaaaaaaab"])
def test_a_joined_part_is_never_passed_over(tmp_path, order):
    path = tmp_path / "a.ts"
    other = {"mpegts_start_pid": "300", "mpegts_pmt_start_pid": "200", "mpegts_service_id": "7"}
    parts = {
        name: write_video(path, numbered_frames(30), muxer=muxer).read_bytes()
        for name, muxer in (("a", None), ("b", other))
    }
    path.write_bytes(b"".join(parts[name] for name in order))
    with pytest.raises(MattekdError, match="number their streams differently"):
        count_frames(path)


def test_of_two_pictures_side_by_side_the_first_is_read(tmp_path):
    with av.open(str(tmp_path / "a.ts"), "w") as container:
        streams = [container.add_stream("libx264", 25, width=64, height=48) for _ in range(2)]
        for pixels in numbered_frames(20):
            for stream, own in zip(streams, (pixels, 255 - pixels), strict=True):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(own, "rgb24")))
        container.mux(streams[0].encode() + streams[1].encode())
    assert_every_reader_shows(tmp_path / "a.ts", list(range(20)))
