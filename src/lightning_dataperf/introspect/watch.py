"""Noticing that some part of a dataset has changed."""

import io
import itertools
import math
import mmap
import operator
import time
import zlib
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dataperf.util import generators
from lightning_dataperf.util.batch import bytes_of

MISSING = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_QUICK_COST = 400  # Roughly tenths of a microsecond, spent around every batch.
_SLOW_CHECK_SHARE = 0.01
_LARGE = 1024
_READER_PACKAGES = frozenset({"h5py", "lmdb", "zarr", "zipfile", "tarfile", "tables", "netCDF4", "pyarrow", "sqlite3"})


class Change(NamedTuple):
    """One place in a dataset that holds something else than it did."""

    label: str
    own: bool
    """Whether it is in the user's own objects. A library's object may write scratch state that means nothing."""
    opened: bool = False
    """A file was opened on first use, which each process may do for itself."""
    made_generator: bool = False
    swapped_generator: bool = False
    """One random generator replaced another and nothing else changed, as when MONAI seeds a worker."""


class Cell:
    """One place that can change, compared by identity or, for scalars, by value."""

    cost = 2
    copies_pages = False
    """Whether a check touches so many objects that a forked worker would end up with its own copy of them."""
    watches_memory = False

    def __init__(self, label: str, own: bool, read: Callable[[], Any]) -> None:
        self.label, self.own, self._read = label, own, read
        self._before = read()

    def check(self) -> Change | None:
        """What changed since the last check."""
        before, self._before = self._before, self._read()
        if _same(before, self._before):
            return None
        return _change(self.label, self.own, [(before, self._before)])


class Items(Cell):
    """The members of a list, set or dict, by identity."""

    def __init__(self, label: str, own: bool, container: Any) -> None:
        self.label, self.own, self._container = label, own, container
        self.cost = 6 + len(container) // 2
        self.copies_pages = len(container) > 16 * _LARGE and type(container) is not list
        self._remember()

    def _remember(self) -> None:
        self._keys = list(self._container)
        self._values = list(self._container.values()) if isinstance(self._container, dict) else None

    def check(self) -> Change | None:
        if len(self._container) == len(self._keys) and self._identical():
            return None
        keys, values = self._keys, self._values
        self._remember()
        if values is None or self._values is None:
            before, after = dict(enumerate(keys)), dict(enumerate(self._keys))
        else:
            before, after = dict(zip(keys, values, strict=True)), dict(zip(self._keys, self._values, strict=True))
        pairs = ((key, before.get(key, MISSING), after.get(key, MISSING)) for key in before | after)
        changed = {key: (old, new) for key, old, new in pairs if not _same(old, new)}
        return self._describe(changed) if changed else None

    def _describe(self, changed: dict[Any, tuple[Any, Any]]) -> Change:
        return _change(self.label, self.own, changed.values())

    def _identical(self) -> bool:
        container = self._container
        if self._values is not None:
            return all(map(operator.is_, container.values(), self._values)) and all(
                map(operator.is_, container, self._keys)
            )
        if type(container) is list and len(container) > _LARGE:
            try:  # `==` leaves reference counts alone, so a forked worker goes on sharing the members' pages.
                return container == self._keys
            except Exception:  # A replaced member that does not compare, such as an array.
                return False
        return all(map(operator.is_, container, self._keys))


class Attributes(Items):
    """An object's `__dict__`. With `own_names`, the other attributes belong to a library's base class."""

    def __init__(self, label: str, own: bool, attributes: dict[str, Any], own_names: Container[str] | None) -> None:
        super().__init__(label, own, attributes)
        self._own_names = own_names

    def _describe(self, changed: dict[Any, tuple[Any, Any]]) -> Change:
        own = {name: pair for name, pair in changed.items() if self._own_names is None or name in self._own_names}
        changed = own or changed
        return _change(f"{self.label}.{next(iter(changed))}", self.own and bool(own), changed.values())


class Records(Cell):
    """The top-level values of very many dicts or objects, which is where a dataset would cache things in them."""

    copies_pages = True

    def __init__(self, label: str, own: bool, members: list[Any]) -> None:
        fields = (member if isinstance(member, dict) else getattr(member, "__dict__", None) for member in members)
        records = [record for record in fields if isinstance(record, dict)]
        super().__init__(label, own, lambda: sum(map(id, itertools.chain.from_iterable(map(dict.values, records)))))
        self.cost = _QUICK_COST + len(records)


class Contents(Cell):
    """The bytes of an array, from the first `read` on."""

    watches_memory = True

    def __init__(self, label: str, own: bool, array: np.ndarray | torch.Tensor) -> None:
        self.label, self.own, self._array = label, own, array
        self.cost = 50 + array.nbytes // 200
        self._digest: int | None = None

    def check(self) -> Change | None:
        if self._digest is None:
            return None
        before = self._digest
        self.read()
        return None if before == self._digest else Change(self.label, self.own)

    def read(self) -> None:
        array = self._array  # Viewed anew each time: a tensor's storage can move.
        self._digest = zlib.crc32(bytes_of(array if isinstance(array, torch.Tensor) else array.ravel(order="K")).data)


class Digest(Cell):
    """A part that can only be compared by going through all of it, as a tokenizer is. `read` first does so."""

    cost = _QUICK_COST + 1

    def __init__(self, label: str, own: bool, digest: Callable[[], bytes]) -> None:
        self.label, self.own, self._read = label, own, digest

    def read(self) -> None:
        self._before = self._read()


class Bindings(Cell):
    """Many places that each hold one object and seldom change, such as the code of functions."""

    def __init__(self, label: str, own: bool, reads: list[Callable[[], Any]]) -> None:
        self.label, self.own, self._reads, self.cost = label, own, reads, len(reads)
        self._before = [read() for read in reads]

    def check(self) -> Change | None:
        before, self._before = self._before, [read() for read in self._reads]
        same = all(map(operator.is_, before, self._before)) or all(map(_same, before, self._before))
        return None if same else Change(self.label, self.own)


class Watch:
    """Checks the cheap cells every time, and the rest as often as 1% of the time allows."""

    def __init__(self, cells: Iterable[Cell], allowance_s: float = 0.0) -> None:
        """`allowance_s` is how much of that time may be saved up, so that occasional calls check everything."""
        self._quick: list[Cell] = []
        self._slow: list[Cell] = []
        spent = {True: 0, False: 0}
        for cell in cells:
            quick = spent[cell.own] + cell.cost <= _QUICK_COST
            spent[cell.own] += cell.cost * quick
            (self._quick if quick else self._slow).append(cell)
        self._slow_due, self._saved_up_s = -math.inf, allowance_s / _SLOW_CHECK_SHARE
        self.slow_labels = {cell.label for cell in self._slow}
        self.checked_all = True
        """Whether the latest `changes` covered the slow cells."""

    def quick_changes(self) -> list[Change]:
        return [change for cell in self._quick if (change := cell.check())]

    def changes(self, *, thorough: bool = False) -> list[Change]:
        return self.quick_changes() + self.slow_changes(thorough=thorough)

    def slow_changes(self, *, thorough: bool) -> list[Change]:
        found: list[Change] = []
        self.checked_all = not self._slow or thorough or time.perf_counter() >= self._slow_due
        if self._slow and self.checked_all:
            began = time.thread_time()
            found += [change for cell in self._slow if (change := cell.check())]
            now, rest_s = time.perf_counter(), (time.thread_time() - began) / _SLOW_CHECK_SHARE
            self._slow_due = min(max(self._slow_due, now - self._saved_up_s), now) + rest_s
        return found

    def accept_library_changes(self) -> None:
        """Take what library objects hold now as the baseline, so that only later edits show."""
        for cell in (*self._quick, *self._slow):
            if not (cell.own or cell.copies_pages or cell.watches_memory):
                cell.check()

    def earn(self, seconds: float) -> None:
        """Allow the slow cells this much more time."""
        self._slow_due -= seconds / _SLOW_CHECK_SHARE


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return type(old) in SCALARS and bool(old == new)


def _change(label: str, own: bool, pairs: Iterable[tuple[Any, Any]]) -> Change:
    pairs = list(pairs)
    made = [new if old is None or old is MISSING else None for old, new in pairs]
    swapped = all(isinstance(value, generators.TYPES) for pair in pairs for value in pair)
    return Change(label, own, all(map(_is_file, made)), any(isinstance(new, generators.TYPES) for new in made), swapped)


def _is_file(value: Any) -> bool:
    is_file = isinstance(value, (np.memmap, mmap.mmap, io.IOBase)) or type(value).__name__ == "Environment"
    return is_file or type(value).__module__.partition(".")[0] in _READER_PACKAGES
