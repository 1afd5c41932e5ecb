"""Noticing a write to a dataset's arrays, without reading them where that can be helped.

While a fork of this process lives, the two share each page until one of them writes to it. Linux shows which pages are
no longer shared, and reading that takes 1 to 15 ms for a gigabyte. Elsewhere, arrays are hashed.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dataperf.introspect.watch import Cell, Change, Contents
from lightning_dataperf.process.pages import count_written
from lightning_dataperf.util.batch import bytes_of, storage_bytes

_MAX_HASHED_BYTES = 256 << 20  # Of all the arrays together. Any beyond it go unwatched.
_MIN_PAGES = 8
_watched: "weakref.WeakSet[_Pages]" = weakref.WeakSet()


class HeldArray(NamedTuple):
    """An array or tensor that the scan found."""

    label: str
    own: bool
    array: np.ndarray | torch.Tensor


def array_cells(arrays: Iterable[HeldArray], forked: bool) -> list[Cell]:
    """With `forked`, call it just after the fork, and only check the cells while both processes live."""
    cells: dict[object, Cell] = {}
    hashed_bytes = 0
    for label, own, array in arrays:
        if forked and array.nbytes >= _MIN_PAGES * mmap.PAGESIZE:
            # Pinned memory is never shared with a fork, and so looks written at once.
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                if (pages := _Pages(label, own, array)).address in cells or not pages.check():
                    cells.setdefault(pages.address, pages)
                    continue
        if array.nbytes and hashed_bytes + array.nbytes <= _MAX_HASHED_BYTES:
            hashed_bytes += array.nbytes
            cells[id(array)] = contents = Contents(label, own, array)
            contents.read()
    return list(cells.values())


class _Pages(Cell):
    """The memory that an array is a view of. It shows the first write alone."""

    watches_memory = True

    def __init__(self, label: str, own: bool, array: np.ndarray | torch.Tensor) -> None:
        self.label, self.own, self._array = label, own, array
        self.address, self._edges = self._edges_now()
        if not _has_exclusive_pages(np.ones(4 * mmap.PAGESIZE, np.uint8)):
            raise OSError("this system's page map does not show writes")
        self.cost = 100 + self._memory().nbytes // (8 * mmap.PAGESIZE)
        self._written = self._reported = False
        _watched.add(self)

    def check(self) -> Change | None:
        if self._reported:
            return None
        self.look()
        self._reported = self._written or self._edges_now() != (self.address, self._edges)
        return Change(self.label, self.own) if self._reported else None

    def look(self) -> None:
        self._written = self._written or _has_exclusive_pages(self._memory())

    def _edges_now(self) -> tuple[int, bytes]:
        """Its first and last pages hold other objects too, so those parts are compared."""
        memory = self._memory()
        return memory.ctypes.data, memory[: mmap.PAGESIZE].tobytes() + memory[-mmap.PAGESIZE :].tobytes()

    def _memory(self) -> np.ndarray:
        """Viewed anew each time: a tensor's storage can move."""
        array: Any = self._array
        if isinstance(array, torch.Tensor):
            return storage_bytes(array.untyped_storage())
        while not array.flags.forc and isinstance(array.base, np.ndarray):
            array = array.base
        if not array.flags.forc:
            raise ValueError("its memory has gaps")
        return bytes_of(array.ravel(order="K"))


def _has_exclusive_pages(memory: np.ndarray) -> bool:
    return count_written((memory.ctypes.data, memory.nbytes)) > 0


def _before_a_fork() -> None:
    """Any fork shares the written pages again."""
    for pages in list(_watched):
        with contextlib.suppress(OSError):
            pages.look()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_a_fork, after_in_child=_watched.clear)
