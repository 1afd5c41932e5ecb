"""Decoding with PyAV: every clip on a CPU, and on a GPU those that DALI cannot be given."""

import contextlib
import itertools
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_dataperf.video.input import bitstream
from lightning_dataperf.video.input.probe import BadVideo

Convert = Callable[[Any], np.ndarray]


def by_time(stream: Any, packets: Iterable[Any], wanted: Sequence[int], convert: Convert) -> list[np.ndarray] | None:
    """The frames with these timestamps, or `None` if any is missing or damaged."""
    left, found = set(wanted), {}
    with contextlib.closing(_decoded(stream.codec_context, packets, left)) as frames:
        for frame, corrupt in frames:
            if frame.pts in left:
                if corrupt:
                    return None
                left.remove(frame.pts)
                found[frame.pts] = convert(frame)
                if not left:
                    return [found[time] for time in wanted]
    return None


def by_count(stream: Any, numbers: Sequence[int], convert: Convert) -> list[np.ndarray]:
    """The frames with these numbers, counted by decoding from the start."""
    wanted = set(numbers)
    with contextlib.closing(_decoded(stream.codec_context, stream.container.demux(stream), None)) as frames:
        numbered = enumerate(itertools.islice(frames, numbers[-1] + 1))
        found = [convert(frame) for number, (frame, corrupt) in numbered if number in wanted and not corrupt]
    if len(found) < len(numbers):
        raise BadVideo("is damaged")
    return found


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
