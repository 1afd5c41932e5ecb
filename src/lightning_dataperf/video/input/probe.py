"""Opening a video with PyAV, and probing it. Frame counts in headers can be wrong, so we count what is shown."""

import contextlib
import operator
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, AnyStr, BinaryIO, NamedTuple, TypeVar

import numpy as np

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.video.input import bitstream, headers
from lightning_dataperf.video.input.metadata import Access, FrameTimes, Orientation, Video

_T = TypeVar("_T")
_THREADS_FOR_SLOW_STORAGE, _NOTICEABLE_WAIT_S = 32, 0.005
_KEY, _DISCARD = 1, 2
_KEYFRAME_HEAD_BYTES = 1024
_VP8_SHOWN = 0x10
_FORMATS_WITH_PTS = ("mov", "matroska", "mpegts", "flv", "nut")


class BadVideo(Exception):
    """A video cannot be used. The message continues a sentence that begins with the file's name."""


@contextlib.contextmanager
def video_stream(file: BinaryIO) -> Iterator[Any]:
    """The file's first video stream, from its start. The file is opened once, since on remote storage that is slow."""
    import av

    file.seek(0)
    options = {"protocol_whitelist": "file"}  # A playlist must not make FFmpeg open a URL.
    if headers.has_full_header(file.read(8)):
        options["codec_whitelist"] = "none"  # FFmpeg would decode a frame just to describe it: ten times the work.
    file.seek(0)
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with av.open(file, "r", container_options=options, **lenient) as container:
        streams = [
            each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic
        ]
        if not streams:
            raise BadVideo("has only audio" if container.streams.audio else "has no video")
        if streams[0].codec_context is None:
            raise BadVideo("has a codec that FFmpeg cannot decode")
        streams[0].codec_context.thread_count = 1  # Clips are decoded in parallel instead.
        yield streams[0]


def reason(error: Exception) -> str:
    if isinstance(error, BadVideo):
        return str(error)
    return f"cannot be read ({getattr(error, 'strerror', None) or error})"


class Probed(NamedTuple):
    """The result of probing one file."""

    stamp: list[int] | None
    """`None` if the fault may be temporary, so that it is not remembered."""
    video: Video


class _PacketTable(NamedTuple):
    """The presentation time and flags of each packet, in decoding order."""

    times: np.ndarray
    flags: np.ndarray
    last_duration: int = 0
    hidden: bool = False


def chunks(paths: list[AnyStr], size: int) -> list[list[AnyStr]]:
    return [paths[first : first + size] for first in range(0, len(paths), size)]


def map_over_files(function: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
    """Threads only slow things down on a local disk, so they are used once calls turn out to block."""
    found, began, began_cpu = list[_T](), time.perf_counter(), time.thread_time()
    for item in items:
        busy_s = time.thread_time() - began_cpu
        if time.perf_counter() - began - busy_s > max(4 * busy_s, _NOTICEABLE_WAIT_S):
            with ThreadPoolExecutor(_THREADS_FOR_SLOW_STORAGE) as threads:
                return found + list(threads.map(function, items[len(found) :]))
        found.append(function(item))
    return found


def probe_all(paths: list[str]) -> list[Probed]:
    return map_over_files(probe, paths)


def probe(path: str) -> Probed:
    import av

    stamp = None
    try:
        with open(path, "rb", buffering=0) as file:
            stamp = indexes.stamp(os.fstat(file.fileno()))
            return Probed(stamp, _video(file, stamp[0]))
    except (BadVideo, av.FFmpegError, OSError) as error:
        temporary = isinstance(error, (OSError, MemoryError))
        return Probed(None if temporary else stamp, Video(fault=reason(error)))


def _video(file: BinaryIO, size: int) -> Video:
    if not size:
        raise BadVideo("is empty")
    found = headers.inspect(file.fileno(), size)
    if found.truncated:
        raise BadVideo("is truncated")
    with video_stream(file) as stream:
        context, tick_s = stream.codec_context, float(stream.time_base or 1)
        height, width, codec = context.height, context.width, context.codec.canonical_name
        rates = [float(rate) for rate in (stream.average_rate, stream.base_rate) if rate]
        packets = (found.moov and _from_header(stream, found.moov, file.fileno())) or _demuxed(stream)
        trusted = stream.container.format.name.startswith(_FORMATS_WITH_PTS) or not context.has_b_frames
    times = np.sort(packets.times[packets.flags & _DISCARD == 0])
    trusted = trusted and _are_times_reliable(packets, times)
    access, turn = Access.TIMESTAMPS if packets.hidden else Access.PACKETS, 0
    if not trusted or found.may_be_rotated or not width:
        with video_stream(file) as stream:
            frames = stream.container.decode(stream)
            if (first := next(frames, None)) is None:
                raise BadVideo("has no frames")
            height, width, turn = first.height, first.width, _orientation(first)
            if not trusted:
                shown = [first.pts, *(frame.pts for frame in frames)]
                access, times = Access.FROM_START, _usable_times(shown, rates, tick_s)
    rate = next((rate for rate in rates if _is_constant_rate(times, 1 / (rate * tick_s))), 0.0)
    last = packets.last_duration or (times[-1] - times[-2] if len(times) > 1 else 1)
    timeline = FrameTimes(tick_s, np.append(times, times[-1] + last), packets.times[packets.flags & _KEY > 0])
    return Video(len(times), height, width, codec, turn, rate, int(access), timeline.packed())


def _from_header(stream: Any, moov: bytes, descriptor: int) -> _PacketTable | None:
    """An MP4 lists its packets, so the rest of the file need not be read. One that was trimmed is read whole."""
    entries = list(stream.index_entries)
    times, flags = (np.fromiter(map(operator.attrgetter(name), entries), np.int64) for name in ("timestamp", "flags"))
    delays = headers.composition_offsets(moov, len(entries))
    if delays is None or not entries or (flags & _DISCARD).any() or stream.codec_context.name == "vp8":
        return None
    times += delays
    sets = bitstream.ParameterSets(stream.codec_context.codec.canonical_name, stream.codec_context.extradata)
    for place in np.flatnonzero(flags & _KEY).tolist() if sets.kinds else ():
        if not sets.stands_alone(_packet_reader(descriptor, entries[place].pos), entries[place].size):
            flags[place] &= ~_KEY
    return _PacketTable(times - times[0] + stream.start_time, flags) if stream.start_time is not None else None


def _packet_reader(descriptor: int, packet_at: int) -> bitstream.Read:
    """One read of the file usually covers all that comes before a keyframe's picture."""
    head = os.pread(descriptor, _KEYFRAME_HEAD_BYTES, packet_at)

    def read(count: int, at: int) -> bytes:
        return head[at : at + count] if at + count <= len(head) else os.pread(descriptor, count, packet_at + at)

    return read


def _demuxed(stream: Any) -> _PacketTable:
    times, flags, durations = [], [], {}
    vp8, hidden = stream.codec_context.name == "vp8", False
    sets = bitstream.ParameterSets(stream.codec_context.codec.canonical_name, stream.codec_context.extradata)
    is_mp4 = stream.container.format.name.startswith("mov")  # Only there does a seek find the right codec header.
    for packet in stream.container.demux(stream):
        if not packet.size:
            continue
        if vp8 and not memoryview(packet)[0] & _VP8_SHOWN:
            hidden = True
            continue
        times.append(packet.pts)
        if len(times) > 1 and not is_mp4 and packet.has_sidedata("new_extradata"):
            sets.changed |= sets.kinds
        is_key = packet.is_keyframe and sets.stands_alone(bitstream.reader(packet), packet.size)
        flags.append(is_key * _KEY | packet.is_discard * _DISCARD)
        durations[times[-1]] = packet.duration
    if not times or None in times:
        return _PacketTable(np.zeros(0, np.int64), np.zeros(0, np.int64))
    return _PacketTable(np.array(times), np.array(flags), durations[max(times)] or 0, hidden)


def _are_times_reliable(packets: _PacketTable, shown: np.ndarray) -> bool:
    """Whether a decoder gives one frame for each of these times. It drops those before the first keyframe."""
    if not len(shown) or not packets.flags[0] & _KEY or shown[0] < packets.times[0]:
        return False
    if packets.flags.max() > _KEY and len(np.unique(packets.times)) < len(packets.times):
        return False
    keyframes = packets.times[packets.flags & _KEY > 0]
    return bool((shown[1:] > shown[:-1]).all() and (keyframes[1:] > keyframes[:-1]).all())


def _usable_times(shown: list[int | None], rates: list[float], tick_s: float) -> np.ndarray:
    if None not in shown and len(set(shown)) == len(shown):
        return np.sort(np.array(shown, np.int64))
    evenly: np.ndarray = np.rint(np.arange(len(shown)) / ((rates or [25.0])[0] * tick_s)).astype(np.int64)
    return evenly


def _is_constant_rate(times: np.ndarray, ticks_per_frame: float) -> bool:
    """Matroska rounds to milliseconds, so steady times may be uneven."""
    drift = times - np.arange(len(times)) * ticks_per_frame
    return bool(drift.max() - drift.min() < min(1.001, ticks_per_frame / 4))


def _orientation(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()
    sideways = abs(b) > abs(a)
    across, down = (c, b) if sideways else (a, d)
    return int(
        Orientation.TRANSPOSE * sideways | Orientation.FLIP_ACROSS * (across < 0) | Orientation.FLIP_DOWN * (down < 0)
    )
