"""What comes out of `infer` looks and sounds like what went in."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from mattekd.inference import matte_video
from mattekd.media.images import read_image
from tests.support.videos import counting_frames, frames_of, write_video


def first_frame(path):
    with av.open(str(path)) as container:
        return next(container.decode(video=0))


def sound_in(path):
    """Return the codec, each channel's pitch, and the times at which the sound starts and ends."""
    with av.open(str(path)) as container:
        (track,) = container.streams.audio
        codec, frames = track.codec_context.codec.canonical_name, list(container.decode(track))
    planes = [
        f.to_ndarray() if f.format.is_planar else f.to_ndarray().reshape(f.samples, -1).T
        for f in frames
    ]
    samples, rate = np.hstack(planes), frames[0].rate
    pitches = abs(np.fft.rfft(samples)).argmax(axis=1) * rate / samples.shape[1]
    end = frames[-1].time + frames[-1].samples / rate
    return codec, pitches.round(-2).tolist(), frames[0].time, end


@pytest.mark.parametrize(
    ("name", "sound", "layout", "rate", "suffix", "expected"),
    [
        ("a.mov", "pcm_s24le", "quad", 48000, "mov", "pcm_s24le"),
        ("a.mov", "pcm_s16be", "stereo", 44100, "mov", "pcm_s16be"),
        ("a.mov", "pcm_s24le", "quad", 96000, "mp4", "aac"),
        ("a.mov", "pcm_s24le", "quad", 48000, "webm", "opus"),
        ("a.mkv", "pcm_s16le", "quad", 48000, "mp4", "aac"),
        ("a.mkv", "pcm_s16le", "4.0", 48000, "webm", "opus"),
        ("a.mkv", "pcm_s16le", "7.1", 48000, "webm", "opus"),
        ("a.mkv", "pcm_s16le", "FL+FR+FC+LFE+BL+BR+BC+SL+SR", 48000, "mp4", "opus"),
        ("a.mkv", "flac", "3.0", 48000, "mov", "pcm_s24le"),
        ("a.mkv", "ac3", "5.0(side)", 48000, "webm", "opus"),
        ("a.mov", "pcm_s16le", "6.1", 48000, "webm", "opus"),
        ("a.mov", "pcm_s16le", "5.1", 48000, "mp4", "aac"),
        ("a.m2ts", "pcm_bluray", "stereo", 48000, "mkv", "pcm_s24le"),
        ("a.avi", "libmp3lame", "mono", 11025, "mp4", "aac"),
        ("a.avi", "libmp3lame", "mono", 44100, "mp4", "mp3"),
        ("a.avi", "pcm_u8", "mono", 8000, "mov", "pcm_u8"),
    ],
)
def test_sound_keeps_its_channels(constant, tmp_path, name, sound, layout, rate, suffix, expected):
    source = write_video(
        tmp_path / name, counting_frames(2), rate=4, sound=sound, layout=layout, sample_rate=rate
    )
    (output,) = matte_video(constant[1], source, output_composition=tmp_path / f"out.{suffix}")
    codec, pitches, start, end = sound_in(output)
    assert (codec, pitches) == (expected, sound_in(source)[1])
    assert end - start == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize("sound", ["aac", "ac3"])
def test_the_sound_of_joined_streams_stays_with_the_picture(constant, tmp_path, sound):
    source = write_video(tmp_path / "a.ts", counting_frames(4), rate=4, sound=sound)
    source.write_bytes(3 * source.read_bytes())
    (output,) = matte_video(constant[1], source, output_composition=tmp_path / "out.mp4")
    times = [float(frame.time) for frame in frames_of(output)]
    assert np.diff(times) == pytest.approx([0.25] * 11, abs=1e-3)
    assert sound_in(output)[2:] == pytest.approx((times[0], times[-1] + 0.25), abs=0.07)


@pytest.mark.parametrize(("size", "matrix"), [((1280, 48), 1), ((64, 48), 6)])
def test_an_untagged_video_is_read_and_tagged_as_players_assume(constant, tmp_path, size, matrix):
    green = np.full((1, size[1], size[0], 3), (0, 177, 64), np.uint8)
    source = write_video(tmp_path / "in.mp4", green)
    shown = first_frame(source).to_ndarray(
        format="rgb24", src_colorspace="ITU709" if matrix == 1 else "ITU601"
    )
    for alpha, expected in ((1, shown[9, 9].tolist()), (0, (200, 30, 90))):
        output = tmp_path / "out.mp4"
        matte_video(
            *(constant[alpha], source),
            output_composition=output,
            background="200,30,90",
            input_resize=(64, 48),
        )
        assert first_frame(output).colorspace == matrix
        found = first_frame(output).to_ndarray(format="rgb24")[9, 9].tolist()
        assert found == pytest.approx(expected, abs=4)


def test_a_wide_gamut_is_kept_in_video_and_converted_for_pictures(constant, tmp_path):
    tags = {"colorspace": 6, "color_primaries": 9, "color_trc": 18}  # BT.2020 and HLG.
    source = write_video(tmp_path / "in.mp4", counting_frames(1), colour=tags)
    outputs = {"output_composition": tmp_path / "out.mp4", "output_alpha": tmp_path / "pha.mp4"}
    matte_video(constant[0], source, background="60,160,90", **outputs)
    picture, matte = map(first_frame, outputs.values())
    assert {tag: getattr(picture, tag) for tag in tags} == tags
    assert (matte.color_primaries, matte.color_trc) == (1, 1)
    stored = picture.to_ndarray(format="rgb24")[9, 9].astype(int)
    assert stored[0] > 75  # The same green is a paler mixture of purer primaries.
    matte_video(constant[1], tmp_path / "out.mp4", output_foreground=tmp_path / "back.png")
    assert Image.open(tmp_path / "back.png").getpixel((9, 9)) == pytest.approx((60, 160, 90), abs=8)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.jpg", "RGB")]
)
def test_a_colour_profile_is_applied(tmp_path, name, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    red, green = (204, 51, 0), (51, 204, 0)
    for profile, expected in ((swapped, green), (srgb, red), (b"damaged", red)):
        Image.new("RGB", (8, 8), red).convert(mode).save(tmp_path / name, icc_profile=profile)
        assert read_image(tmp_path / name, "RGB")[0, 0].tolist() == pytest.approx(expected, abs=2)


def test_a_hidden_pixel_keeps_nothing_of_the_scene(constant, tmp_path):
    Image.new("RGB", (32, 32), "orange").save(tmp_path / "in.png")
    matte_video(constant[0.001], tmp_path / "in.png", output_composition=tmp_path / "out.png")
    assert not np.asarray(Image.open(tmp_path / "out.png")).any()


def test_an_animation_keeps_its_timing(constant, tmp_path):
    first, *others = map(Image.fromarray, 20 * counting_frames(3))
    first.save(tmp_path / "a.webp", save_all=True, append_images=others, duration=[40, 250, 70])
    matte_video(constant[1], tmp_path / "a.webp", output_composition=tmp_path / "out.mp4")
    times = [frame.time for frame in frames_of(tmp_path / "out.mp4")]
    assert times == [0, Fraction(40, 1000), Fraction(290, 1000)]


@pytest.mark.parametrize(
    ("sound", "suffix", "middle"),
    [("aac", "mp4", {"layout": "5.1"}), ("ac3", "webm", {"sample_rate": 44100})],
)
def test_sound_may_change_its_channels_or_rate(constant, tmp_path, sound, suffix, middle):
    source = tmp_path / "a.ts"
    parts = [
        write_video(source, counting_frames(4), rate=4, sound=sound, **form).read_bytes()
        for form in ({}, middle, {})
    ]
    source.write_bytes(b"".join(parts))
    (output,) = matte_video(constant[1], source, output_composition=tmp_path / f"out.{suffix}")
    with av.open(str(output)) as container:
        samples = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])
    assert samples.shape[1] / 48000 == pytest.approx(3, abs=0.08)
    assert min(abs(piece).max() for piece in np.array_split(samples[0], 12)) > 0.05


def test_a_damaged_packet_of_sound_costs_only_itself(constant, tmp_path):
    source = write_video(tmp_path / "a.mkv", counting_frames(2), rate=2, sound="aac")
    with av.open(str(source)) as container:
        packet = bytes(list(container.demux(audio=0))[20])
    source.write_bytes(source.read_bytes().replace(packet, b"\xff" * len(packet)))
    with pytest.raises(av.FFmpegError):
        sound_in(source)
    (output,) = matte_video(constant[1], source, output_composition=tmp_path / "out.webm")
    _, pitches, start, end = sound_in(output)
    assert (pitches, end - start) == ([300], pytest.approx(1, abs=0.06))
