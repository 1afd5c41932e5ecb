"""Shared memory that is used again and again.

It is one nameless file: nothing in `/dev/shm`, and nothing left behind however the run ends. Pages exist only once they
are written, so room that no batch needs is free. A process maps only the slots that it uses, since a job's address
space may be limited.
"""

import contextlib
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.cache.storage import mapping
from lightning_dataperf.loader.transport.forks import LentSlots
from lightning_dataperf.util import memory_files

_WIDE_SLOT_BYTES, _NARROW_SLOT_BYTES = 128 << 20, 1 << 20
_FILE_BYTES = 64 << 30
_MAX_KEPT_SLOTS = 8
LARGE_BYTES = 1 << 20
_MAIN = -1
_MADV_POPULATE_READ = 22
ALIGNMENT = 64  # As torch aligns its own tensors; some kernels round differently otherwise.


class Slot(NamedTuple):
    """A range of bytes in shared memory."""

    offset: int
    size: int


def slot_bytes(batch_bytes: int) -> int:
    """Wide slots fit the first batches, whose size nobody knows yet. Under `ulimit -v` they start narrow."""
    import resource

    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    return max(_NARROW_SLOT_BYTES if is_limited else _WIDE_SLOT_BYTES, 1 << max(batch_bytes - 1, 0).bit_length())


class SlotFile:
    """One process's views of the file. Each slot is mapped when it is first used."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._windows: dict[int, np.ndarray] = {}
        self._prepared: dict[int, int] = {}

    def view(self, slot: Slot) -> np.ndarray:
        """A new array each time, which every view of it keeps alive. It is empty if the slot cannot be mapped."""
        window = self._windows.get(slot.offset)
        if window is None or len(window) < slot.size:
            if (window := mapping.shared_view(self.descriptor, *slot)) is None:
                return np.empty(0, np.uint8)
            _advise(window, "MADV_DONTDUMP")
            self._windows[slot.offset], self._prepared[slot.offset] = window, 0
        return np.frombuffer(window.data, np.uint8, slot.size)

    def prepare(self, slot: Slot, end: int) -> None:
        """Map a slot's first `end` bytes in one call, which is three times faster than a fault for each page."""
        prepared = self._prepared.get(slot.offset, end)
        if sys.platform == "linux" and end - prepared >= LARGE_BYTES:
            self._prepared[slot.offset] = end - end % mmap.PAGESIZE
            mapping.advise(self._windows[slot.offset][prepared:end], _MADV_POPULATE_READ)  # Linux 5.14 and later.

    def discard(self, offset: int) -> None:
        """Returns the pages of the slot at `offset` to the system, and its address space."""
        if (window := self._windows.pop(offset, None)) is not None:
            del self._prepared[offset]
            _advise(window, "MADV_REMOVE")


class Arena:
    """Hands out slots, each the room for one batch. Only the main process does this."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.batch_bytes = 0
        """The most that one batch has needed."""
        self.fresh_slots = 0
        """How many slots have been handed out with no pages yet. The first write to one is slow."""
        self._end = 0
        self._free: dict[Slot, int] = {}
        self._unbacked: list[Slot] = []
        self._taken = 0
        self._lent = LentSlots[tuple[Slot, int]]()
        self._dropped: deque[tuple[Slot, int]] = deque()
        self.mapping: SlotFile | None = None
        self._span = max(_FILE_BYTES, 2 * max_bytes)
        # Without it, batches go through the sockets.
        with contextlib.suppress(OSError), open(memory_files.create("dataperf"), "r+b", buffering=0) as file:
            file.truncate(self._span)
            self.mapping = SlotFile(file.fileno())

    def expect(self, batch_bytes: int) -> None:
        self.batch_bytes = max(self.batch_bytes, batch_bytes)

    def take(self, writer: int) -> Slot | None:
        """A free slot, if the budget has one. A writer gets its last slot back: those pages it has already mapped."""
        self._collect()
        size = slot_bytes(self.batch_bytes)
        if any(slot.size < size for slot in self._free):
            self.trim()
        self._unbacked = [slot for slot in self._unbacked if slot.size >= size]
        if self._free:
            slot = next((slot for slot, last in reversed(self._free.items()) if last == writer), None)
            slot = slot or next(reversed(self._free))
            del self._free[slot]
        elif self.mapping is None or (self._taken + 1) * self.batch_bytes > self.max_bytes:
            return None
        else:
            if not self._unbacked and self._end + size <= self._span:
                self._unbacked.append(Slot(self._end, size))
                self._end += size
            if not self._unbacked or not len(self.mapping.view(self._unbacked[-1])):
                return None
            slot = self._unbacked.pop()
            self.fresh_slots += 1
        self._taken += 1
        return slot

    def give_back(self, slot: Slot, writer: int) -> None:
        self._taken -= 1
        self._free[slot] = writer

    @property
    def can_lend(self) -> bool:
        """False while the user keeps many batches. Those get copies, so that slots remain for the workers."""
        self._collect()
        kept = len(self._lent.held)
        return kept < _MAX_KEPT_SLOTS and (kept < 2 or kept * self.batch_bytes < self.max_bytes / 2)

    def lend(self, slot: Slot, writer: int) -> np.ndarray:
        """The slot's bytes. It is the user's until this array, which every view of the batch refers to, is gone."""
        assert self.mapping is not None
        view = self.mapping.view(slot)
        self._lent.held.add((slot, writer))
        # A finalizer runs on any thread, and in forked children too, so it only queues the slot.
        weakref.finalize(view, self._dropped.append, (slot, writer)).atexit = False
        return view

    def trim(self) -> None:
        """Return the pages of free slots to the system."""
        self._collect()
        while self._free and self.mapping is not None:
            slot, _ = self._free.popitem()
            self.mapping.discard(slot.offset)
            self._unbacked.append(slot)

    def close(self) -> None:
        """A slot stays mapped for as long as the user keeps its batch."""
        self.trim()
        self.mapping = None

    def _collect(self) -> None:
        while self._dropped:
            if self._lent.drop(dropped := self._dropped.popleft()):
                self.give_back(*dropped)
        for freed in self._lent.freed() if self._lent.in_forks else ():
            self.give_back(*freed)


class SlotWriter:
    """Fills one slot from its start, and counts what would have been needed when that is too small."""

    def __init__(self, room: np.ndarray | None, prepare: Callable[[int], None] | None = None) -> None:
        self.room, self._prepare = room, prepare
        self.needed_bytes = self.used_bytes = 0

    def allocate(self, size: int) -> np.ndarray | None:
        padded = -(-size // ALIGNMENT) * ALIGNMENT
        self.needed_bytes += padded
        if self.room is None or self.used_bytes + size > len(self.room):
            return None
        self.used_bytes += padded
        if self._prepare is not None:
            self._prepare(self.used_bytes)
        return self.room[self.used_bytes - padded :][:size]

    def offset_of(self, address: int) -> int | None:
        """`None` for memory that `allocate` did not give."""
        offset = -1 if self.room is None else address - address_of(self.room)
        return offset if 0 <= offset < self.used_bytes else None


class LazyWriter:
    """For the main process, which takes a slot only once a tensor is large enough for fresh memory to be slow."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._writer = SlotWriter(None)

    @property
    def needed_bytes(self) -> int:
        return self._writer.needed_bytes

    def allocate(self, size: int) -> np.ndarray | None:
        if self._writer.room is None and size >= LARGE_BYTES and self._arena.can_lend:
            self._arena.expect(size)
            if slot := self._arena.take(_MAIN):
                self._writer.room = self._arena.lend(slot, _MAIN)
        return self._writer.allocate(size)


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _advise(window: np.ndarray, advice: str) -> None:
    if hasattr(mmap, advice):
        mapping.advise(window, getattr(mmap, advice))
