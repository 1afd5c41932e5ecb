"""Where a `CachedDataset`'s entries lie: small ones in one pack, large ones in files of their own, both by index."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_dataperf.cache.samples import catalogue
from lightning_dataperf.cache.storage import entry, mapping
from lightning_dataperf.cache.storage.disk import LARGE_BYTES
from lightning_dataperf.cache.storage.entry import Entry, PendingEntry
from lightning_dataperf.cache.storage.store import Store, StoreSize
from lightning_dataperf.process import host

_MAGIC = b"dperf-i1"
_TOTALS = struct.Struct("<8sQQQ")
_SLOT = struct.Struct("<QQQ")
_OWN_FILE = 2**64 - 1
_SLOTS_PER_READ = 1 << 16


class _IndexHead(NamedTuple):
    """The head of the index file: the bytes and entries in use."""

    pack_bytes: int = 0
    file_bytes: int = 0
    entries: int = 0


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


class SampleStore(Store[int]):
    """Nothing is evicted: under a shuffle, that trades one miss for another."""

    def __init__(self, folder: Path, length: int, create: bool) -> None:
        self.length, self._path = length, str(folder)
        super().__init__(folder, create)

    @staticmethod
    def read_size(index: int) -> StoreSize | None:
        totals = _read_totals(index)
        return None if totals is None else StoreSize(totals.pack_bytes + totals.file_bytes, totals.entries)

    def describe_entries(self) -> str:
        return f"{self.size().entries} of {self.length} samples"

    def indices(self) -> Iterator[int]:
        """Of the samples that are stored, whether or not they are fresh."""
        if self.size().entries:
            yield from (index for index, _ in self._used_slots())
        if isinstance(self._twin, SampleStore):
            yield from self._twin.indices()

    def put(self, index: int, pending: PendingEntry, max_bytes: int | None) -> bool:
        if self.write_error is not None:
            raise self.write_error
        slot = self._reserve(index, pending.size, max_bytes)
        if slot is None:
            return False
        if slot.offset != _OWN_FILE:
            entry.write_all(self._pack, pending.packed(), slot.offset)
            if self.is_remote:  # NFS reports a full quota only when a descriptor is closed.
                os.close(os.dup(self._pack))
            return True
        path = catalogue.entry_path(self._path, index, "draft")
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            signature = _signature(self.files.write(descriptor, pending))
            os.replace(path, catalogue.entry_path(self._path, index))
            self._mark_verified(index, signature)
        except BaseException as error:
            if isinstance(error, FileNotFoundError) and os.fstat(self._index).st_nlink:
                return True  # We were suspended for so long that another writer has taken over.
            with contextlib.suppress(OSError):
                self._reserve(index, 0, None)
            raise
        return True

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
            signature = _signature(status)
            verify = self.is_remote or signature != slot.verified
            found = self.files.read(descriptor, status.st_size, stamp, verify, may_map=not self.is_remote)
        finally:
            os.close(descriptor)
        if found is not None and verify and not self.is_remote:
            with contextlib.suppress(OSError):
                self._mark_verified(index, signature)
        return found

    def _open(self, flags: int) -> None:
        super()._open(flags)
        self._pack = self.open_file(catalogue.PACK, flags)

    def _open_twin(self, folder: Path) -> "SampleStore":
        return SampleStore(folder, self.length, create=False)

    def _repair(self) -> None:
        """It starts empty."""
        size = _slot_offset(self.length)
        if os.fstat(self._index).st_size != size or _read_totals(self._index) is None:
            catalogue.delete_entries(self.folder)
            for descriptor, new_size in ((self._pack, 0), (self._index, 0), (self._index, size)):
                os.ftruncate(descriptor, new_size)
            entry.write_all(self._index, _TOTALS.pack(_MAGIC, *_IndexHead()), 0)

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
        with self._totals_locked():
            totals, old = self._totals(), self._slot(index)
            freed = old.capacity if old.offset == _OWN_FILE else 0
            pack_bytes, file_bytes = totals.pack_bytes, max(totals.file_bytes - freed, 0)
            if not size or pack_bytes + file_bytes + size > self.limit(max_bytes):
                new = _IndexSlot() if freed else old
            elif size >= LARGE_BYTES:
                new, file_bytes = _IndexSlot(_OWN_FILE, size), file_bytes + size
            else:
                new, pack_bytes = _IndexSlot(pack_bytes, size), pack_bytes + size
            entries = max(totals.entries + bool(new.capacity) - bool(old.capacity), 0)
            entry.write_all(self._index, _SLOT.pack(*new), _slot_offset(index))
            entry.write_all(self._index, _TOTALS.pack(_MAGIC, pack_bytes, file_bytes, entries), 0)
        return new if new.capacity == size else None

    def _cut_to(self, limit: int) -> None:
        """Deletes large entries first, and then cuts the pack, which is never mapped."""
        pack_bytes, file_bytes, entries = self._totals()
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

    def _totals(self) -> _IndexHead:
        if (totals := _read_totals(self._index)) is None:
            raise FileNotFoundError("the cache was damaged while in use")
        return totals


def _read_totals(descriptor: int) -> _IndexHead | None:
    data = os.pread(descriptor, _TOTALS.size, 0)
    if len(data) < _TOTALS.size or not data.startswith(_MAGIC):
        return None
    totals = _IndexHead(*_TOTALS.unpack(data)[1:])
    return totals if max(totals) < 2**62 else None


def _slot_offset(index: int) -> int:
    return _TOTALS.size + index * _SLOT.size


def _signature(status: os.stat_result) -> int:
    """Changes if anything touches the file, and at a reboot, when a power cut may have lost some of its pages."""
    return (status.st_mtime_ns ^ status.st_ino << 24 ^ host.boot_id() << 32 ^ 1) % 2**64
