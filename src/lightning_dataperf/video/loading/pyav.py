"""Decoding with PyAV, for what DALI cannot decode on this device."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lightning_dataperf.video.input.metadata import Video
from lightning_dataperf.video.input.probe import BadVideo

_EXACT = 0x2 | 0x2000 | 0x40000
"""swscale's BILINEAR, FULL_CHR_H_INT and ACCURATE_RND. PyAV has names for the last two only from release 18."""


def by_time(
    stream: Any, packets: Iterable[Any], video: Video, wanted: Sequence[int], as_dali: bool
) -> list[np.ndarray] | None:
    """The frames with these timestamps, or `None` if any is missing or damaged."""
    context, left, convert = stream.codec_context, set(wanted), _rgb_converter(video, as_dali)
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


def by_count(stream: Any, video: Video, numbers: Sequence[int], as_dali: bool) -> list[np.ndarray]:
    """The frames with these numbers, counted by decoding from the start."""
    wanted, convert = set(numbers), _rgb_converter(video, as_dali)
    found, corrupt = [], False
    for number, frame in enumerate(itertools.islice(stream.container.decode(stream), numbers[-1] + 1)):
        corrupt = frame.is_corrupt or (corrupt and not frame.key_frame)
        if number in wanted and not corrupt:
            found.append(convert(frame))
    if len(found) < len(numbers):
        raise BadVideo("is damaged")
    return found


def _rgb_converter(video: Video, as_dali: bool) -> Callable[[Any], np.ndarray]:
    from av.video.reformatter import VideoReformatter

    reformatter, settings = VideoReformatter(), dict[str, Any](format="rgb24", threads=1)
    if as_dali:  # So that a clip's colours do not depend on the decoder.
        settings.update(interpolation=_EXACT, src_colorspace="ITU601")
    return lambda frame: reformatter.reformat(frame, video.width, video.height, **settings).to_ndarray()
