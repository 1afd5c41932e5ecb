"""Keeping apart datasets that have one fingerprint and yet give different samples.

No fingerprint sees all that a sample depends on. So a dataset loads a stored sample again and compares, at its first
hit, and before it adds to samples that another has stored. If they differ it tries the next variant of the cache, which
is a folder of its own. All ranks and runs try the variants in the same order, and so end in the same one.

The index that showed a difference is recorded in the variant. Everyone who uses that variant then compares that sample
too, even if they are running already, since their own first hit may have been alike.
"""

import contextlib
import enum
import hashlib
import itertools
import os
import struct
from collections.abc import Callable
from typing import Any

from lightning_dataperf.cache.samples import catalogue, compare
from lightning_dataperf.cache.samples.counters import Counters
from lightning_dataperf.cache.samples.store import SampleStore

MAX_VARIANTS = 4
"""A dataset that differs in every run would otherwise fill the disk."""
ABSENT = object()
_INDEX = struct.Struct("<Q")
_MAX_DIFFERENCES, _MAX_CANDIDATES = 64, 64


class Trust(enum.IntEnum):
    """What a dataset may do with a variant. It may add to one that it has started, and read one that it has checked."""

    NONE = 0
    WRITE = 1
    READ = 2


class NoVariant(Exception):
    """The dataset cannot be cached. The message says why."""


class Variant:
    """A store, and the indices of the samples to compare: the first one stored, and those that showed a difference."""

    def __init__(self, store: SampleStore) -> None:
        self.store, self._descriptor = store, None
        flags = os.O_RDONLY if store.write_error else os.O_RDWR | os.O_CREAT
        with contextlib.suppress(OSError):
            self._descriptor = store.open_file(catalogue.CHECKS, flags)

    def differences(self) -> bytes:
        return self._read(_INDEX.size, _MAX_DIFFERENCES)

    def indices(self) -> list[int]:
        """The first sample's comes first, and is 0 if none was recorded."""
        data = self._read(0, 1 + _MAX_DIFFERENCES) or bytes(_INDEX.size)
        return [index % self.store.length for (index,) in _INDEX.iter_unpack(data)]

    def note_first(self, index: int) -> None:
        self._write(index, 0)

    def note_difference(self, index: int) -> None:
        self._write(index, _INDEX.size + len(self.differences()))

    def _read(self, offset: int, most: int) -> bytes:
        try:
            data = b"" if self._descriptor is None else os.pread(self._descriptor, most * _INDEX.size, offset)
        except OSError:  # Another host has cleared the cache.
            return b""
        return data[: len(data) - len(data) % _INDEX.size]

    def _write(self, index: int, offset: int) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, _INDEX.pack(index), offset)


class Comparison:
    """One check of a dataset against stored samples."""

    def __init__(
        self, index: int, at_least: int, stored: Callable[[SampleStore, int], Any], load: Callable[[int], Any]
    ) -> None:
        """`stored` gives `ABSENT` for a sample that is missing or stale, and `load` for one that cannot be loaded."""
        self.index, self._at_least, self._stored, self._load = index, at_least, stored, load
        self._loaded: dict[int, Any] = {}
        self.new_difference: int | None = None

    def against(self, variant: Variant) -> Trust | None:
        """`None` if a sample differs, and no trust if there is none to compare."""
        first, *differences = variant.indices()
        required, compared = dict.fromkeys([*differences, self.index]), 0
        others = (index for index in itertools.chain([first], variant.store.indices()) if index not in required)
        for index in itertools.chain(required, dict.fromkeys(itertools.islice(others, _MAX_CANDIDATES))):
            if compared >= self._at_least and index not in required:
                break
            if (stored := self._stored(variant.store, index)) is not ABSENT:
                compared += 1
                if index not in self._loaded:
                    self._loaded[index] = self._load(index)
                if not _agree(stored, self._loaded[index]):
                    if index not in differences:
                        self._note_difference(variant, index)
                    return None
        return Trust.READ if compared else Trust.NONE

    def _note_difference(self, variant: Variant, index: int) -> None:
        variant.note_difference(index)
        self.new_difference = index
        if not _agree(self._loaded[index], self._load(index)):
            raise NoVariant(
                f"gave two different results for index {index}. "
                "To cache the rest, make the part that varies in `transform`."
            )


class Variants:
    """The variant that one process uses. A process takes over its fellow workers' check, through `counters`.

    Each method's `settings` is a digest of the dataset's settings. A check holds only until that changes.
    """

    __slots__ = ("_checked", "_counters", "_opened", "_trust", "current", "first")

    def __init__(self, store: SampleStore, counters: Counters) -> None:
        self.first, self.current, self._counters = store, Variant(store), counters
        self._opened, self._trust, self._checked = {0: self.current}, Trust.NONE, b""

    def lock(self, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        """Held during a check, and until the first sample is stored, so that only one dataset starts a variant."""
        return self.first.lock(self.first.length, timeout_s)

    def trust(self, settings: bytes) -> Trust:
        if self._checked != settings + self.current.differences():
            self._trust = Trust.NONE
        if self._trust < Trust.READ:
            stamp, number, trust = self._counters.check()
            if trust > self._trust and stamp == _stamp(checked := settings + self._open(number).differences()):
                self.current, self._checked, self._trust = self._open(number), checked, Trust(trust)
        return self._trust

    def check(self, settings: bytes, comparison: Comparison, starting: bool) -> None:
        """Moves to the first variant that has the dataset's samples, or has none.

        `starting` says that the caller will store its sample before it releases the lock.
        """
        for number in range(MAX_VARIANTS):
            variant = self._open(number)
            checked = settings + variant.differences()
            if (trust := comparison.against(variant)) is not None:
                break
        else:
            raise NoVariant(
                f"gives other samples than {MAX_VARIANTS} caches of datasets that look the same. "
                "Put what differs in `key`, or run `dataperf cache clear`."
            )
        if trust is Trust.NONE and starting:
            variant.note_first(comparison.index)
            trust = Trust.WRITE
        self.current, self._checked, self._trust = variant, checked, trust
        self._counters.note_check(_stamp(checked), number, trust)

    def _open(self, number: int) -> Variant:
        if number not in self._opened:
            folder = catalogue.variant_of(self.first.folder, number)
            store = SampleStore(folder, self.first.length, create=True)
            if not (folder / catalogue.MANIFEST).exists():
                catalogue.write_manifest(folder, catalogue.describe(self.first.folder))
            self._opened[number] = Variant(store)
        return self._opened[number]


def _agree(sample: Any, loaded: Any) -> bool:
    return loaded is ABSENT or compare.same(sample, loaded)


def _stamp(checked: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(checked, digest_size=5).digest(), "little")
