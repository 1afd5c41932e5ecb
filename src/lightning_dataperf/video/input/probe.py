"""Reading one video's facts. Frame counts in headers lie, so we count what a decoder would show."""

import operator
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.video.input import layout
from lightning_dataperf.video.input.container import BadVideo, reason, video_stream
from lightning_dataperf.video.input.info import Access, Timeline, Turn, Video

_THREADS_FOR_SLOW_STORAGE, _NOTICEABLE_WAIT_S = 32, 0.005
_KEY, _DISCARD = 1, 2
_VP8_SHOWN = 0x10
_WITH_SHOWING_TIMES = ("mov", "matroska", "mpegts", "flv", "nut")


class Probed(NamedTuple):
    stamp: list[int] | None
    """`None` if the fault may pass, so that it is not remembered."""
    video: Video


class _Packets(NamedTuple):
    times: np.ndarray
    flags: np.ndarray
    last_duration: int = 0
    hidden: bool = False


def probe_all(paths: list[str]) -> list[Probed]:
    """Threads only slow PyAV down on a local disk, so they join in once files keep us waiting."""
    found, began, began_cpu = list[Probed](), time.perf_counter(), time.thread_time()
    for path in paths:
        busy_s = time.thread_time() - began_cpu
        if time.perf_counter() - began - busy_s > max(4 * busy_s, _NOTICEABLE_WAIT_S):
            with ThreadPoolExecutor(_THREADS_FOR_SLOW_STORAGE) as threads:
                return found + list(threads.map(probe, paths[len(found) :]))
        found.append(probe(path))
    return found


def probe(path: str) -> Probed:
    import av

    stamp = None
    try:
        with open(path, "rb", buffering=0) as file:
            stamp = indexes.stamp(os.fstat(file.fileno()))
            return Probed(stamp, _video(file, stamp[0]))
    except (BadVideo, av.FFmpegError, OSError) as error:
        passing = isinstance(error, (OSError, MemoryError))
        return Probed(None if passing else stamp, Video(fault=reason(error)))


def _video(file: BinaryIO, size: int) -> Video:
    if not size:
        raise BadVideo("is empty")
    found = layout.inspect(file.fileno(), size)
    if found.truncated:
        raise BadVideo("is truncated")
    with video_stream(file) as stream:
        context, tick_s = stream.codec_context, float(stream.time_base or 1)
        height, width, codec = context.height, context.width, context.codec.canonical_name
        rates = [float(rate) for rate in (stream.average_rate, stream.base_rate) if rate]
        packets = (found.moov and _from_header(stream, found.moov)) or _demuxed(stream)
        trusted = stream.container.format.name.startswith(_WITH_SHOWING_TIMES) or not context.has_b_frames
    times = np.sort(packets.times[packets.flags & _DISCARD == 0])
    trusted = trusted and _is_sound(packets, times)
    access, turn = Access.TIMESTAMPS if packets.hidden else Access.PACKETS, 0
    if not trusted or found.may_turn or not width:
        with video_stream(file) as stream:
            frames = stream.container.decode(stream)
            if (first := next(frames, None)) is None:
                raise BadVideo("has no frames")
            height, width, turn = first.height, first.width, _turn(first)
            if not trusted:
                shown = [first.pts, *(frame.pts for frame in frames)]
                access, times = Access.FROM_START, _usable(shown, rates, tick_s)
    rate = next((rate for rate in rates if _is_steady(times, 1 / (rate * tick_s))), 0.0)
    last = packets.last_duration or (times[-1] - times[-2] if len(times) > 1 else 1)
    timeline = Timeline(tick_s, np.append(times, times[-1] + last), packets.times[packets.flags & _KEY > 0])
    return Video(len(times), height, width, codec, turn, rate, int(access), timeline.packed())


def _from_header(stream: Any, moov: bytes) -> _Packets | None:
    """An MP4 lists its packets, so the rest of the file need not be read. One that was trimmed is read whole."""
    entries = list(stream.index_entries)
    times, flags = (np.fromiter(map(operator.attrgetter(name), entries), np.int64) for name in ("timestamp", "flags"))
    delays = layout.showing_delays(moov, len(entries))
    if delays is None or not entries or (flags & _DISCARD).any() or stream.codec_context.name == "vp8":
        return None
    times += delays
    return _Packets(times - times[0] + stream.start_time, flags) if stream.start_time is not None else None


def _demuxed(stream: Any) -> _Packets:
    times, flags, durations = [], [], {}
    vp8, hidden = stream.codec_context.name == "vp8", False
    for packet in stream.container.demux(stream):
        if not packet.size:
            continue
        if vp8 and not memoryview(packet)[0] & _VP8_SHOWN:
            hidden = True
            continue
        times.append(packet.pts)
        flags.append(packet.is_keyframe * _KEY | packet.is_discard * _DISCARD)
        durations[times[-1]] = packet.duration
    if not times or None in times:
        return _Packets(np.zeros(0, np.int64), np.zeros(0, np.int64))
    return _Packets(np.array(times), np.array(flags), durations[max(times)] or 0, hidden)


def _is_sound(packets: _Packets, shown: np.ndarray) -> bool:
    """Whether a decoder gives one frame for each of these times. It drops those before the first keyframe."""
    if not len(shown) or not packets.flags[0] & _KEY or shown[0] < packets.times[0]:
        return False
    if packets.flags.max() > _KEY and len(np.unique(packets.times)) < len(packets.times):
        return False
    keyframes = packets.times[packets.flags & _KEY > 0]
    return bool((shown[1:] > shown[:-1]).all() and (keyframes[1:] > keyframes[:-1]).all())


def _usable(shown: list[int | None], rates: list[float], tick_s: float) -> np.ndarray:
    if None not in shown and len(set(shown)) == len(shown):
        return np.sort(np.array(shown, np.int64))
    evenly: np.ndarray = np.rint(np.arange(len(shown)) / ((rates or [25.0])[0] * tick_s)).astype(np.int64)
    return evenly


def _is_steady(times: np.ndarray, ticks_a_frame: float) -> bool:
    """Matroska rounds to milliseconds, so steady times may be uneven."""
    drift = times - np.arange(len(times)) * ticks_a_frame
    return bool(drift.max() - drift.min() < min(1.001, ticks_a_frame / 4))


def _turn(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()
    sideways = abs(b) > abs(a)
    across, down = (c, b) if sideways else (a, d)
    return int(Turn.TRANSPOSE * sideways | Turn.FLIP_ACROSS * (across < 0) | Turn.FLIP_DOWN * (down < 0))
