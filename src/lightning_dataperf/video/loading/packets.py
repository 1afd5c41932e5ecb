"""Just the packets that some frames need. Given a whole file, a decoder would start at its first frame."""

import io
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from lightning_dataperf.measure import labels
from lightning_dataperf.video.input.metadata import FrameTimes, Video

_SEEK_BACK_S = (0, 1, 30)
_IDR = 5
_TICK = Fraction(1, 25)


@labels.stage("video_read")
def needed(stream: Any, timeline: FrameTimes, wanted: Sequence[int]) -> list[Any] | None:
    """From the keyframe before the first of these times. `None` if seeking does not lead there."""
    number = int(timeline.keyframes.searchsorted(wanted[0], "right")) - 1
    keyframe = int(timeline.keyframes[number])
    for back_s in _SEEK_BACK_S if number else (None,):
        if back_s is not None:  # Containers with no index land only near the time that is asked for.
            stream.container.seek(keyframe - math.ceil(back_s / timeline.tick_s), stream=stream)
        if found := _gather(stream.container.demux(stream), keyframe, set(wanted)):
            return found
    return None


def _gather(packets: Iterator[Any], keyframe: int, wanted: set[int]) -> list[Any] | None:
    found: list[Any] = []
    for packet in packets:
        if not packet.size or packet.pts is None:
            continue
        if found or (packet.is_keyframe and packet.pts == keyframe):
            found.append(packet)
            wanted.discard(packet.pts)
            if not wanted:
                return found
        elif packet.is_keyframe and packet.pts > keyframe:
            break
    return None


@labels.stage("video_read")
def remuxed(stream: Any, video: Video, packets: list[Any], wanted: Sequence[int]) -> tuple[bytes, list[int]] | None:
    """A small Matroska file, and the wanted frames' numbers in it. `None` if these packets cannot stand alone."""
    import av

    codec, keyframe = video.codec, packets[0].pts
    if codec == "hevc":  # Leading frames refer to the previous group, and no later frame refers to them.
        packets = [packet for packet in packets if packet.pts >= keyframe]
    numbers = {time: number for number, time in enumerate(sorted(packet.pts for packet in packets))}
    if numbers[keyframe] or (codec == "h264" and not _is_idr(bytes(packets[0]), stream.codec_context.extradata)):
        return None
    lag = max(place - numbers[packet.pts] for place, packet in enumerate(packets))
    file = io.BytesIO()
    with av.open(file, "w", format="matroska", container_options={"write_crc32": "0"}) as container:
        target = container.add_stream_from_template(stream, opaque=True)
        target.codec_context.width, target.codec_context.height = video.width, video.height
        for place, packet in enumerate(packets):
            copy = av.Packet(packet)
            copy.stream, copy.time_base, copy.is_keyframe = target, _TICK, packet.is_keyframe
            copy.pts, copy.dts, copy.duration = numbers[packet.pts] + lag, place, 1
            container.mux_one(copy)
    return file.getvalue(), [numbers[time] for time in wanted]


def _is_idr(data: bytes, extradata: bytes | None) -> bool:
    if not extradata or extradata[0] != 1:
        return any(unit and unit[0] & 31 == _IDR for unit in data.split(b"\0\0\1")[1:])
    at, width = 0, (extradata[4] & 3) + 1
    while at + width < len(data):
        if data[at + width] & 31 == _IDR:
            return True
        at += width + int.from_bytes(data[at : at + width], "big")
    return False
