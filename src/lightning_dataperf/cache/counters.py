"""Hits and misses, added up over a process and its workers."""

import contextlib
import mmap
import os
import weakref
from typing import Any

_ROWS = 4096
_TOPICS = ("full", "fault", "missing", "changed")
_NUMBERED_TOPICS = 1021
_BYTES = 8 * (2 * _ROWS + len(_TOPICS) + _NUMBERED_TOPICS)


class Counters:
    """Hits, misses and the warnings given, in shared memory. Each process ID has a row, so counting needs no lock."""

    def __init__(self, origin: tuple[str, int, int] | None = None) -> None:
        descriptor = _reopen(*origin) if origin else None
        self._origin = origin
        if descriptor is None and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                made = os.memfd_create("dataperf-counters")
                weakref.finalize(self, os.close, made).atexit = False
                os.ftruncate(made, _BYTES)
                descriptor, status = os.dup(made), os.fstat(made)
                self._origin = (f"/proc/{os.getpid()}/fd/{made}", status.st_dev, status.st_ino)
        self._cells = memoryview(mmap.mmap(-1 if descriptor is None else descriptor, _BYTES)).cast("q")
        if descriptor is not None:
            os.close(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Counters, (self._origin,)

    def count(self, hit: bool) -> None:
        self._cells[os.getpid() % _ROWS + (0 if hit else _ROWS)] += 1

    def totals(self) -> tuple[int, int]:
        return sum(self._cells[:_ROWS]), sum(self._cells[_ROWS : 2 * _ROWS])

    def first_time(self, topic: str | int) -> bool:
        """True only at the first call for `topic` in any process, so that workers do not repeat a warning."""
        seen = self.has_seen(topic)
        self._cells[_cell(topic)] = 1
        return not seen

    def has_seen(self, topic: str | int) -> bool:
        return bool(self._cells[_cell(topic)])


def _cell(topic: str | int) -> int:
    return 2 * _ROWS + (_TOPICS.index(topic) if isinstance(topic, str) else len(_TOPICS) + topic % _NUMBERED_TOPICS)


def _reopen(path: str, device: int, inode: int) -> int | None:
    """A spawned process reaches its parent's memory file through /proc."""
    with contextlib.suppress(OSError):
        if ((status := os.stat(path)).st_dev, status.st_ino, status.st_size) == (device, inode, _BYTES):
            return os.open(path, os.O_RDWR)
    return None
