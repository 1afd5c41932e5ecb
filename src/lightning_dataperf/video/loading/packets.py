"""Just the packets that some frames need. Given a whole file, a decoder would start at its first frame."""

import io
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from lightning_dataperf.measure import labels
from lightning_dataperf.video.input import bitstream
from lightning_dataperf.video.input.metadata import FrameTimes, Video

_SEEK_BACK_S = (0, 1, 30)
_WORTH_SEEKING = 3
"""Frames."""
_TICK = Fraction(1, 25)


def runs(timeline: FrameTimes, numbers: Sequence[int]) -> list[list[int]]:
    """Split ascending frame numbers wherever seeking to the next one's keyframe leaves out some packets."""
    keyframes = timeline.keyframes[timeline.keyframes.searchsorted(timeline.times[list(numbers)], "right") - 1]
    found: list[list[int]] = []
    for number, keyframe in zip(numbers, timeline.times.searchsorted(keyframes).tolist(), strict=True):
        if not found or keyframe - found[-1][-1] > _WORTH_SEEKING:
            found.append([])
        found[-1].append(number)
    return found


@labels.stage("video_read")
def needed(stream: Any, timeline: FrameTimes, wanted: Sequence[int]) -> list[Any] | None:
    """From the keyframe before the first of these times. `None` if seeking does not lead there."""
    number = int(timeline.keyframes.searchsorted(wanted[0], "right")) - 1
    keyframe, passed = int(timeline.keyframes[number]), list[Any]()
    for back_s in _SEEK_BACK_S if number else (None,):
        if back_s is not None:  # Containers with no index land only near the time that is asked for.
            stream.container.seek(keyframe - math.ceil(back_s / timeline.tick_s), stream=stream)
        if found := _gather(_noting_headers(stream.container.demux(stream), passed), keyframe, set(wanted), passed):
            return found
    return None


def _noting_headers(packets: Iterator[Any], passed: list[Any]) -> Iterator[Any]:
    """An MP4 with several codec headers attaches each to just one packet, which may lie before the keyframe."""
    for packet in packets:
        if packet.has_sidedata("new_extradata"):
            passed.append(packet)
        yield packet


def _gather(packets: Iterator[Any], keyframe: int, wanted: set[int], passed: list[Any]) -> list[Any] | None:
    found: list[Any] = []
    for packet in packets:
        if not packet.size or packet.pts is None:
            continue
        if found or (packet.is_keyframe and packet.pts == keyframe):
            if passed and not found and passed[-1] is not packet:
                packet.set_sidedata(passed[-1].get_sidedata("new_extradata"))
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
    if numbers[keyframe] or (codec == "h264" and not bitstream.is_idr(packets[0], stream.codec_context)):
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
