"""One cache's entries on disk, shared by every process that opens its folder.

Small entries share a pack, and are copied out and checked at each read. A large one is a file of its own, which is
replaced and never changed, so it can be mapped from a local disk. Locks only save work and keep the totals: no read
relies on one.
"""

import contextlib
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_dataperf.cache.samples import catalogue
from lightning_dataperf.cache.storage import disk, entry, mapping
from lightning_dataperf.cache.storage.entry import Entry, PendingEntry
from lightning_dataperf.process import host
from lightning_dataperf.util import locks

LARGE_BYTES = 256 << 10
_MAGIC = b"dperf-i1"
_TOTALS = struct.Struct("<8sQQQ")
_SLOT = struct.Struct("<QQQ")
_OWN_FILE = 2**64 - 1
_TOTALS_LOCK, _TOTALS_TIMEOUT_S = 0, 2.0
_SLOTS_PER_READ = 1 << 16


class StoreTotals(NamedTuple):
    """The head of the index file: the bytes and entries in use."""

    pack_bytes: int = 0
    file_bytes: int = 0
    entries: int = 0

    @property
    def bytes(self) -> int:
        return self.pack_bytes + self.file_bytes


class _IndexSlot(NamedTuple):
    """A sample's record in the index: where it is, its size, and its file's signature when it was last verified."""

    offset: int = 0
    capacity: int = 0
    """Added to the totals before the write, so a writer that is killed leaves nothing unaccounted for."""
    verified: int = 0

    @property
    def in_pack(self) -> bool:
        """False too if the record is empty or damaged."""
        return 0 < self.capacity < LARGE_BYTES and self.offset < 2**62


class SampleStore:
    """Reads and writes the entries in one cache folder."""

    def __init__(self, folder: Path, length: int, create: bool) -> None:
        self.folder, self.length, self._path = folder, length, str(folder)
        self.write_error: OSError | None = None
        """Set if we can read this cache but not add to it."""
        try:
            self._open(os.O_RDWR | (os.O_CREAT if create else 0))
        except OSError as error:
            if not (folder / catalogue.INDEX).exists():
                raise
            self.write_error = error
            self._open(os.O_RDONLY)
        if create and self.write_error is None:
            self._repair()
        self._remote, self._bytes_at_start = disk.is_remote(folder), self.totals().bytes
        self._twin: SampleStore | None = None
        if twin := disk.remote_twin(folder):
            with contextlib.suppress(OSError):
                self._twin = SampleStore(twin, length, create=False)

    def lock(self, index: int, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        """Held while a sample is loaded, so that others wait for it rather than load it too."""
        return contextlib.nullcontext(True) if self.write_error else locks.lock(self._index, 1 + index, timeout_s)

    def totals(self) -> StoreTotals:
        return (read_totals(self._index) if os.fstat(self._index).st_nlink else None) or StoreTotals()

    def get(self, index: int, stamp: bytes) -> Entry | None:
        try:
            found = self._read(index, stamp)
        except OSError as error:
            if error.errno not in disk.GONE:
                raise
            found = None
        return self._twin.get(index, stamp) if found is None and self._twin else found

    def indices(self) -> Iterator[int]:
        """Of the samples that are stored, whether or not they are fresh."""
        if self.totals().entries:
            yield from (index for index, _ in self._used_slots())
        if self._twin:
            yield from self._twin.indices()

    def put(self, index: int, pending: PendingEntry, max_bytes: int | None) -> bool:
        """False if there is no room. Nothing is evicted: under a shuffle, that trades one miss for another."""
        if self.write_error is not None:
            raise self.write_error
        try:
            return self._write(index, pending, max_bytes)
        except OSError as error:
            if disk.is_out_of_space(error):
                with contextlib.suppress(OSError):
                    self._shrink_to(disk.bytes_to_keep(error, self.totals().bytes, self._bytes_at_start))
            raise

    def drop(self, index: int) -> None:
        slot = self._slot(index)
        if slot.offset == _OWN_FILE:
            self._reserve(index, 0, None)
        elif slot.in_pack:  # Its space stays, for the sample that replaces it.
            entry.write_all(self._pack, bytes(slot.capacity), slot.offset)

    def _read(self, index: int, stamp: bytes) -> Entry | None:
        slot = self._slot(index)
        if slot.offset != _OWN_FILE:
            return entry.unpack(mapping.read(self._pack, slot.offset, slot.capacity), stamp) if slot.in_pack else None
        descriptor = os.open(catalogue.entry_path(self._path, index), os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if self._remote:
                return entry.read_checked(descriptor, status.st_size, stamp)
            signature = _signature(status)
            found = entry.open_mapped(descriptor, status.st_size, stamp, verify=signature != slot.verified)
        finally:
            os.close(descriptor)
        if found is not None and signature != slot.verified:
            with contextlib.suppress(OSError):
                self._mark_verified(index, signature)
        return found

    def _write(self, index: int, pending: PendingEntry, max_bytes: int | None) -> bool:
        slot = self._reserve(index, pending.size, max_bytes)
        if slot is None:
            return False
        if slot.offset != _OWN_FILE:
            entry.write_all(self._pack, pending.packed(), slot.offset)
            if self._remote:  # NFS reports a full quota only when a descriptor is closed.
                os.close(os.dup(self._pack))
            return True
        path = catalogue.entry_path(self._path, index, "draft")
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            try:
                pending.write(descriptor)
                signature = _signature(os.fstat(descriptor))
            finally:
                os.close(descriptor)  # Only now do we know that the writes succeeded.
            os.replace(path, catalogue.entry_path(self._path, index))
            self._mark_verified(index, signature)
        except BaseException as error:
            if isinstance(error, FileNotFoundError) and os.fstat(self._index).st_nlink:
                return True  # We were suspended for so long that another writer has taken over.
            with contextlib.suppress(OSError):
                self._reserve(index, 0, None)
            raise
        return True

    def _open(self, flags: int) -> None:
        if flags & os.O_CREAT:
            self.folder.mkdir(exist_ok=True)
        self._index, self._pack = (self._descriptor(name, flags) for name in (catalogue.INDEX, catalogue.PACK))

    def _descriptor(self, name: str, flags: int) -> int:
        descriptor = os.open(self.folder / name, flags, 0o666)
        weakref.finalize(self, disk.close_quietly, descriptor).atexit = False
        return descriptor

    def _repair(self) -> None:
        """A new index, or a damaged one, starts empty."""
        with locks.lock(self._index, _TOTALS_LOCK, _TOTALS_TIMEOUT_S) as locked:
            size = _slot_offset(self.length)
            if locked and (os.fstat(self._index).st_size != size or read_totals(self._index) is None):
                catalogue.delete_entries(self.folder)
                for descriptor, new_size in ((self._pack, 0), (self._index, 0), (self._index, size)):
                    os.ftruncate(descriptor, new_size)
                entry.write_all(self._index, _TOTALS.pack(_MAGIC, *StoreTotals()), 0)

    def _slot(self, index: int) -> _IndexSlot:
        data = os.pread(self._index, _SLOT.size, _slot_offset(index))
        return _IndexSlot(*_SLOT.unpack(data)) if len(data) == _SLOT.size else _IndexSlot()

    def _used_slots(self) -> Iterator[tuple[int, _IndexSlot]]:
        for first in range(0, self.length, _SLOTS_PER_READ):
            data = os.pread(self._index, _SLOT.size * _SLOTS_PER_READ, _slot_offset(first))
            slots = np.frombuffer(data, "<u8", len(data) // _SLOT.size * 3).reshape(-1, 3)
            for number in np.flatnonzero(slots[:, 1]).tolist():
                yield first + number, _IndexSlot(*slots[number].tolist())

    def _mark_verified(self, index: int, signature: int) -> None:
        os.pwrite(self._index, struct.pack("<Q", signature), _slot_offset(index + 1) - 8)

    def _reserve(self, index: int, size: int, max_bytes: int | None) -> _IndexSlot | None:
        """Deletes the sample's old file, and reserves `size` bytes for it. `None` if they do not fit."""
        old = self._slot(index)
        if 0 < size <= old.capacity < LARGE_BYTES and old.offset != _OWN_FILE:
            return old
        for suffix in ("sample", "draft") if size == 0 or size >= LARGE_BYTES or old.offset == _OWN_FILE else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(catalogue.entry_path(self._path, index, suffix))
        with self._locked_totals() as totals:
            old = self._slot(index)
            freed = old.capacity if old.offset == _OWN_FILE else 0
            pack_bytes, file_bytes = totals.pack_bytes, max(totals.file_bytes - freed, 0)
            used = pack_bytes + file_bytes
            limit = disk.default_limit(self._index, used) if max_bytes is None else max_bytes
            if not size or used + size > limit:
                new = _IndexSlot() if freed else old
            elif size >= LARGE_BYTES:
                new, file_bytes = _IndexSlot(_OWN_FILE, size), file_bytes + size
            else:
                new, pack_bytes = _IndexSlot(pack_bytes, size), pack_bytes + size
            entries = max(totals.entries + bool(new.capacity) - bool(old.capacity), 0)
            entry.write_all(self._index, _SLOT.pack(*new), _slot_offset(index))
            entry.write_all(self._index, _TOTALS.pack(_MAGIC, pack_bytes, file_bytes, entries), 0)
        return new if new.capacity == size else None

    def _shrink_to(self, limit: int) -> None:
        """Deletes large entries first, and then cuts the pack, which is never mapped."""
        with self._locked_totals() as (pack_bytes, file_bytes, entries):
            pack_bytes = min(pack_bytes, limit)
            os.ftruncate(self._pack, min(pack_bytes, os.fstat(self._pack).st_size))
            for index, slot in self._used_slots():
                if slot.offset == _OWN_FILE and pack_bytes + file_bytes > limit:
                    Path(catalogue.entry_path(self._path, index)).unlink(missing_ok=True)
                    file_bytes = max(file_bytes - slot.capacity, 0)
                elif slot.offset == _OWN_FILE or slot.offset + slot.capacity <= pack_bytes:
                    continue
                entry.write_all(self._index, _SLOT.pack(*_IndexSlot()), _slot_offset(index))
                entries = max(entries - 1, 0)
            entry.write_all(self._index, _TOTALS.pack(_MAGIC, pack_bytes, file_bytes, entries), 0)

    @contextlib.contextmanager
    def _locked_totals(self) -> Iterator[StoreTotals]:
        with locks.lock(self._index, _TOTALS_LOCK, _TOTALS_TIMEOUT_S) as locked:
            if not locked:
                raise TimeoutError("another process holds the cache's lock, and seems to be suspended")
            if not os.fstat(self._index).st_nlink or (totals := read_totals(self._index)) is None:
                raise FileNotFoundError("the cache was deleted or damaged while in use")
            yield totals


def read_totals(descriptor: int) -> StoreTotals | None:
    data = os.pread(descriptor, _TOTALS.size, 0)
    if len(data) < _TOTALS.size or not data.startswith(_MAGIC):
        return None
    totals = StoreTotals(*_TOTALS.unpack(data)[1:])
    return totals if max(totals) < 2**62 else None


def _slot_offset(index: int) -> int:
    return _TOTALS.size + index * _SLOT.size


def _signature(status: os.stat_result) -> int:
    """Changes if anything touches the file, and at a reboot, when a power cut may have lost some of its pages."""
    return (status.st_mtime_ns ^ status.st_ino << 24 ^ host.boot_id() << 32 ^ 1) % 2**64
