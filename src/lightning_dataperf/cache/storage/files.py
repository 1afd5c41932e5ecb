"""Reading and writing an entry that has a file of its own.

A private mapping reads only the pages that are touched, which suits a crop. But each page that is written to is then
faulted in and copied alone, at several times the cost of one copy of the whole. So once a program has overwritten a
hit, its next hits of that size are copied into reused memory. Both ways give the same bytes.
"""

import os
import weakref
from functools import partial

import numpy as np

from lightning_dataperf.cache.storage import buffers, entry, mapping
from lightning_dataperf.cache.storage.disk import LARGE_BYTES
from lightning_dataperf.cache.storage.entry import Entry, PendingEntry

_COPIES_AFTER_A_WRITE = 32
"""Then one hit is mapped again, to see whether the program still overwrites them."""
_REUSED_BYTES = 2 << 20
"""`malloc` reuses smaller blocks by itself."""


class EntryFiles:
    """One process's reads and writes for one store."""

    def __init__(self) -> None:
        self.buffers = buffers.Buffers()
        self._copies_left: dict[int, int] = {}
        self._last_view: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def read(self, descriptor: int, size: int, stamp: bytes, verify: bool, may_map: bool) -> Entry | None:
        """`None` if it is stale or damaged. Without `verify`, a large entry's checksum is taken to be right."""
        if size < LARGE_BYTES:
            return entry.unpack(mapping.read(descriptor, 0, size), stamp)
        if not entry.has_header(descriptor, size, stamp):
            return None
        buffers.keep_freed_memory_in_worker()
        if may_map and (view := self._map(descriptor, size)) is not None:
            is_right = not verify or entry.has_checksum(size, partial(mapping.read, descriptor))
            return entry.parse(view) if is_right else None
        data = mapping.read(descriptor, 0, size, self.buffers.lend(size) if size >= _REUSED_BYTES else None)
        is_right = len(data) == size and (not verify or entry.has_checksum(size, lambda at, n: data[at : at + n]))
        return entry.parse(data) if is_right else None

    def write(self, descriptor: int, pending: PendingEntry) -> os.stat_result:
        """Closes the file. NFS reports a full quota only then, so nothing may be marked as verified earlier."""
        try:
            if pending.size >= LARGE_BYTES:
                buffers.keep_freed_memory_in_worker()
            pending.write(descriptor)
            return os.fstat(descriptor)
        finally:
            os.close(descriptor)

    def _map(self, descriptor: int, size: int) -> np.ndarray | None:
        """`None` if it should be copied."""
        rough_size = size.bit_length()
        copy_next = partial(self._copies_left.__setitem__, rough_size, _COPIES_AFTER_A_WRITE)
        held = self._last_view.pop(rough_size, None)  # As by a crop that waits for the rest of its batch.
        if held is not None and mapping.is_overwritten(held.ctypes.data, len(held)):
            copy_next()
        if left := self._copies_left.get(rough_size):
            self._copies_left[rough_size] = left - 1
            return None
        if (view := mapping.private_view(descriptor, size, copy_next)) is not None:
            self._last_view[rough_size] = view
        return view
