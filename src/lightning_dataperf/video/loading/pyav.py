"""Decoding with PyAV, for what DALI cannot decode on this device."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_dataperf.video.input.metadata import Video
from lightning_dataperf.video.input.probe import BadVideo

DALI_ON_CPU = frozenset({"vp8", "vp9", "mjpeg"})


def by_time(stream: Any, packets: Iterable[Any], video: Video, wanted: Sequence[int]) -> list[np.ndarray] | None:
    """`None` unless each wanted frame came out whole."""
    context, left, convert = stream.codec_context, set(wanted), _RgbConverter(video)
    found, corrupt = {}, False
    for packet in itertools.chain((packet for packet in packets if packet.size), [None]):
        if video.codec == "h264":  # Skip unwanted frames that no other frame refers to.
            context.skip_frame = "DEFAULT" if packet is None or packet.pts in left else "NONREF"
        for frame in context.decode(packet):
            corrupt = frame.is_corrupt or (corrupt and not frame.key_frame)  # Damage spreads to the next keyframe.
            if frame.pts in left:
                if corrupt:
                    return None
                left.remove(frame.pts)
                found[frame.pts] = convert(frame)
        if not left:
            return [found[time] for time in wanted]
    return None


def by_count(stream: Any, video: Video, numbers: Sequence[int]) -> list[np.ndarray]:
    frames: Iterator[Any] = itertools.islice(stream.container.decode(stream), numbers[-1] + 1)
    wanted, convert = set(numbers), _RgbConverter(video)
    found, corrupt = [], False
    for number, frame in enumerate(frames):
        corrupt = frame.is_corrupt or (corrupt and not frame.key_frame)
        if number in wanted and not corrupt:
            found.append(convert(frame))
    if len(found) < len(numbers):
        raise BadVideo("is damaged")
    return found


class _RgbConverter:
    """Converts PyAV frames to RGB arrays of the video's stored size."""

    def __init__(self, video: Video) -> None:
        from av.video.reformatter import Interpolation, VideoReformatter

        self._reformatter = VideoReformatter()
        self._settings: dict[str, Any] = {"width": video.width, "height": video.height, "format": "rgb24", "threads": 1}
        if video.codec in DALI_ON_CPU:  # So that a clip's colours do not depend on the decoder.
            exact = Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
            self._settings["interpolation"] = Interpolation.BILINEAR | exact
            self._settings["src_colorspace"] = "ITU601"

    def __call__(self, frame: Any) -> np.ndarray:
        return self._reformatter.reformat(frame, **self._settings).to_ndarray()
