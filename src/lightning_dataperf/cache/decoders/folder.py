"""The decode cache's folder: its files, its size, and making room. `docs/decode-cache.md` describes the layout.

Nothing here imports NumPy, since `dataperf run` opens the folder before the script can set NumPy's variables.
"""

import contextlib
import os
import random
import re
import struct
import sys
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_dataperf.cache.samples.catalogue import INDEX
from lightning_dataperf.cache.storage import disk
from lightning_dataperf.util import folders, locks

NAME = "decoded-v1"
"""It holds the format's version, so that releases with other formats can share one `cache_dir`."""
_MAGIC = b"dperf-d1"
_SHARDS = 256
_TOTALS = struct.Struct(f"<8s{2 * _SHARDS}Q")  # Each shard's bytes and entries.
_SHARD_TOTALS = struct.Struct("<QQ")
_SHARD, _ENTRY = re.compile(r"[0-9a-f]{2}"), re.compile(r"[0-9a-f]{32}")
_JOB = re.compile(r"(\d+)-[0-9a-f]{32}\.job")
_TOTALS_LOCK, _TOTALS_TIMEOUT_S = 0, 2.0
_SAMPLE_FILES = 4096


class Usage(NamedTuple):
    """The size of the cache's entries."""

    bytes: int = 0
    entries: int = 0


class _File(NamedTuple):
    """An entry as its folder lists it. Its modification time is when it was last used."""

    used_ns: int
    size: int
    key: bytes


class CacheFolder:
    """One file for each entry, in 256 subfolders, and an index that adds up their sizes."""

    def __init__(self, root: Path, create: bool) -> None:
        self.path = root / NAME
        self.write_error: OSError | None = None
        """Set if we can read this cache but not add to it."""
        self._prefix = str(self.path)
        self._unused: list[_File] = []
        try:
            if create:
                folders.create(root)
                self.path.mkdir(exist_ok=True)
            self._index = os.open(self.path / INDEX, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
        except OSError as error:
            if not (self.path / INDEX).exists():
                raise
            self._index, self.write_error = os.open(self.path / INDEX, os.O_RDONLY), error
        weakref.finalize(self, disk.close_quietly, self._index).atexit = False
        if create and self.write_error is None:
            with self._totals_locked():
                self._checked_usage()
        self.is_remote, self.twin = disk.is_remote(self.path), disk.remote_twin(self.path)
        self._bytes_at_start = self.usage().bytes

    def path_of(self, key: bytes, in_twin: bool = False) -> str:
        return f"{self.twin if in_twin else self._prefix}/{key[0]:02x}/{key.hex()}"

    def usage(self) -> Usage:
        return (_read_totals(self._index) if os.fstat(self._index).st_nlink else None) or Usage()

    def limit(self, max_bytes: int | None) -> int:
        return disk.default_limit(self._index, self.usage().bytes) if max_bytes is None else max_bytes

    def lock(self, key: bytes) -> contextlib.AbstractContextManager[bool]:
        """Held while an entry is written, so that nobody takes it for a damaged one. It never waits."""
        return locks.lock(self._index, 1 + int.from_bytes(key[:6], "little"), 0.0)

    def create(self, key: bytes, size: int, limit: int, keep_since_ns: int) -> int | None:
        """Makes room, and opens a new file of this size. `None` if there is no room."""
        with self._totals_locked():
            if size > limit - _TOTALS.size or not self._make_room(limit - size, keep_since_ns):
                return None
            path, flags = self.path_of(key), os.O_RDWR | os.O_CREAT | os.O_EXCL
            try:
                descriptor = os.open(path, flags, 0o666)
            except FileNotFoundError:
                os.mkdir(os.path.dirname(path))
                descriptor = os.open(path, flags, 0o666)
            try:
                os.ftruncate(descriptor, size)  # So that a listing gives its full size, even if its writer is killed.
                self._add(key[0], size, 1)
            except BaseException:
                os.close(descriptor)
                os.unlink(path)
                raise
            return descriptor

    def remove(self, key: bytes) -> None:
        """For a damaged entry, whose size may have changed since it was counted."""
        with self._totals_locked():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path_of(key))
            self._list(key[0])

    def shrink_to(self, limit: int, keep_since_ns: int) -> None:
        with self._totals_locked():
            self._make_room(limit, keep_since_ns)

    def give_space_back(self, error: OSError) -> None:
        """Unlike `shrink_to`, this also deletes entries that running jobs have used."""
        with self._totals_locked():
            limit = disk.bytes_to_keep(error, self.usage().bytes, self._bytes_at_start)
            while self.usage().bytes > limit and (files := self._least_used(sys.maxsize)):
                while self.usage().bytes > limit and files:
                    self._evict(files.pop(0))  # The newest first, which are this job's.

    @contextlib.contextmanager
    def running_job(self, started_ns: int) -> Iterator[None]:
        """Tells other jobs to keep what has been used since this one started. The kernel frees a killed job's lock.

        On NFS a shared lock needs the file open for reading, and an exclusive one needs it open for writing.
        """
        import fcntl

        path = self.path / f"{started_ns}-{uuid.uuid4().hex}.job"
        with self._totals_locked():
            file = open(path, "x+b")  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_SH)
        with file:
            yield
            path.unlink(missing_ok=True)

    def _oldest_running_job_ns(self, ours_ns: int) -> int:
        import fcntl

        starts = [ours_ns]
        for path in folders.children(self.path, _JOB):
            mode = "r+b" if os.access(path, os.W_OK) else "rb"  # Another user's job.
            with contextlib.suppress(OSError), open(path, mode) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    starts.append(int(path.name.partition("-")[0]))
                else:
                    path.unlink()
        return min(starts)

    def _make_room(self, limit: int, keep_since_ns: int) -> bool:
        """Deletes the entries that have gone unused for longest, but none that a running job has used."""
        while self._checked_usage().bytes + _TOTALS.size > limit:
            if not self._unused:
                self._unused = self._least_used(self._oldest_running_job_ns(keep_since_ns))
                if not self._unused:
                    return self._checked_usage().bytes + _TOTALS.size <= limit
                continue  # The listing has corrected the totals.
            self._evict(self._unused.pop())
        return True

    def _evict(self, file: _File) -> None:
        """Unless it has been used since it was listed."""
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path := self.path_of(file.key)).st_mtime_ns == file.used_ns:
                os.unlink(path)  # Never truncated, so a job that has it mapped goes on safely.
                self._add(file.key[0], -file.size, -1)

    def _least_used(self, before_ns: int) -> list[_File]:
        """The oldest last. Keys are random, so in a large cache a few subfolders are a fair sample of it."""
        found: list[_File] = []
        for shard in random.SystemRandom().sample(range(_SHARDS), _SHARDS):
            found += [file for file in self._list(shard) if file.used_ns < before_ns]
            if len(found) >= _SAMPLE_FILES:
                return sorted(found, reverse=True)[-_SAMPLE_FILES // 8 :]
        return sorted(found, reverse=True)

    def _list(self, shard: int) -> list[_File]:
        """Also corrects the shard's totals, which are wrong if someone has deleted files by hand."""
        files = []
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{self._prefix}/{shard:02x}") as listing:
            for file in listing:
                if _ENTRY.fullmatch(file.name):
                    files.append(_File((status := file.stat()).st_mtime_ns, status.st_size, bytes.fromhex(file.name)))
        os.pwrite(self._index, _SHARD_TOTALS.pack(sum(file.size for file in files), len(files)), _offset(shard))
        return files

    def _add(self, shard: int, size: int, entries: int) -> None:
        old = Usage(*_SHARD_TOTALS.unpack(os.pread(self._index, _SHARD_TOTALS.size, _offset(shard))))
        new = max(old.bytes + size, 0), max(old.entries + entries, 0)
        os.pwrite(self._index, _SHARD_TOTALS.pack(*new), _offset(shard))

    def _checked_usage(self) -> Usage:
        if (usage := _read_totals(self._index)) is None:
            self._count_again()
        return usage or self.usage()

    def _count_again(self) -> None:
        """For a new index, or a damaged one."""
        os.ftruncate(self._index, 0)
        os.ftruncate(self._index, _TOTALS.size)
        for shard in folders.children(self.path, _SHARD):
            self._list(int(shard.name, 16))
        os.pwrite(self._index, _MAGIC, 0)

    @contextlib.contextmanager
    def _totals_locked(self) -> Iterator[None]:
        if self.write_error is not None:
            raise self.write_error
        with locks.lock(self._index, _TOTALS_LOCK, _TOTALS_TIMEOUT_S) as locked:
            if not locked:
                raise TimeoutError("another process holds the cache's lock")
            if not os.fstat(self._index).st_nlink:
                raise FileNotFoundError("the cache was deleted while in use")
            yield


def usage_in(root: Path) -> Usage:
    with contextlib.suppress(OSError), open(root / NAME / INDEX, "rb") as file:
        return _read_totals(file.fileno()) or Usage()
    return Usage()


def delete(folder: Path) -> None:
    """Anything that we did not write stays, and so do the folders that hold it."""
    (folder / INDEX).unlink(missing_ok=True)  # First, which tells running jobs to stop writing.
    for shard in folders.children(folder, _SHARD):
        folders.delete_matching(shard, _ENTRY)
    folders.delete_matching(folder, _JOB)


def _read_totals(descriptor: int) -> Usage | None:
    data = os.pread(descriptor, _TOTALS.size, 0)
    if len(data) < _TOTALS.size or not data.startswith(_MAGIC):
        return None
    numbers = _TOTALS.unpack(data)
    usage = Usage(sum(numbers[1::2]), sum(numbers[2::2]))
    return usage if max(usage) < 2**62 else None


def _offset(shard: int) -> int:
    return len(_MAGIC) + shard * _SHARD_TOTALS.size
