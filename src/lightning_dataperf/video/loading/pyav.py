"""Decoding with PyAV: every clip on a CPU, and on a GPU those that DALI cannot be given."""

import contextlib
import itertools
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from typing import Any

from lightning_dataperf.video.input import bitstream

Take = Callable[[int, Any], None]
"""Takes a frame as it is decoded, and its place among the wanted ones."""


def by_time(stream: Any, packets: Iterable[Any], wanted: Sequence[int], take: Take) -> bool:
    """Decode the frames with these timestamps. `False` if any is missing or damaged."""
    left = {time: place for place, time in enumerate(wanted)}
    with contextlib.closing(_decoded(stream.codec_context, packets, left)) as frames:
        for frame, corrupt in frames:
            if frame.pts in left:
                if corrupt:
                    return False
                take(left.pop(frame.pts), frame)
                if not left:
                    return True
    return False


def by_count(stream: Any, numbers: Sequence[int], take: Take) -> bool:
    """The same for the frames with these numbers, which are counted by decoding from the start."""
    left = {number: place for place, number in enumerate(numbers)}
    with contextlib.closing(_decoded(stream.codec_context, stream.container.demux(stream), None)) as frames:
        for number, (frame, corrupt) in enumerate(itertools.islice(frames, numbers[-1] + 1)):
            if number in left and not corrupt:
                take(left.pop(number), frame)
    return not left


def _decoded(
    context: Any, packets: Iterable[Any], wanted: Container[int] | None
) -> Generator[tuple[Any, bool], None, None]:
    """Each frame, and whether it is damaged. Those whose times are not `wanted` may be left out."""
    tags, corrupt = (context.color_range, context.colorspace), False

    def restart() -> None:
        context.flush_buffers()
        if context.name == "h264":  # Its decoder sets the tags for each frame that has some, and never clears them.
            context.color_range, context.colorspace = tags

    def frames() -> Iterator[Any]:
        for place, packet in enumerate(packet for packet in packets if packet.size):
            # Where a stream's colour tags change, FFmpeg would give them to the untagged frames on either side.
            if place and bitstream.is_idr(packet, context):
                yield from context.decode(None)
                restart()
            if wanted is not None and context.name == "h264":  # Skip unwanted frames that no other frame refers to.
                context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from context.decode(packet)
        yield from context.decode(None)

    try:
        for frame in frames():
            corrupt = frame.is_corrupt or (corrupt and not frame.key_frame)  # Damage spreads to the next keyframe.
            yield frame, corrupt
    finally:
        restart()
