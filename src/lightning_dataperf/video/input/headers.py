"""Reading container headers directly, for what FFmpeg reports slowly or not at all."""

import os
import struct
from typing import NamedTuple

import numpy as np

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MATROSKA, _SEGMENT, _CLUSTER = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_TRACKS, _PROJECTION = b"\x16\x54\xae\x6b", b"\x76\x70"
_ASF, _ASF_FILE_PROPERTIES = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("a1dcab8c47a9cf11")
_UPRIGHT = struct.pack(">5i", 1 << 16, 0, 0, 0, 1 << 16)
_HEAD_BYTES, _MAX_MOOV_BYTES = 1 << 13, 1 << 30


class ContainerInfo(NamedTuple):
    """What a container's header says about the file."""

    truncated: bool = False
    may_be_rotated: bool = False
    moov: bytes | None = None
    """An MP4's header, if it lists every frame."""


def has_full_header(head: bytes) -> bool:
    """Whether FFmpeg can list this file's packets without decoding a frame."""
    return head[4:8] in _MP4_BOXES or head.startswith(_MATROSKA)


def inspect(descriptor: int, size: int) -> ContainerInfo:
    head = os.pread(descriptor, _HEAD_BYTES, 0)
    if head[4:8] in _MP4_BOXES:
        return _mp4(descriptor, size)
    if head.startswith(_MATROSKA):
        return _matroska(head, size)
    if head.startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        return ContainerInfo(truncated=size < length + 8 < 0xFFFFFFFF)
    if head.startswith(b"FLV\1"):  # Each tag is followed by its own length.
        length = int.from_bytes(os.pread(descriptor, 4, size - 4), "big")
        tag = os.pread(descriptor, 4, max(size - 4 - length, 0))
        return ContainerInfo(truncated=length != int.from_bytes(tag[1:], "big") + 11)
    if head.startswith(_ASF) and 0 < (at := head.find(_ASF_FILE_PROPERTIES)) < len(head) - 92:
        is_live = head[at + 88] & 1
        return ContainerInfo(truncated=not is_live and size < int.from_bytes(head[at + 40 : at + 48], "little"))
    return ContainerInfo()


def composition_offsets(moov: bytes, packets: int) -> np.ndarray | None:
    """How long after its decoding each frame is shown (the `ctts` box), or `None` if the box is unusual."""
    at = moov.find(b"ctts")
    if at < 0:
        return np.zeros(packets, np.int64)
    length, _, _, runs = struct.unpack_from(">I4sII", moov.ljust(at + 12), max(at - 4, 0))
    if length != 16 + 8 * runs or at - 4 + length > len(moov) or moov.count(b"ctts") > 1:
        return None
    counts, delays = np.frombuffer(moov, ">i4", 2 * runs, at + 12).astype(np.int64).reshape(-1, 2).T
    return np.repeat(delays, counts) if counts.sum() == packets and counts.min(initial=0) >= 0 else None


def _mp4(descriptor: int, size: int) -> ContainerInfo:
    at, moov = 0, b""
    while at + 8 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", os.pread(descriptor, 16, at).ljust(16))
        length = size - at if length == 0 else long_length if length == 1 else length
        if at + length > size and kind in (b"moov", b"mdat", b"moof"):
            return ContainerInfo(truncated=True)
        if length < 8:
            break
        if kind == b"moov":
            moov = os.pread(descriptor, min(length, _MAX_MOOV_BYTES), at)
        at += length
    # A track's matrix lies further on where its header has 64-bit times.
    matrices = [track[52 if track[:1] == b"\1" else 40 :][:20] for track in moov.split(b"tkhd")[1:]]
    matrices += [movie[48 if movie[:1] == b"\1" else 36 :][:20] for movie in moov.split(b"mvhd")[1:]]
    may_be_rotated = not matrices or any(matrix != _UPRIGHT for matrix in matrices)
    return ContainerInfo(False, may_be_rotated, moov if moov and b"mvex" not in moov else None)


def _matroska(head: bytes, size: int) -> ContainerInfo:
    at, truncated = head.find(_SEGMENT) + 4, False
    if 4 <= at < len(head) - 8:
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1  # As a live recording leaves it.
        length = int.from_bytes(head[at : at + width], "big") & unknown
        truncated = length != unknown and at + width + length > size
    header, found, _ = head.partition(_CLUSTER)
    return ContainerInfo(truncated, may_be_rotated=not found or _TRACKS not in header or _PROJECTION in header)
