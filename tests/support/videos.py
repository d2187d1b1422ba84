"""Writing the videos that tests read."""

from fractions import Fraction

import av
import numpy as np


def counting_frames(count, width=64, height=48):
    """Frame n is grey 4n, with a white square in its top left corner."""
    frames = np.broadcast_to(4 * np.arange(count)[:, None, None, None], (count, height, width, 3))
    frames = frames.astype(np.uint8)
    frames[:, :16, :16] = 255
    return frames


def write_video(
    path, frames, codec="libx264", pixels="yuv420p", rate=10, rotation=0, times=None, sound=None
):
    """`times` are in milliseconds, and `sound` is the codec of a tone as long as the picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"g": "7", "crf": "4", "auto-alt-ref": "0"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        if rotation:
            stream.set_display_rotation(rotation)
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        audio = container.add_stream(sound, rate=48000, layout="mono") if sound else None
        for number, pixels in enumerate(frames):
            layout = {1: "gray", 3: "rgb24", 4: "rgba"}[pixels.shape[2]]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels.squeeze()), layout)
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            tone = 8000 * np.sin(np.arange(int(48000 * len(frames) / rate)) / 17)
            frame = av.AudioFrame.from_ndarray(tone[None].astype(np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            container.mux(audio.encode(frame) + audio.encode())
    return path
