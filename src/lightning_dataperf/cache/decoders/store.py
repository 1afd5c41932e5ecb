"""Reading and writing the decode cache's entries, which have the same bytes as a `CachedDataset`'s.

An entry is written once and never changed. Its modification time holds when it was last used and, in its lowest bits, a
mark that its checksum was right. Any write to the file clears the mark, and so does a reboot.
"""

import contextlib
import os
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from lightning_dataperf.cache.decoders.folder import CacheFolder
from lightning_dataperf.cache.decoders.job import CLOCK_BITS, Job, clock_ns
from lightning_dataperf.cache.samples.store import LARGE_BYTES
from lightning_dataperf.cache.storage import disk, entry, mapping
from lightning_dataperf.cache.storage.entry import Entry, PendingEntry
from lightning_dataperf.process import checking, host

_NO_WAIT = getattr(os, "RWF_NOWAIT", None)
_COPIED_BYTES = 5 << 18
"""Up to a 640×480 picture, one read into reused memory is quicker than mapping it and faulting in its pages."""


class Found(NamedTuple):
    """An entry and its size. If it was not in memory, also how long the disk took."""

    entry: Entry
    size: int
    disk_s: float | None


class DecodeStore:
    """Entries by their key, for one job."""

    def __init__(self, folder: CacheFolder, job: Job) -> None:
        self._folder, self._job = folder, job

    def get(self, key: bytes, may_read_from_disk: Callable[[], bool]) -> Found | None:
        """`None` if it is missing or damaged, or if it is not in memory and may not be read from the disk."""
        for in_twin in (False, True) if self._folder.twin else (False,):
            try:
                return self._read(key, in_twin, may_read_from_disk)
            except OSError as error:
                if error.errno not in disk.GONE:
                    raise
        return None

    def put(self, key: bytes, pending: PendingEntry) -> bool:
        """False if there is no room. True too if another process has written it, or is writing it."""
        try:
            with self._folder.lock(key) as locked:
                return not locked or os.path.exists(self._folder.path_of(key)) or self._write(key, pending)
        except OSError as error:
            if disk.is_out_of_space(error) and not self._job.is_set("no_space"):
                self._job.set("no_space", True)  # No worker writes again, so the space that we give back stays free.
                with contextlib.suppress(OSError):
                    self._folder.give_space_back(error)
            raise

    def time_on_disk(self, key: bytes) -> float | None:
        """How long this entry takes to read once memory no longer holds it."""
        if not hasattr(os, "posix_fadvise"):
            return None
        with open(self._folder.path_of(key), "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return _time_to_read(file.fileno(), os.fstat(file.fileno()).st_size)

    def _read(self, key: bytes, in_twin: bool, may_read_from_disk: Callable[[], bool]) -> Found | None:
        descriptor = os.open(self._folder.path_of(key, in_twin), os.O_RDONLY)
        try:
            status, disk_s = os.fstat(descriptor), None
            if not _is_in_memory(descriptor, status.st_size):
                if not may_read_from_disk():
                    return None
                disk_s = _time_to_read(descriptor, status.st_size)
            remote = in_twin or self._folder.is_remote
            unverified = not remote and status.st_mtime_ns % 2**CLOCK_BITS != _mark(status)
            if status.st_size < LARGE_BYTES:
                found = entry.unpack(mapping.read(descriptor, 0, status.st_size), key)
            elif remote or status.st_size < _COPIED_BYTES:
                found = entry.read_checked(descriptor, status.st_size, key, verify=remote or unverified)
            else:
                found = entry.open_mapped(descriptor, status.st_size, key, verify=unverified)
            if found is None:
                self._discard(key)
                return None
            if status.st_mtime_ns < self._job.started_ns or unverified:
                self._note_use(descriptor, status)
            return Found(found, status.st_size, disk_s)
        finally:
            os.close(descriptor)

    def _write(self, key: bytes, pending: PendingEntry) -> bool:
        folder, job = self._folder, self._job
        if (descriptor := folder.create(key, pending.size, folder.limit(job.max_bytes), job.started_ns)) is None:
            return False
        try:
            try:
                if pending.size < LARGE_BYTES:
                    entry.write_all(descriptor, pending.packed(), 0)
                else:
                    pending.write(descriptor)
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)  # Only now do we know that the writes succeeded.
        except BaseException:
            with contextlib.suppress(OSError):
                folder.remove(key)
            raise
        self._note_use(folder.path_of(key), status)
        return True

    def _note_use(self, file: int | str, status: os.stat_result) -> None:
        now_ns = clock_ns()
        with contextlib.suppress(OSError):  # Another user's entry, or a read-only disk.
            os.utime(file, ns=(now_ns, now_ns | _mark(status)))
            self._job.add("used_bytes", status.st_size)

    def _discard(self, key: bytes) -> None:
        if not checking.active and self._folder.write_error is None:
            with self._folder.lock(key) as no_writer:
                if no_writer:
                    self._folder.remove(key)


def _mark(status: os.stat_result) -> int:
    """Odd, so that a file system with a coarser clock cannot give it."""
    return zlib.crc32(b"%d %d" % (status.st_ino, status.st_size), host.boot_id()) % (1 << CLOCK_BITS) | 1


def _is_in_memory(descriptor: int, size: int) -> bool:
    if _NO_WAIT is not None:
        try:
            os.preadv(descriptor, [bytearray(1)], size // 2, _NO_WAIT)
        except OSError as error:  # A file system that cannot tell, such as tmpfs, gives another error.
            return not isinstance(error, BlockingIOError)
    return True


def _time_to_read(descriptor: int, size: int) -> float:
    began, buffer = time.perf_counter(), bytearray(min(size, entry.CHUNK_BYTES))
    for offset in range(0, size, entry.CHUNK_BYTES):
        os.preadv(descriptor, [buffer], offset)
    return time.perf_counter() - began
