"""A cache's folder, shared by every process that opens it. Each cache adds only where in it an entry lies.

An entry's file is deleted or replaced and never changed, so it can be mapped from a local disk. Locks only save work
and keep the totals: no read relies on one.

Opening a store imports no NumPy, since `dataperf run` does that before the script can set NumPy's variables.
"""

import contextlib
import errno
import functools
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from lightning_dataperf.cache.storage import disk
from lightning_dataperf.util import locks

if TYPE_CHECKING:
    from lightning_dataperf.cache.storage.entry import Entry, PendingEntry
    from lightning_dataperf.cache.storage.files import EntryFiles

INDEX = "dataperf-index"
"""The file that holds the totals and the locks. Deleting it tells running jobs to stop writing."""
Key = TypeVar("Key")
_GONE = (errno.ENOENT, errno.ESTALE)  # NFS gives the second for an open file that another host deletes.
_TOTALS_LOCK, _TOTALS_TIMEOUT_S = 0, 2.0


class StoreSize(NamedTuple):
    """What a store's entries take."""

    bytes: int = 0
    entries: int = 0


class Store(ABC, Generic[Key]):
    """Entries by their `Key`."""

    def __init__(self, folder: Path, create: bool) -> None:
        self.folder, self.is_remote = folder, disk.is_remote(folder)
        self.write_error: OSError | None = None
        """Set if we can read this cache but not add to it."""
        try:
            if create:
                folder.mkdir(exist_ok=True)
            self._open(os.O_RDWR | (os.O_CREAT if create else 0))
        except OSError as error:
            if not (folder / INDEX).exists():
                raise
            self.write_error = error
            self._open(os.O_RDONLY)
        if create and self.write_error is None:
            with contextlib.suppress(TimeoutError), self._totals_locked():
                self._repair()
        self._bytes_at_start = self.size().bytes
        self._twin: Store[Key] | None = None
        if twin := disk.remote_twin(folder):
            with contextlib.suppress(OSError):
                self._twin = self._open_twin(twin)

    @functools.cached_property
    def files(self) -> "EntryFiles":
        from lightning_dataperf.cache.storage.files import EntryFiles

        return EntryFiles()

    def get(self, key: Key, stamp: bytes) -> "Entry | None":
        """`None` if it is missing or damaged, or has another stamp."""
        try:
            found = self._read(key, stamp)
        except OSError as error:
            if error.errno not in _GONE:
                raise
            found = None
        return self._twin.get(key, stamp) if found is None and self._twin else found

    @abstractmethod
    def put(self, key: Key, pending: "PendingEntry", max_bytes: int | None) -> bool:
        """False if there is no room."""

    def size(self) -> StoreSize:
        return (self.read_size(self._index) if os.fstat(self._index).st_nlink else None) or StoreSize()

    def describe_entries(self) -> str:
        return f"{self.size().entries} entries"

    @staticmethod
    @abstractmethod
    def read_size(index: int) -> StoreSize | None:
        """From an open index file. `None` if that is damaged."""

    def limit(self, max_bytes: int | None) -> int:
        """By default as much stays free as the cache takes. Ask at each write, since other caches share the disk."""
        if max_bytes is not None:
            return max_bytes
        space = os.fstatvfs(self._index)
        return (space.f_bavail * space.f_frsize + self.size().bytes) // 2

    def give_space_back(self, error: OSError) -> None:
        """Deletes half. A full disk may be others' doing, so unlike a full quota it spares what earlier runs stored."""
        with self._totals_locked():
            self._cut_to(max(self.size().bytes // 2, 0 if error.errno == errno.EDQUOT else self._bytes_at_start))

    def lock(self, number: int, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        """Held while an entry is made. It yields whether we have it."""
        return contextlib.nullcontext(True) if self.write_error else locks.lock(self._index, 1 + number, timeout_s)

    def open_file(self, name: str, flags: int) -> int:
        """Open for the store's life. A write to it that fails at the close costs only a miss, as no read trusts it."""
        descriptor = os.open(self.folder / name, flags, 0o666)
        weakref.finalize(self, _close_quietly, descriptor).atexit = False
        return descriptor

    def _open(self, flags: int) -> None:
        self._index = self.open_file(INDEX, flags)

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

    @abstractmethod
    def _open_twin(self, folder: Path) -> "Store[Key]":
        """The same cache in the default folder, when that is on a network mount."""

    @abstractmethod
    def _read(self, key: Key, stamp: bytes) -> "Entry | None": ...

    @abstractmethod
    def _repair(self) -> None:
        """Sets the index up if it is new or damaged. The totals are locked."""

    @abstractmethod
    def _cut_to(self, limit: int) -> None:
        """Deletes entries, even those in use. The totals are locked."""


def _close_quietly(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)
