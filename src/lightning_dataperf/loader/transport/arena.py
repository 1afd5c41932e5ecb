"""Shared memory that is used again and again.

It is one nameless file, mapped once by every process: one descriptor, nothing in `/dev/shm`, and nothing left behind
however the run ends. Pages exist only once they are written, so room that no batch needs is free.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.util import memory_files

_WIDE_SLOT_BYTES, _NARROW_SLOT_BYTES = 128 << 20, 1 << 20
_WIDE_SPAN_BYTES = 64 << 30
_MAX_KEPT_SLOTS = 8
LARGE_BYTES = 1 << 20
_MAIN = -1
_MADV_POPULATE_READ = 22
ALIGNMENT = 64  # As torch aligns its own tensors; some kernels round differently otherwise.


class Slot(NamedTuple):
    """A range of bytes in shared memory."""

    offset: int
    size: int


class Mapping:
    """One process's view of the file."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self._mapped: dict[int, int] = {}
        self.advise("MADV_DONTDUMP", Slot(0, len(self.memory)))

    def view(self, slot: Slot) -> np.ndarray:
        return np.frombuffer(self.memory, np.uint8, slot.size, slot.offset)

    def prepare(self, slot: Slot, end: int) -> None:
        """Map a slot's first `end` bytes in one call, which is three times faster than a fault for each page."""
        mapped = self._mapped.get(slot.offset, 0)
        if sys.platform == "linux" and end - mapped >= LARGE_BYTES:
            self._mapped[slot.offset] = end - end % mmap.PAGESIZE
            with contextlib.suppress(OSError):  # Linux 5.14 and later.
                self.memory.madvise(_MADV_POPULATE_READ, slot.offset + mapped, end - mapped)

    def advise(self, advice: str, slot: Slot) -> None:
        if hasattr(mmap, advice):
            with contextlib.suppress(OSError):
                self.memory.madvise(getattr(mmap, advice), slot.offset, slot.size)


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
        self._kept = 0
        self._dropped: deque[tuple[Slot, int]] = deque()
        self.descriptor = -1
        self.mapping: Mapping | None = None
        self._span, self._min_slot_bytes = 0, 0
        # Wide slots fit the first batches, whose size nobody knows yet. `ulimit -v` may rule them out, or any
        # mapping at all; batches then go through the sockets.
        wide = (max(_WIDE_SPAN_BYTES, 2 * max_bytes), _WIDE_SLOT_BYTES)
        for span, min_slot_bytes in (wide, (min(max_bytes, 1 << 30), _NARROW_SLOT_BYTES)):
            with contextlib.suppress(OSError, ValueError):
                self.descriptor = self.descriptor if self.descriptor >= 0 else memory_files.create("dataperf")
                os.ftruncate(self.descriptor, span)
                self.mapping, self._span, self._min_slot_bytes = Mapping(self.descriptor), span, min_slot_bytes
                break

    @property
    def _slot_bytes(self) -> int:
        return max(self._min_slot_bytes, 1 << max(self.batch_bytes - 1, 0).bit_length())

    def expect(self, batch_bytes: int) -> None:
        self.batch_bytes = max(self.batch_bytes, batch_bytes)

    def take(self, writer: int) -> Slot | None:
        """A free slot, if the budget has one. A writer gets its last slot back: those pages it has already mapped."""
        self._collect()
        size = self._slot_bytes
        if any(slot.size < size for slot in self._free):
            self.trim()
        self._unbacked = [slot for slot in self._unbacked if slot.size >= size]
        if self._free:
            slot = next((slot for slot, last in reversed(self._free.items()) if last == writer), None)
            slot = slot or next(reversed(self._free))
            del self._free[slot]
        elif self.mapping is None or (self._taken + 1) * self.batch_bytes > self.max_bytes:
            return None
        elif self._unbacked:
            slot = self._unbacked.pop()
            self.fresh_slots += 1
        elif self._end + size <= self._span:
            slot, self._end = Slot(self._end, size), self._end + size
            self.fresh_slots += 1
        else:
            return None
        self._taken += 1
        return slot

    def give_back(self, slot: Slot, writer: int) -> None:
        self._taken -= 1
        self._free[slot] = writer

    @property
    def can_lend(self) -> bool:
        """False while the user keeps many batches. Those get copies, so that slots remain for the workers."""
        self._collect()
        return self._kept < _MAX_KEPT_SLOTS and (self._kept < 2 or self._kept * self.batch_bytes < self.max_bytes / 2)

    def lend(self, slot: Slot, writer: int) -> np.ndarray:
        """The slot's bytes. It is the user's until this array, which every view of the batch refers to, is gone."""
        assert self.mapping is not None
        view = self.mapping.view(slot)
        self._kept += 1
        # A finalizer runs on any thread, and in forked children too, so it only queues the slot.
        weakref.finalize(view, self._dropped.append, (slot, writer)).atexit = False
        return view

    def trim(self) -> None:
        """Return the pages of free slots to the system."""
        self._collect()
        while self._free and self.mapping is not None:
            slot, _ = self._free.popitem()
            self.mapping.advise("MADV_REMOVE", slot)
            self._unbacked.append(slot)

    def close(self) -> None:
        """The mapping itself goes with the last batch that the user keeps."""
        self.trim()
        self.mapping = None
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def _collect(self) -> None:
        while self._dropped:
            self._kept -= 1
            self.give_back(*self._dropped.popleft())


class SlotWriter:
    """Fills one slot from its start, and counts what would have been needed when that is too small."""

    def __init__(self, room: np.ndarray | None, prepare: Callable[[int], None] | None = None) -> None:
        self.room, self._prepare = room, prepare
        self.needed_bytes = 0
        self._used = 0

    def allocate(self, size: int) -> np.ndarray | None:
        padded = -(-size // ALIGNMENT) * ALIGNMENT
        self.needed_bytes += padded
        if self.room is None or self._used + size > len(self.room):
            return None
        self._used += padded
        if self._prepare is not None:
            self._prepare(self._used)
        return self.room[self._used - padded :][:size]

    def place(self, address: int, size: int, copy: bool) -> int | None:
        """The offset in the slot of the memory at `address`. With `copy`, memory from elsewhere is copied in first."""
        if self._used and 0 <= (offset := address - _address(self.room)) < self._used:
            return offset
        if not copy or (target := self.allocate(size)) is None:
            return None
        ctypes.memmove(_address(target), address, size)
        return _address(target) - _address(self.room)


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


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])
