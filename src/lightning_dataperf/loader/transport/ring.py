"""Our transport inside the stock loader: each worker collates into its own ring of shared slots.

The worker returns a small object that unpickles as the batch, so the stock iterator passes it on unchanged.
"""

import multiprocessing.reduction
import os
import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from lightning_dataperf.loader.transport.arena import Mapping, Slot, SlotWriter
from lightning_dataperf.loader.transport.collate import CollatingInto
from lightning_dataperf.loader.transport.packing import Packed, pack, unpack
from lightning_dataperf.measure import labels
from lightning_dataperf.util import memory_files

_SLOT_BYTES = 1 << 30  # Address space only. A larger batch takes the stock path.
_KEPT_BATCHES = 4  # For each worker, beyond those in flight. While the user holds more, batches take the stock path.
_rings: "weakref.WeakValueDictionary[str, Rings]" = weakref.WeakValueDictionary()


class Rings:
    """One file of slots. Slot 0 holds a busy flag for each other slot: a worker sets it, the main process clears it."""

    def __init__(self, workers: int, prefetch: int) -> None:
        self.shape = (workers, prefetch)
        self._name, self._pid, self._length = uuid.uuid4().hex, os.getpid(), prefetch + _KEPT_BATCHES
        self._open(memory_files.create("dataperf"), (1 + workers * self._length) * _SLOT_BYTES)
        _rings[self._name] = self

    def _open(self, descriptor: int, size: int | None = None) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        if size is not None:
            os.ftruncate(descriptor, size)
        self._mapping = Mapping(descriptor)
        self._busy = self._mapping.view(Slot(0, 1 + self.shape[0] * self._length))
        self._in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The slots that a batch in this process refers to."""

    def __getstate__(self) -> tuple[Any, ...]:
        return self.shape, self._name, self._pid, self._length, multiprocessing.reduction.DupFd(self._descriptor)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self._name, self._pid, self._length, file = state
        self._open(file.detach())

    def reclaim(self) -> None:
        """Once the workers have ended, free the slots of the batches that they loaded and nobody received."""
        for number in range(len(self._busy)):
            if number not in self._in_use:
                self._busy[number] = False

    @labels.stage("collate")
    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        """In a worker. A slot that the user's `collate_fn` still refers to is not free either."""
        info = get_worker_info()
        ring = range(1 + info.id * self._length, 1 + (info.id + 1) * self._length) if info else ()
        number = next((number for number in ring if not self._busy[number] and number not in self._in_use), None)
        if number is None:
            return collate_fn(samples)
        slot = Slot(number * _SLOT_BYTES, _SLOT_BYTES)
        room = self._in_use[number] = self._mapping.view(slot)
        writer = SlotWriter(room, partial(self._mapping.prepare, slot))
        with CollatingInto(writer.allocate, had_workers=True):
            batch = collate_fn(samples)
        return self._send(batch, number, writer)

    @labels.stage("transport")
    def _send(self, batch: Any, number: int, writer: SlotWriter) -> Any:
        try:
            packed = pack(batch, writer, had_workers=True)
        except Exception:  # Such as a tensor that needs gradients. The stock transport sends it, or says why not.
            return batch
        self._busy[number] = packed.uses_slot
        return _Sent(self._name, number, packed)

    def _receive(self, number: int, packed: Packed) -> Any:
        if not packed.uses_slot:
            return unpack(packed)
        room = self._in_use[number] = self._mapping.view(Slot(number * _SLOT_BYTES, _SLOT_BYTES))
        weakref.finalize(room, self._release, number).atexit = False
        return unpack(packed, room)

    def _release(self, number: int) -> None:
        if os.getpid() == self._pid:  # A forked child may collect its copy of a batch that we still hold.
            self._busy[number] = False


class _Sent:
    """A batch on its way through the stock loader's queue."""

    def __init__(self, *where: Any) -> None:
        self._where = where

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, self._where


@labels.stage("transport")
def _received(name: str, number: int, packed: Packed) -> Any:
    return _rings[name]._receive(number, packed)
