"""Counts and flags that a process shares with its workers, however they were started."""

import contextlib
import mmap
import os
import weakref
from typing import Literal, get_args

from lightning_dataperf.util import memory_files

Origin = tuple[str, int, int]
"""Where a spawned process finds the block: a path in /proc, and the device and inode that it must have."""
Count = Literal["hits", "misses", "saved_ns", "fill_ns", "loads", "load_ns"]
Flag = Literal["running", "full", "out_of_room", "no_space", "fault", "missing", "changed", "unchecked", "uncached"]
_ROWS = 4096
_COUNTS = {name: number * _ROWS for number, name in enumerate(get_args(Count))}
_FLAGS = {name: len(_COUNTS) * _ROWS + number for number, name in enumerate(get_args(Flag))}
_CELL_BYTES = 8 * (len(_COUNTS) * _ROWS + len(_FLAGS))


class SharedMemory:
    """A block of zeros. A forked child inherits it. A spawned one passes `origin`, and off Linux gets its own."""

    def __init__(self, size: int, origin: Origin | None = None) -> None:
        descriptor = _reopen(*origin, size) if origin else None
        self.origin, self.is_new = origin, descriptor is None
        if descriptor is None and memory_files.supported():
            with contextlib.suppress(OSError):
                made = memory_files.create("dataperf-counters")
                weakref.finalize(self, os.close, made).atexit = False
                os.ftruncate(made, size)
                descriptor, status = os.dup(made), os.fstat(made)
                self.origin = (f"/proc/{os.getpid()}/fd/{made}", status.st_dev, status.st_ino)
        self.view = memoryview(mmap.mmap(-1 if descriptor is None else descriptor, size))
        if descriptor is not None:
            os.close(descriptor)


class SharedCounts:
    """What one cache has done in a job. Each process ID has a row of counts, so adding needs no lock."""

    def __init__(self, table_bytes: int, origin: Origin | None) -> None:
        """`_table` has `table_bytes` more, for what only one of the caches keeps."""
        self._memory = SharedMemory(_CELL_BYTES + table_bytes, origin)
        self._cells, self._table = self._memory.view[:_CELL_BYTES].cast("q"), self._memory.view[_CELL_BYTES:]

    def add(self, name: Count, amount: int = 1) -> None:
        self._cells[_COUNTS[name] + os.getpid() % _ROWS] += amount

    def total(self, name: Count) -> int:
        return sum(self._cells[_COUNTS[name] : _COUNTS[name] + _ROWS])

    def is_set(self, name: Flag) -> bool:
        return bool(self._cells[_FLAGS[name]])

    def set(self, name: Flag, value: bool = True) -> None:
        self._cells[_FLAGS[name]] = value

    def first_time(self, name: Flag) -> bool:
        """Sets the flag. True only at the first call in any process, so that workers do not repeat a warning."""
        was_set = self.is_set(name)
        self.set(name)
        return not was_set


def _reopen(path: str, device: int, inode: int, size: int) -> int | None:
    with contextlib.suppress(OSError):
        if ((status := os.stat(path)).st_dev, status.st_ino, status.st_size) == (device, inode, size):
            return os.open(path, os.O_RDWR)
    return None
