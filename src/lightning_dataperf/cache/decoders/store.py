"""Where the decode cache's entries lie: each in a file named by its key.

In format 1 the folder holds `XX/KEY` for each entry, which is never changed; `dataperf-index`, with the bytes and
entries of each subfolder; and a `TIME-ID.job` that each running job keeps locked.

An entry's modification time holds when it was last used and, in its lowest bits, a mark that its checksum was right.
Any write to the file clears the mark, and so does a reboot. Where no mark can be kept or trusted, as on Lustre, which
drops those bits, each job checks an entry once and remembers that.
"""

import contextlib
import os
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_dataperf.cache.decoders import shards
from lightning_dataperf.cache.decoders.job import CLOCK_BITS, DecodeJob, clock_ns
from lightning_dataperf.cache.decoders.payoff import Payoff
from lightning_dataperf.cache.storage.store import Store, StoreSize
from lightning_dataperf.measure import labels
from lightning_dataperf.process import checking, host

if TYPE_CHECKING:
    from lightning_dataperf.cache.storage.entry import Entry, PendingEntry

NAME = "decoded-v1"
"""It holds the format's version, so that releases with other formats can share one `cache_dir`."""
_NO_WAIT = getattr(os, "RWF_NOWAIT", None)
_COPIED_BYTES = 5 << 18
"""Up to a 640×480 picture, one read into reused memory is quicker than mapping it and faulting in its pages."""
_IN_MEMORY_S, _READ_BYTES = 100e-6, 4 << 20


@labels.stage("cache")
class DecodeStore(Store[bytes]):
    """One job's access to the entries. A key is also its entry's stamp."""

    def __init__(self, folder: Path, job: DecodeJob, create: bool) -> None:
        self._job, self.payoff = job, Payoff()
        super().__init__(folder, create)

    @staticmethod
    def read_size(index: int) -> StoreSize | None:
        return shards.read_size(index)

    def put(self, key: bytes, pending: "PendingEntry", max_bytes: int | None) -> bool:
        """True too if another process has written it, or is writing it."""
        path = self._shards.path_of(key)
        with self._lock_entry(key) as locked:
            if not locked or os.path.exists(path):
                return True
            with self._totals_locked():
                descriptor = self._shards.create(key, pending.size, self.limit(max_bytes))
            if descriptor is None:
                return False
            try:
                status = self.files.write(descriptor, pending)
            except BaseException:
                with contextlib.suppress(OSError), self._totals_locked():
                    self._shards.remove(key)
                raise
            _note_use(path, status)
            return True

    @contextlib.contextmanager
    def running_job(self) -> Iterator[None]:
        """Shrinks the cache to this job's limit, and tells other jobs to keep what is used from now on.

        On NFS a shared lock needs the file open for reading, and an exclusive one needs it open for writing.
        """
        import fcntl

        path = self.folder / f"{self._job.started_ns}-{uuid.uuid4().hex}.job"
        with self._totals_locked():
            self._shards.make_room(self.limit(self._job.max_bytes))
            file = open(path, "x+b")  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_SH)  # The kernel frees a killed job's lock.
        with file:
            yield
            path.unlink(missing_ok=True)

    def _read(self, key: bytes, stamp: bytes) -> "Entry | None":
        descriptor = os.open(self._shards.path_of(key), os.O_RDONLY)
        try:
            status, disk_s = os.fstat(descriptor), 0.0
            if not _is_in_memory(descriptor, status.st_size):
                if not self.payoff.worth_reading_from_disk(time.monotonic()):
                    return None
                disk_s = _time_to_read(descriptor, status.st_size)
            cell = int.from_bytes(key[:4], "little") % len(self._job.verified)
            marked = not self.is_remote and status.st_mtime_ns % 2**CLOCK_BITS == _mark(status)
            verify = not marked and self._job.verified[cell] != _signature(descriptor)
            may_map = status.st_size >= _COPIED_BYTES and not self.is_remote
            if (found := self.files.read(descriptor, status.st_size, stamp, verify, may_map)) is None:
                self._discard(key)
                return None
            if status.st_mtime_ns < self._job.started_ns:
                _note_use(descriptor, status)
            if verify:
                self._job.verified[cell] = _signature(descriptor)
            if disk_s:
                self.payoff.note_read_from_disk(time.monotonic(), disk_s, found.outline.get("cost_s", 0.0))
                self._job.add("saved_ns", -round(disk_s * 1e9))
            return found
        finally:
            os.close(descriptor)

    def _open(self, flags: int) -> None:
        super()._open(flags)
        self._shards = shards.Shards(self.folder, self._index, self._job.started_ns)

    def _open_twin(self, folder: Path) -> "DecodeStore":
        return DecodeStore(folder, self._job, create=False)

    def _repair(self) -> None:
        self._shards.checked_bytes()

    def _cut_to(self, limit: int) -> None:
        self._shards.cut_to(limit)

    def _lock_entry(self, key: bytes) -> contextlib.AbstractContextManager[bool]:
        """Held while an entry is written, so that nobody takes it for a damaged one."""
        return self.lock(int.from_bytes(key[:6], "little"), timeout_s=0.0)

    def _discard(self, key: bytes) -> None:
        if not checking.active and self.write_error is None:
            with self._lock_entry(key) as no_writer:
                if no_writer:
                    with self._totals_locked():
                        self._shards.remove(key)


def _note_use(file: int | str, status: os.stat_result) -> None:
    now_ns = clock_ns()
    with contextlib.suppress(OSError):  # Another user's entry, or a read-only disk.
        os.utime(file, ns=(now_ns, now_ns | _mark(status)))


def _mark(status: os.stat_result) -> int:
    """Odd, so that a file system with a coarser clock cannot give it."""
    return zlib.crc32(b"%d %d" % (status.st_ino, status.st_size), host.boot_id()) % (1 << CLOCK_BITS) | 1


def _signature(descriptor: int) -> int:
    """With the stored checksum, which is written last: a half-written file may reuse an inode and its times."""
    status = os.fstat(descriptor)
    checksum = int.from_bytes(os.pread(descriptor, 8, max(status.st_size - 8, 0)), "little")
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, checksum)) % 2**64


def _is_in_memory(descriptor: int, size: int) -> bool:
    """Where the kernel will not say, as on overlayfs, the time to read one byte does."""
    if _NO_WAIT is not None:
        try:
            os.preadv(descriptor, [bytearray(1)], size // 2, _NO_WAIT)
            return True
        except BlockingIOError:
            return False
        except OSError:
            pass
    began = time.perf_counter()
    os.preadv(descriptor, [bytearray(1)], size // 2)
    return time.perf_counter() - began < _IN_MEMORY_S


def _time_to_read(descriptor: int, size: int) -> float:
    began, buffer = time.perf_counter(), bytearray(min(size, _READ_BYTES))
    for offset in range(0, size, _READ_BYTES):
        os.preadv(descriptor, [buffer], offset)
    return time.perf_counter() - began
