"""A block of zeroed memory that a process shares with its workers, however they were started."""

import contextlib
import mmap
import os
import weakref

from lightning_dataperf.util import memory_files

Origin = tuple[str, int, int]
"""Where a spawned process finds the block: a path in /proc, and the device and inode that it must have."""


class SharedMemory:
    """A forked child inherits it. A spawned one passes `origin`, and off Linux gets a block of its own."""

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


def _reopen(path: str, device: int, inode: int, size: int) -> int | None:
    with contextlib.suppress(OSError):
        if ((status := os.stat(path)).st_dev, status.st_ino, status.st_size) == (device, inode, size):
            return os.open(path, os.O_RDWR)
    return None
