"""Reading the few bytes of a packet that set a stream's size, pixel format and other parameters."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

PARAMETER_SETS = {"h264": {7, 8}, "hevc": {33, 34}, "mpeg4": {0x20}}
"""The types of unit that a decoder needs first: SPS and PPS, or MPEG-4's video object layer."""
_PICTURES = {"h264": range(1, 6), "hevc": range(32), "mpeg4": range(0xB6, 0xB7)}
_START_CODE = re.compile(b"\0\0\1(?=.)", re.DOTALL)
_IDR = {"h264": {5}, "hevc": {19, 20}}
_AV1_SEQUENCE_HEADER, _VP9_RGB = 1, 7

Read = Callable[[int, int], bytes]
"""Gives so many bytes of a packet, from an offset."""


def reader(packet: Any) -> Read:
    return lambda count, at: bytes(memoryview(packet)[at : at + count])


class ParameterSets:
    """Follows the parameter sets of an H.264, HEVC or MPEG-4 stream from keyframe to keyframe."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self._codec, self._extradata = codec, extradata or b""
        self.kinds = PARAMETER_SETS.get(codec, set())
        self.changed: set[int] = set()
        """The kinds that have differed so far from those in the container's header."""

    def stands_alone(self, read: Read, size: int) -> bool:
        """Whether decoding can start at this keyframe. After a change it cannot, unless it repeats the new sets."""
        own = [unit for unit in self.units(read, size) if unit[0] in self.kinds] if self.kinds else []
        self.changed |= {kind for kind, at, length in own if read(length, at).rstrip(b"\0") not in self._extradata}
        return self.changed <= {unit[0] for unit in own}

    def units(self, read: Read, size: int) -> Iterator[tuple[int, int, int]]:
        """The type, offset and length of each unit of a packet, up to its first picture."""
        for at, length in self._extents(read, size):
            first = int.from_bytes(read(1, at), "big")
            kind = {"h264": first & 31, "hevc": first >> 1 & 63}.get(self._codec, first)
            yield kind, at, length
            if kind in _PICTURES[self._codec]:
                return

    def _extents(self, read: Read, size: int) -> Iterator[tuple[int, int]]:
        place = 4 if self._codec == "h264" else 21
        if self._extradata[:1] == b"\1" and len(self._extradata) > place:  # Each unit follows its length.
            at, width = 0, (self._extradata[place] & 3) + 1
            while at + width < size:
                length = int.from_bytes(read(width, at), "big")
                if length > size - at - width:  # Damage, which the decoder will report.
                    return
                yield at + width, length
                at += width + length
        else:
            starts = itertools.chain((code.end() for code in _START_CODE.finditer(read(size, 0))), [size + 3])
            yield from ((start, following - 3 - start) for start, following in itertools.pairwise(starts))


def is_idr(packet: Any, context: Any) -> bool:
    """Whether this is a keyframe of H.264 or HEVC that nothing refers back across."""
    if not packet.is_keyframe or context.name not in _IDR:
        return False
    units = ParameterSets(context.name, context.extradata).units(reader(packet), packet.size)
    return any(unit[0] in _IDR[context.name] for unit in units)


def match_header(packets: Sequence[Any], context: Any, size: tuple[int, int]) -> bool:
    """Whether these packets, which begin with a keyframe, keep to the `(height, width)` and format of their file."""
    codec, keyframes = context.codec.canonical_name, [packet for packet in packets if packet.is_keyframe]
    if any(packet.has_sidedata("new_extradata") for packet in packets):
        return False
    if codec == "vp8":
        return all(_vp8_size(reader(packet)(4, 6)) == size for packet in keyframes)
    if codec == "vp9":
        headers = {_vp9_header(frame) for packet in packets for frame in _vp9_frames(packet)} - {None}
        formats = {header[1] for header in headers if header and header[1]}
        in_range = all(each[-1] == (context.color_range == 2) for each in formats)
        return len(formats) == 1 and in_range and all(header and header[0] == size for header in headers)
    if codec == "av1":
        headers_found = {_av1_sequence_header(bytes(packet)) for packet in keyframes}
        return len(headers_found) == 1 and _av1_size(headers_found.pop()) == size
    sets = ParameterSets(codec, context.extradata)
    return bool(sets.kinds) and all(
        sets.stands_alone(reader(packet), packet.size) and not sets.changed for packet in keyframes
    )


def _bit_reader(data: bytes) -> Callable[[int], int]:
    """Gives the number in the next so many bits."""
    bits = iter("".join(f"{byte:08b}" for byte in data))
    return lambda count: int("0" + "".join(itertools.islice(bits, count)), 2)


def _vp8_size(fields: bytes) -> tuple[int, int]:
    return int.from_bytes(fields[2:], "little") & 0x3FFF, int.from_bytes(fields[:2], "little") & 0x3FFF


def _vp9_frames(packet: Any) -> Iterator[bytes]:
    """The first bytes of each frame in a packet. A superframe ends with a table of its frames' lengths."""
    read, at = reader(packet), 0
    marker = read(1, packet.size - 1)[0]
    width, frames = (marker >> 3 & 3) + 1, (marker & 7) + 1 if marker >> 5 == 0b110 else 1
    for number in range(frames):
        yield read(16, at)
        at += int.from_bytes(read(width, packet.size - 1 - (frames - number) * width), "little")


def _vp9_header(frame: bytes) -> tuple[tuple[int, int], tuple[int, ...]] | None:
    """A frame's size, and a keyframe's format, which ends with its range. `None` if it takes an earlier frame's."""
    take = _bit_reader(frame)
    take(2)
    profile = take(1) + 2 * take(1)
    take(profile == 3)
    if take(1):  # Shows an earlier frame.
        return None
    is_inter, shown, resilient = take(1), take(1), take(1)
    pixels: tuple[int, ...] = ()
    if not is_inter:
        _, depth, space = take(24), take(profile >= 2), take(3)
        full_range = space == _VP9_RGB or take(1)
        pixels = profile, depth, space, take(profile % 2 * (1 if space == _VP9_RGB else 3)), full_range
    elif take(not shown):  # An intra-only frame, which may have any format.
        return (0, 0), ()
    else:
        take(2 * (not resilient) + 20)
        if take(1) or take(1) or take(1):
            return None
    width, height = take(16) + 1, take(16) + 1
    return (height, width), pixels


def _av1_size(header: bytes) -> tuple[int, int] | None:
    """From a sequence header. `None` for a still picture's, or one with a decoder model."""
    take = _bit_reader(header)
    if take(5) & 1:
        return None
    if take(1):  # Timing.
        take(64)
        if take(1):  # Ticks in a picture, as a code of varying length.
            take(next((zeros for zeros in range(32) if take(1)), 0))
        if take(1):
            return None
    has_delays = take(1)
    for _ in range(take(5) + 1):  # Operating points.
        take(12)
        take(take(5) > 7)
        take(4 * take(has_delays))
    width_bits, height_bits = take(4) + 1, take(4) + 1
    width, height = take(width_bits) + 1, take(height_bits) + 1
    return height, width


def _av1_sequence_header(data: bytes) -> bytes:
    """Empty if the packet has none."""
    at = 0
    while at < len(data) and data[at] & 2:  # The unit has a length, in seven bits a byte.
        kind, length, at = data[at] >> 3 & 15, 0, at + 1 + (data[at] >> 2 & 1)
        for place, byte in enumerate(data[at : at + 8]):
            length, at = length | (byte & 127) << 7 * place, at + 1
            if byte < 128:
                break
        if kind == _AV1_SEQUENCE_HEADER:
            return data[at : at + length]
        at += length
    return b""
