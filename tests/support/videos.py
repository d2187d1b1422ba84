"""Writing the videos that tests read."""

from fractions import Fraction

import av
import numpy as np

from mattekd.inference.sources import open_source


def frames_of(path):
    return list(open_source(path, None, Fraction(1)).frames())


def counting_frames(count, width=64, height=48):
    """Frame n is grey 4n, with a white square in its top left corner."""
    frames = np.broadcast_to(4 * np.arange(count)[:, None, None, None], (count, height, width, 3))
    frames = frames.astype(np.uint8)
    frames[:, :16, :16] = 255
    return frames


def numbered_frames(count, width=64, height=48):
    """Frame n shows n in binary, as eight black or white bars, above a band of moving detail."""
    bits = np.arange(count)[:, None] >> np.arange(8) & 1
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = (255 * bits).repeat(width // 8, axis=1)[:, None, :, None]
    frames[:, -8:] = ((np.arange(width) + np.arange(count)[:, None]) * 9 % 256)[:, None, :, None]
    return frames


def number_shown(pixels):
    height, width = pixels.shape[:2]
    bars = pixels[height // 3, width // 16 :: width // 8, 0] > 127
    return int(bars @ (1 << np.arange(8)))


def write_video(
    path,
    frames,
    codec="libx264",
    pixels="yuv420p",
    rate=10,
    rotation=0,
    times=None,
    sound=None,
    *,
    options=None,
    muxer=None,
    mirror=False,
    tick=Fraction(1, 1000),
    layout="mono",
    sample_rate=48000,
    colour=None,
):
    """`times` are in `tick`s, and `sound` is the codec of a tone as long as the picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"g": "7", "crf": "4", "auto-alt-ref": "0"} | (options or {})
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        if rotation or mirror:
            stream.set_display_rotation(rotation, mirror)
        if times:
            stream.codec_context.time_base = tick
        for tag, value in (colour or {}).items():
            setattr(stream.codec_context, tag, value)
        audio = container.add_stream(sound, rate=sample_rate, layout=layout) if sound else None
        for number, pixels in enumerate(frames):
            kind = {1: "gray", 3: "rgb24", 4: "rgba"}[pixels.shape[2]]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels.squeeze()), kind)
            if times:
                frame.pts, frame.time_base = times[number], tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            # Each channel has a pitch of its own. The fourth's is low, as it may be a subwoofer.
            pitches = 300 + 200 * np.arange(audio.layout.nb_channels)
            pitches[3:4] = 100
            seconds = np.arange(int(sample_rate * len(frames) / rate)) / sample_rate
            tones = 8000 * np.sin(2 * np.pi * seconds[:, None] * pitches)
            frame = av.AudioFrame.from_ndarray(tones.reshape(1, -1).astype(np.int16), "s16", layout)
            frame.sample_rate, frame.pts = sample_rate, 0
            container.mux(audio.encode(frame) + audio.encode())
    return path
