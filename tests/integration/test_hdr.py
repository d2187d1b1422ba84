"""HDR, wide-gamut and interlaced video: what a network sees of it, and what `infer` writes."""

import av
import numpy as np
import pytest

from mattekd.inference import matte_video
from mattekd.media.frame_index import frame_index
from mattekd.media.frames import open_frames
from mattekd.media.video import VideoFrame, open_video
from tests.support.videos import counting_frames, frames_of, write_video

PQ = {"colorspace": 6, "color_primaries": 9, "color_trc": 16}
HLG = PQ | {"color_trc": 18}
P3 = {"colorspace": 6, "color_primaries": 12, "color_trc": 1}


def pq(nits):
    """The signal of SMPTE ST 2084."""
    power = (np.asarray(nits) / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def bars(signals):
    """One frame of grey bars, each 16 pixels wide."""
    row = np.round(255 * np.repeat(signals, 16)).astype(np.uint8)
    return np.broadcast_to(row[None, None, :, None], (1, 48, len(row), 3))


def seen_in_training(path, scale=1):
    source = open_frames([VideoFrame(path, 0)], "RGB")
    return source.decode(source.frames[0], scale)


def stored_signal(path):
    with open_video(path) as video:
        return video.original(next(video.frames_at([0]))[1]) / 65535


def test_every_reader_shows_pq_as_the_same_scene_in_sdr(tmp_path):
    sdr = np.array([0.25, 0.5, 0.75, 1])
    source = write_video(tmp_path / "pq.mp4", bars(pq(203 * sdr**2.4)), colour=PQ)
    seen = frames_of(source)[0].pixels
    assert seen[9, 8::16, 1] == pytest.approx(255 * sdr, abs=10)
    assert np.array_equal(seen_in_training(source), seen)
    assert seen_in_training(source, 0.5)[9, 4::8, 1] == pytest.approx(seen[9, 8::16, 1], abs=1)


def test_the_reference_white_of_hlg_is_white_but_a_matte_is_never_converted(tmp_path):
    source = write_video(tmp_path / "hlg.mp4", bars([0, 0.75]), colour=HLG)
    assert seen_in_training(source)[9, 8::16, 1] == pytest.approx([0, 255], abs=6)
    matte = open_frames([VideoFrame(source, 0)], "stored")
    assert matte.decode(matte.frames[0], 1)[9, 8::16, 0] == pytest.approx([0, 191], abs=1)


@pytest.mark.parametrize("suffix", ["mp4", "mov"])
def test_a_person_keeps_highlights_that_the_network_never_saw(constant, tmp_path, suffix):
    signals = pq([20, 203, 600, 1000])
    source = write_video(tmp_path / "pq.mp4", bars(signals), colour=PQ)
    (output,) = matte_video(constant[1], source, output_composition=tmp_path / f"out.{suffix}")
    assert stored_signal(output)[9, 8::16, 1] == pytest.approx(signals, abs=0.01)
    matte_video(constant[0], source, output_composition=output, background="white")
    assert stored_signal(output)[9, 8::16, 1] == pytest.approx([pq(203)] * 4, abs=0.01)


@pytest.mark.parametrize("tags", [PQ, HLG, pytest.param(P3, marks=pytest.mark.slow)], ids=str)
def test_colour_tags_survive_every_codec(constant, tmp_path, tags):
    source = write_video(tmp_path / "in.mp4", counting_frames(1), colour=tags)
    for suffix in ("mp4", "mkv", "mov", "webm"):
        for background in (None, "white"):
            output = tmp_path / f"{background}.{suffix}"
            matte_video(constant[1], source, output_composition=output, background=background)
            assert frame_index(output).colour == frame_index(source).colour, output
            with av.open(str(output)) as container:
                frame = next(container.decode(video=0))
            assert {tag: getattr(frame, tag) for tag in tags} == tags, output


def test_tags_that_only_the_container_has_are_read(tmp_path):
    source = write_video(
        tmp_path / "a.mov", counting_frames(1), "prores_ks", "yuv422p10le", colour=HLG
    )
    assert frame_index(source).colour.gamut == (9, 18)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mpg", "mpeg2video")])
def test_interlaced_video_is_read_without_combing(tmp_path, name, codec):
    frames = np.zeros((3, 48, 64, 3), np.uint8)
    frames[:, ::2, :32] = frames[:, 1::2, 32:] = 200  # It moved between the two fields.
    options = {"flags": "+ildct+ilme", "qmax": "2"}
    source = write_video(tmp_path / name, frames, codec, rate=25, options=options)
    played = [frame.pixels for frame in frames_of(source)]
    assert len(played) == 3
    assert np.array_equal(seen_in_training(source), played[0])
    for pixels in played:
        assert np.abs(np.diff(pixels[4:-4, 8:24].astype(int), axis=0)).max() < 10
        assert abs(int(pixels[9, 9, 1]) - int(pixels[9, 50, 1])) == pytest.approx(200, abs=10)


def test_a_title_that_is_no_utf_8_stops_nothing(constant, tmp_path):
    source = write_video(tmp_path / "a.mov", counting_frames(2), sound="aac")
    assert b"SoundHandler" in source.read_bytes()
    source.write_bytes(source.read_bytes().replace(b"SoundHandler", b"Sound\xe9andler"))
    (output,) = matte_video(constant[1], source, output_composition=tmp_path / "out.mkv")
    assert len(frames_of(output)) == 2
