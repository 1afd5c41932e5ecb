"""One entry as bytes: a header, its outline in JSON, its arrays at 64-byte boundaries, and a checksum."""

import copy
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from lightning_dataperf.cache.storage.disk import LARGE_BYTES

_MAGIC = b"dperf-s1"
_HEADER = struct.Struct("<8s16sQQ")  # Magic, stamp, the whole entry's size, the outline's size.
_CHECKSUM = struct.Struct("<Q")
_ALIGNMENT = 64
CHUNK_BYTES = 4 << 20
"""Large writes give large pages, which map faster. This much stays in the CPU's cache for the checksum."""

Chunks = Callable[[], Iterable[np.ndarray]]
"""Gives a block's bytes in pieces, each valid until the next. All but the last are a multiple of 8 long."""


class Body:
    """The arrays of an entry, laid end to end."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[tuple[int, Chunks]] = []

    def add(self, size: int, chunks: Chunks) -> int:
        """Returns the block's offset."""
        self._blocks.append((size, chunks))
        offset, self.size = self.size, self.size + _padded(size)
        return offset

    def add_bytes(self, data: np.ndarray) -> int:
        return self.add(len(data), lambda: (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)))

    def chunks(self) -> Iterator[np.ndarray]:
        """The padded blocks in pieces. Each piece's length is a multiple of 8, which `_sum` needs."""
        for size, chunks in self._blocks:
            tail = np.zeros(_padded(size) - size + size % 8, np.uint8)
            for chunk in chunks():
                whole = len(chunk) - len(chunk) % 8
                tail[: len(chunk) - whole] = chunk[whole:]
                yield chunk[:whole]
            yield tail


class PendingEntry:
    """An entry that is yet to be written."""

    def __init__(self, stamp: bytes, outline: Any, body: Body) -> None:
        text = json.dumps(outline, separators=(",", ":")).encode()
        start = _padded(_HEADER.size + len(text))
        self.size, self._body = start + body.size + _CHECKSUM.size, body
        self._head = (_HEADER.pack(_MAGIC, stamp, self.size, len(text)) + text).ljust(start, b"\0")

    def chunks(self) -> Iterator[np.ndarray]:
        yield np.frombuffer(self._head, np.uint8)
        yield from self._body.chunks()

    def copied_to(self, buffer: np.ndarray) -> "PendingEntry":
        """The same entry, from a copy of its bytes in `buffer`."""
        end, clone = 0, copy.copy(self)
        for chunk in self.chunks():
            buffer[end : (end := end + len(chunk))] = chunk
        clone._head, clone._body = b"", Body()
        clone._body.add_bytes(buffer[:end])
        return clone

    def snapshot(self) -> tuple["PendingEntry", "Entry"]:
        """A copy, to write and to read, that the dataset's next load cannot alter by reusing a buffer."""
        buffer = np.empty(self.size, np.uint8)
        return self.copied_to(buffer), parse(buffer)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk.data)
        return digest.digest()

    def packed(self) -> bytes:
        """For a small entry, which is checked at every read."""
        data = b"".join([chunk.tobytes() for chunk in self.chunks()])
        return data + _CHECKSUM.pack(zlib.crc32(data))

    def write(self, descriptor: int) -> None:
        """To a file of its own. A large entry gets a plain sum, since a CRC would take as long as the write."""
        if self.size < LARGE_BYTES:
            write_all(descriptor, self.packed(), 0)
            return
        total = offset = 0
        for chunk in self.chunks():
            if len(chunk):
                offset = write_all(descriptor, chunk.data, offset)
                total += _sum(chunk)
        write_all(descriptor, _CHECKSUM.pack(total % 2**64), offset)


class Entry(NamedTuple):
    """An entry that has been read. Its body is writable, and private to the reader."""

    outline: Any
    body: np.ndarray


def unpack(data: np.ndarray, stamp: bytes) -> Entry | None:
    """A small entry, from the front of `data`. `None` if it is stale or damaged."""
    size = _size(data[: _HEADER.size].data, stamp)
    if size is None or size > len(data):
        return None
    end = size - _CHECKSUM.size
    return parse(data) if _CHECKSUM.unpack_from(data.data, end)[0] == zlib.crc32(data[:end].data) else None


def has_header(descriptor: int, size: int, stamp: bytes) -> bool:
    return _size(os.pread(descriptor, _HEADER.size, 0), stamp) == size


def has_checksum(size: int, read: Callable[[int, int], np.ndarray]) -> bool:
    """For a large entry. `read` takes an offset and a length."""
    end = size - _CHECKSUM.size
    total = sum(_sum(read(at, min(CHUNK_BYTES, end - at))) for at in range(0, end, CHUNK_BYTES))
    return read(end, _CHECKSUM.size).tobytes() == _CHECKSUM.pack(total % 2**64)


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    left = memoryview(data)
    while left:
        done = os.pwrite(descriptor, left, offset)
        left, offset = left[done:], offset + done
    return offset


def _size(header: bytes | memoryview, stamp: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    magic, stamped, size, _ = _HEADER.unpack(header)
    return size if magic == _MAGIC and stamped == stamp and size > _HEADER.size and size % 8 == 0 else None


def parse(data: np.ndarray) -> Entry:
    end = _HEADER.size + _HEADER.unpack_from(data.data)[3]
    text = data[_HEADER.size : end].tobytes()
    try:
        outline = msgspec.json.decode(text)
    except msgspec.DecodeError:  # It is several times quicker, but refuses NaN and lone surrogates.
        outline = json.loads(text)
    return Entry(outline, data[_padded(end) :])


def _sum(chunk: np.ndarray) -> int:
    return int(np.frombuffer(chunk.data, "<u8", len(chunk) // 8).sum())


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
