"""What a `CachedDataset` shares with its workers."""

from typing import Any

from lightning_dataperf.cache.storage.counts import Origin, SharedCounts

_GENERATORS = 1021


class Counters(SharedCounts):
    """Also the latest check of stored samples, and the random generators that have been looked into."""

    def __init__(self, origin: Origin | None = None) -> None:
        super().__init__(8 + _GENERATORS, origin)
        self._check, self._generators = self._table[:8].cast("q"), self._table[8:]

    def __reduce__(self) -> tuple[Any, ...]:
        return Counters, (self._memory.origin,)

    def totals(self) -> tuple[int, int]:
        return self.total("hits"), self.total("misses")

    def note_load(self, seconds: float) -> None:
        self.add("load_ns", round(seconds * 1e9))
        self.add("loads")

    def mean_load_s(self) -> float:
        """What the dataset takes for a sample, or 0 if it has loaded none."""
        return self.total("load_ns") / 1e9 / max(self.total("loads"), 1)

    def note_check(self, stamp: int, variant: int, trust: int) -> None:
        """It takes one cell, so nobody reads half of it."""
        self._check[0] = stamp << 16 | variant << 8 | trust

    def check(self) -> tuple[int, int, int]:
        cell = self._check[0]
        return cell >> 16, cell >> 8 & 255, cell & 255

    def knows_generators(self, number: int) -> bool:
        return bool(self._generators[number % _GENERATORS])

    def note_generators(self, number: int) -> bool:
        """Whether they are new."""
        known, self._generators[number % _GENERATORS] = self.knows_generators(number), 1
        return not known
