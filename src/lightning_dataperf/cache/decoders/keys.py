"""An entry's key: a hash of the encoded bytes, the decoder's arguments and the library's version."""

import os
import platform
from collections.abc import Callable
from typing import Any

import xxhash

_BLOCK_BYTES = 256 << 10
_MACHINE = platform.machine()  # SIMD code may round differently on another architecture.


def of_bytes(settings: object, data: Any) -> bytes:
    """`settings` must have a `repr` that shows all of it."""
    digest = _start(settings)
    digest.update(data)
    return digest.digest()


def of_file(settings: object, read: Callable[[int], bytes]) -> bytes:
    """From the file's position to its end."""
    digest = _start(settings)
    while block := read(_BLOCK_BYTES):
        digest.update(block)
    return digest.digest()


def of_descriptor(settings: object, descriptor: int) -> bytes:
    """Of the whole file. Its position stays, since a file object's buffer relies on it."""
    digest, offset = _start(settings), 0
    while block := os.pread(descriptor, _BLOCK_BYTES, offset):
        digest.update(block)
        offset += len(block)
    return digest.digest()


def _start(settings: object) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(f"{_MACHINE} {settings!a}\n".encode())
