"""Our transport inside the stock loader: each worker collates into its own ring of shared slots.

The worker returns a small object that unpickles as the batch, so the stock iterator passes it on unchanged.
"""

import multiprocessing.reduction
import os
import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from lightning_dataperf.cache.storage import mapping
from lightning_dataperf.compat.workers import has_process_reducer
from lightning_dataperf.loader.transport.arena import Slot, SlotFile, SlotWriter, slot_bytes
from lightning_dataperf.loader.transport.collate import CollatingInto
from lightning_dataperf.loader.transport.forks import LentSlots
from lightning_dataperf.loader.transport.packing import Packed, pack, unpack
from lightning_dataperf.loader.transport.rows import Rows
from lightning_dataperf.measure import labels
from lightning_dataperf.util import memory_files

_MAX_SLOT_BYTES = 1 << 30  # The distance between slots in the file. Larger batches take the stock path.
_KEPT_BATCHES = 4  # For each worker, beyond those in flight. While the user holds more, batches take the stock path.
_rings: "weakref.WeakValueDictionary[str, Rings]" = weakref.WeakValueDictionary()


class Claim(NamedTuple):
    """A worker's slot for the batch that it is loading."""

    number: int
    writer: SlotWriter


class Rings:
    """One file of slots. Slot 0 holds a busy flag for each other slot: a worker sets it, the main process clears it."""

    def __init__(self, workers: int, prefetch: int) -> None:
        self._workers = workers
        self._name, self._pid, self._length = uuid.uuid4().hex, os.getpid(), prefetch + _KEPT_BATCHES
        self._open(memory_files.create("dataperf"), is_new=True)
        _rings[self._name] = self
        # Workers that other loaders have forked meanwhile keep the file open, and would keep its pages too.
        weakref.finalize(self, _discard, self._pid, self._mapping, len(self._busy), self._lent).atexit = False

    def _open(self, descriptor: int, is_new: bool) -> None:
        slots = 1 + self._workers * self._length
        try:
            if is_new:
                os.ftruncate(descriptor, slots * _MAX_SLOT_BYTES)
            self._mapping = SlotFile(descriptor)
        finally:
            os.close(descriptor)
        self._busy, self._batch_bytes = self._mapping.view(Slot(0, slots)), 0
        self._in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """In a worker, the slots that a batch refers to."""
        self._lent = LentSlots[int]()

    def __getstate__(self) -> tuple[Any, ...]:
        file = multiprocessing.reduction.DupFd(self._mapping.descriptor)
        return self._workers, self._name, self._pid, self._length, file

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._workers, self._name, self._pid, self._length, file = state
        self._open(file.detach(), is_new=False)

    def free_pages(self) -> None:
        """Once the pass is over. A batch that the loop keeps holds on to its own slot alone."""
        _discard(self._pid, self._mapping, len(self._busy), self._lent)

    def claim(self) -> Claim | None:
        """In a worker. A slot that the user's `collate_fn` still refers to is not free either."""
        info, size = get_worker_info(), slot_bytes(self._batch_bytes)
        if info is None or size > _MAX_SLOT_BYTES:
            return None
        first = 1 + info.id % self._workers * self._length
        for number in range(len(self._busy))[first : first + self._length]:
            if not self._busy[number] and number not in self._in_use:
                slot = Slot(number * _MAX_SLOT_BYTES, size)
                room = self._in_use[number] = self._mapping.view(slot)
                return Claim(number, SlotWriter(room, partial(self._mapping.prepare, slot))) if len(room) else None
        return None

    @labels.stage("collate")
    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        """In a worker."""
        claim = self.claim()
        return collate_fn(samples) if claim is None else self.collate_into(claim, collate_fn, samples, None)

    @labels.stage("collate")
    def collate_into(self, claim: Claim, collate_fn: Callable[[Any], Any], samples: Any, rows: Rows | None) -> Any:
        """`rows` has the tensors that are in the slot already."""
        with CollatingInto(claim.writer.allocate, had_workers=True, rows=rows):
            batch = collate_fn(samples)
        return batch if isinstance(batch, Sent) else self._send(batch, *claim)

    @labels.stage("transport")
    def _send(self, batch: Any, number: int, writer: SlotWriter) -> Any:
        try:
            packed = pack(batch, writer, had_workers=True, refuses=_is_shared_by_stock)
        except Exception:  # Such as a tensor that needs gradients. The stock transport sends it, or says why not.
            return batch
        self._busy[number] = packed.uses_slot
        self._batch_bytes = max(self._batch_bytes, writer.needed_bytes)
        return Sent(self._name, number, writer.used_bytes, packed)

    def _receive(self, number: int, size: int, packed: Packed) -> Any:
        for freed in self._lent.freed():
            self._busy[freed] = False
        if not packed.uses_slot:
            return unpack(packed)
        slot = Slot(number * _MAX_SLOT_BYTES, 1 << (size - 1).bit_length())
        if not len(room := self._mapping.view(slot)):  # No address space is left for it.
            batch = unpack(packed, mapping.read(self._mapping.descriptor, slot.offset, size))
            self._busy[number] = False
            return batch
        self._mapping.prepare(slot, size)
        self._lent.held.add(number)
        weakref.finalize(room, self._release, number).atexit = False
        return unpack(packed, room)

    def _release(self, number: int) -> None:
        if self._lent.drop(number):
            self._busy[number] = False


class Sent:
    """A batch on its way through the stock loader's queue."""

    def __init__(self, *where: Any) -> None:
        self._where = where

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, self._where


@labels.stage("transport")
def _received(name: str, number: int, size: int, packed: Packed) -> Any:
    return _rings[name]._receive(number, size, packed)


def _is_shared_by_stock(value: Any) -> bool:
    """Whether the stock transport would give the main process the very memory or handle that the worker has."""
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not value.is_nested and value.untyped_storage().is_shared()
    return has_process_reducer(type(value))


def _discard(pid: int, file: SlotFile, slots: int, lent: LentSlots[int]) -> None:
    if os.getpid() == pid:
        for number in set(range(1, slots)) - lent.held - lent.in_forks.keys():
            file.discard(number * _MAX_SLOT_BYTES)
