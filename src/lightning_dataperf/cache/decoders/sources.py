"""The files and bytes that a cached call reads, and their digests.

A short file is hashed at every call. A long one is hashed once, and known again by its device, inode, size and both
change times. No program can set the second of those.
"""

import functools
import io
import os
import stat
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_dataperf.cache.decoders import keys
from lightning_dataperf.cache.decoders.client import Client
from lightning_dataperf.cache.storage.entry import Body
from lightning_dataperf.process import host

LONG_BYTES = 1 << 20
_SETTLED_NS, _SETTLED_IN_WHOLE_SECONDS_NS = 100_000_000, 3_000_000_000
_MAX_KNOWN = 1 << 16
_known: dict[object, bytes] = {}


class Notes:
    """The digests of long files, as tiny entries, so that other workers and later runs need not read those again."""

    def __init__(self, client: Client) -> None:
        self._client, self.has_new = client, False

    def digest(self, identity: object, descriptor: int) -> bytes:
        if (found := self._client.get(key := keys.of_bytes(identity, b""))) is not None:
            return bytes.fromhex(found.outline["digest"])
        began, digest = time.monotonic(), keys.of_descriptor((), descriptor)
        self.has_new = True
        if self._client.may_store():
            self._client.put(key, {"digest": digest.hex(), "cost_s": time.monotonic() - began}, Body())
        return digest


class EncodedInput(NamedTuple):
    """One input of a call."""

    size: int
    digest: Callable[[Notes | None], bytes]
    """Of its bytes as they are now. It raises if they cannot be read."""


def of(file: Any) -> EncodedInput | None:
    """For a regular file, by its path or open, and for a `BytesIO`. All of it counts, whatever its position."""
    try:
        if type(file) is io.BytesIO:
            return EncodedInput(len(file.getvalue()), lambda notes: keys.of_bytes((), file.getvalue()))
        if isinstance(file, (str, bytes, os.PathLike)):
            status, digest = os.stat(file), functools.partial(_digest_of_path, file)
        elif type(file.raw if type(file) is io.BufferedReader else file) is io.FileIO:
            status, digest = os.fstat(file.fileno()), functools.partial(_digest, file.fileno())
        else:
            return None
    except (OSError, TypeError, ValueError):  # The library says what is wrong, in its own way.
        return None
    return EncodedInput(status.st_size, digest) if stat.S_ISREG(status.st_mode) else None


def of_bytes(data: Any) -> EncodedInput:
    return EncodedInput(len(data), lambda notes: keys.of_bytes((), data))


def pinned(path: Any) -> EncodedInput | None:
    """For a decoder that opens the file now and reads it later. Its digest raises if the file has changed by then."""
    if (source := of(path)) is None:
        return None
    try:
        status = os.stat(path)
        first = None if _is_settled(status) else source.digest(None)
    except OSError:
        return None

    def digest(notes: Notes | None) -> bytes:
        now = source.digest(notes)
        if _identity(os.stat(path)) != _identity(status) or first not in (None, now):
            raise OSError(f"{path} has changed since it was opened")
        return now

    return EncodedInput(source.size, digest)


def _digest_of_path(path: Any, notes: Notes | None) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)  # A network mount brings the times up to date only as a file is opened.
    try:
        return _digest(descriptor, notes)
    finally:
        os.close(descriptor)


def _digest(descriptor: int, notes: Notes | None) -> bytes:
    status = os.fstat(descriptor)
    if notes is None or status.st_size < LONG_BYTES or not _is_settled(status):
        return keys.of_descriptor((), descriptor)
    if (digest := _known.get(identity := _identity(status))) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        digest = _known[identity] = notes.digest(identity, descriptor)
    return digest


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """A device's number means something only on one machine, and until it restarts."""
    return host.boot_id(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_settled(status: os.stat_result) -> bool:
    """Whether the file system's clock has ticked since the last change. Until then, a write may leave no trace."""
    wait_ns = _SETTLED_NS if status.st_ctime_ns % 1_000_000_000 else _SETTLED_IN_WHOLE_SECONDS_NS
    return time.time_ns() - status.st_ctime_ns > wait_ns
