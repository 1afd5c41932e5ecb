"""Hits and misses, added up over a process and its workers."""

import os
from typing import Any

from lightning_dataperf.cache.storage.counts import Origin, SharedMemory

_ROWS = 4096
_TOPICS = ("full", "fault", "missing", "changed", "no space", "unchecked", "uncached")
_NUMBERED_TOPICS = 1021
_LOAD_NS, _LOADS, _CHECK = (2 * _ROWS + len(_TOPICS) + _NUMBERED_TOPICS + number for number in range(3))
_BYTES = 8 * (_CHECK + 1)


class Counters:
    """Hits, misses and the warnings given, in shared memory. Each process ID has a row, so counting needs no lock."""

    def __init__(self, origin: Origin | None = None) -> None:
        self._memory = SharedMemory(_BYTES, origin)
        self._cells = self._memory.view.cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Counters, (self._memory.origin,)

    def count(self, hit: bool) -> None:
        self._cells[os.getpid() % _ROWS + (0 if hit else _ROWS)] += 1

    def totals(self) -> tuple[int, int]:
        return sum(self._cells[:_ROWS]), sum(self._cells[_ROWS : 2 * _ROWS])

    def note_load(self, seconds: float) -> None:
        """All processes share these two cells. An update that is lost leaves their mean about the same."""
        self._cells[_LOAD_NS] += round(seconds * 1e9)
        self._cells[_LOADS] += 1

    def mean_load_s(self) -> float:
        """What the dataset takes for a sample, or 0 if it has loaded none."""
        return self._cells[_LOAD_NS] / 1e9 / max(self._cells[_LOADS], 1)

    def note_check(self, stamp: int, variant: int, trust: int) -> None:
        """The outcome of the latest check of stored samples. It takes one cell, so nobody reads half of it."""
        self._cells[_CHECK] = stamp << 16 | variant << 8 | trust

    def check(self) -> tuple[int, int, int]:
        cell = self._cells[_CHECK]
        return cell >> 16, cell >> 8 & 255, cell & 255

    def first_time(self, topic: str | int) -> bool:
        """True only at the first call for `topic` in any process, so that workers do not repeat a warning."""
        seen = self.has_seen(topic)
        self._cells[_cell(topic)] = 1
        return not seen

    def has_seen(self, topic: str | int) -> bool:
        return bool(self._cells[_cell(topic)])


def _cell(topic: str | int) -> int:
    return 2 * _ROWS + (_TOPICS.index(topic) if isinstance(topic, str) else len(_TOPICS) + topic % _NUMBERED_TOPICS)
