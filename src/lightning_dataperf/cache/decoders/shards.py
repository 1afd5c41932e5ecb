"""The decode cache's 256 subfolders: adding up their sizes, and deleting entries to make room."""

import contextlib
import os
import random
import re
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from lightning_dataperf.cache.storage.store import INDEX, StoreSize
from lightning_dataperf.util import folders

_MAGIC = b"dperf-d1"
_SHARDS = 256
_TOTALS = struct.Struct(f"<8s{2 * _SHARDS}Q")  # Each shard's bytes and entries.
_SHARD_TOTALS = struct.Struct("<QQ")
_SHARD, _ENTRY = re.compile(r"[0-9a-f]{2}"), re.compile(r"[0-9a-f]{32}")
_JOB = re.compile(r"(\d+)-[0-9a-f]{32}\.job")
_SAMPLE_FILES = 4096


class _File(NamedTuple):
    """An entry as its folder lists it. Its modification time is when it was last used."""

    used_ns: int
    size: int
    key: bytes


class Shards:
    """The caller of any method but `path_of` has locked the totals."""

    def __init__(self, folder: Path, index: int, started_ns: int) -> None:
        self._folder, self._prefix, self._index, self._started_ns = folder, str(folder), index, started_ns
        self._unused: list[_File] = []

    def path_of(self, key: bytes) -> str:
        return f"{self._prefix}/{key[0]:02x}/{key.hex()}"

    def create(self, key: bytes, size: int, limit: int) -> int | None:
        """Makes room, and opens a new file of this size. `None` if there is no room."""
        if size > limit - _TOTALS.size or not self.make_room(limit - size):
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
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path_of(key))
        self._list(key[0])

    def make_room(self, limit: int) -> bool:
        """Deletes the entries that have gone unused for longest, but none that a running job has used."""
        while self.checked_bytes() + _TOTALS.size > limit:
            if not self._unused:
                self._unused = self._least_used(self._oldest_running_job_ns())
                if not self._unused:
                    return self.checked_bytes() + _TOTALS.size <= limit
                continue  # The listing has corrected the totals.
            self._evict(self._unused.pop())
        return True

    def cut_to(self, limit: int) -> None:
        """Deletes the newest entries first, which are this job's."""
        while self.checked_bytes() > limit and (files := self._least_used(sys.maxsize)):
            while self.checked_bytes() > limit and files:
                self._evict(files.pop(0))

    def checked_bytes(self) -> int:
        """A new index, or a damaged one, is counted again."""
        if (size := read_size(self._index)) is None:
            os.ftruncate(self._index, 0)
            os.ftruncate(self._index, _TOTALS.size)
            for shard in folders.children(self._folder, _SHARD):
                self._list(int(shard.name, 16))
            os.pwrite(self._index, _MAGIC, 0)
        return (size or read_size(self._index) or StoreSize()).bytes

    def _oldest_running_job_ns(self) -> int:
        import fcntl

        starts = [self._started_ns]
        for path in folders.children(self._folder, _JOB):
            mode = "r+b" if os.access(path, os.W_OK) else "rb"  # Another user's job.
            with contextlib.suppress(OSError), open(path, mode) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    starts.append(int(path.name.partition("-")[0]))
                else:
                    path.unlink()
        return min(starts)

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
        old = StoreSize(*_SHARD_TOTALS.unpack(os.pread(self._index, _SHARD_TOTALS.size, _offset(shard))))
        new = max(old.bytes + size, 0), max(old.entries + entries, 0)
        os.pwrite(self._index, _SHARD_TOTALS.pack(*new), _offset(shard))


def delete(folder: Path) -> None:
    """Anything that we did not write stays, and so do the folders that hold it."""
    (folder / INDEX).unlink(missing_ok=True)  # First, which tells running jobs to stop writing.
    for shard in folders.children(folder, _SHARD):
        folders.delete_matching(shard, _ENTRY)
    folders.delete_matching(folder, _JOB)


def read_size(descriptor: int) -> StoreSize | None:
    data = os.pread(descriptor, _TOTALS.size, 0)
    if len(data) < _TOTALS.size or not data.startswith(_MAGIC):
        return None
    numbers = _TOTALS.unpack(data)
    size = StoreSize(sum(numbers[1::2]), sum(numbers[2::2]))
    return size if max(size) < 2**62 else None


def _offset(shard: int) -> int:
    return len(_MAGIC) + shard * _SHARD_TOTALS.size
