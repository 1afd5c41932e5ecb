"""Refusing a dataset that draws random numbers, whose augmentation a cache would freeze."""

import contextlib
import logging
import random
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning_dataperf.cache.samples.counters import Counters
from lightning_dataperf.cache.samples.fingerprint import Fingerprint
from lightning_dataperf.cache.samples.live_fingerprint import LiveFingerprint
from lightning_dataperf.cache.storage.entry import PendingEntry
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import generators
from lightning_dataperf.util.log import say

_MAX_TRIES, _MIN_TRIES, _TIME_LIMIT_S = 20, 8, 2.0
_GLOBAL_NAMES = ("Python's `random`", "`numpy.random`", "torch")
# These draw in C, where we have no state to compare.
_UNSEEDED_CALLS = frozenset({"Random", "seed"})
_NEVER_SEEDED = frozenset({"urandom", "uuid4", "imgaug"})


class RandomnessCheck:
    """Watches each load for random numbers. If there are any, it loads the sample again and compares the results."""

    def __init__(self, name: str, counters: Counters) -> None:
        self._name, self._counters = name, counters
        self._seeded_by_load: set[int] = set()

    def load(
        self, settings: LiveFingerprint, index: int, load: Callable[[], tuple[Any, PendingEntry]]
    ) -> tuple[Any, PendingEntry]:
        """What `load` returns: the sample and its entry. Raises `ValueError` if the sample is random."""
        used_entropy: set[int] = set()

        def urandom(inner: Callable[[int], bytes], size: int) -> bytes:
            used_entropy.add(threading.get_ident())
            return inner(size)

        def watched_load() -> tuple[Any, PendingEntry]:
            with settings.loading(index), Patches() as patches:
                if hasattr(random, "_urandom"):  # NumPy seeds a new generator from this, unless it is given a seed.
                    patches.wrap(random, "_urandom", urandom)
                return load()

        before = generators.save_all(settings.found.generators)
        sample, pending = watched_load()
        moved, unseen = self._moved(before), threading.get_ident() in used_entropy or _draws_in_c(settings.found)
        if moved or unseen:
            self._check(settings.found, index, moved, unseen, lambda: pending.digest() != watched_load()[1].digest())
        return sample, pending

    def _check(
        self, found: Fingerprint, index: int, moved: set[int], unseen: bool, differs: Callable[[], bool]
    ) -> None:
        """`moved` numbers the generators that the load advanced. `unseen` is for a source with no state to compare."""
        # Each combination of sources is compared once: a rare class may get a pipeline that the others do not.
        topic = zlib.crc32(repr((sorted(moved), unseen)).encode())
        if not _global(moved) and self._counters.knows_generators(topic):
            return
        with generators_restored(found) as after:
            self._compare(index, differs, 1)
            again = self._moved(after)
            # A generator that ends in one state both times is seeded by the load, as by `torch.manual_seed(index)`.
            self._seeded_by_load |= moved - again
            if drawn := _global(again):
                raise self._error(f"draws random numbers from {_GLOBAL_NAMES[drawn[0]]} as it loads index {index}")
            if again or unseen:
                self._compare(index, differs, _MAX_TRIES - 1)
        own = [after[number][0] for number in again if number >= len(generators.GLOBAL)]
        # Albumentations draws even for a step that always applies, and keeps each step's probability beside it.
        probabilities = [[p for held, p in found.chances if held is generator] for generator in own]
        if rare := [p for each in probabilities for p in each if 0 < p < 1]:
            raise self._error(f"applies a step with p={rare[0]} as it loads index {index}")
        if self._counters.note_generators(topic) and (unseen or not all(probabilities)):
            say(
                f"{self._name} draws from a generator of its own, though sample {index} came out the same each time. "
                "If that is a rare augmentation, the cache freezes it: move it to `transform`.",
                level=logging.WARNING,
            )

    def _moved(self, states: generators.Saved) -> set[int]:
        moved = set(map(id, generators.moved_since(states)))
        return {number for number, (each, _) in enumerate(states) if id(each) in moved} - self._seeded_by_load

    def _compare(self, index: int, differs: Callable[[], bool], most: int) -> None:
        """`differs` loads the sample again, and compares it with the first result."""
        deadline = time.monotonic() + _TIME_LIMIT_S
        for tries in range(most):
            if tries >= _MIN_TRIES and time.monotonic() > deadline:
                return
            if differs():
                raise self._error(f"gave two different results for index {index}")

    def _error(self, evidence: str) -> ValueError:
        return ValueError(
            f"{self._name} {evidence}, so caching it would freeze its random augmentation. Leave only the repeatable "
            "part (read, decode, resize) in the dataset, and pass the random part as "
            "`CachedDataset(dataset, transform=...)`, which runs at every access."
        )


@contextlib.contextmanager
def generators_restored(found: Fingerprint) -> Iterator[generators.Saved]:
    """For a load that only checks, which must not change the numbers that training draws."""
    states = generators.save_all(found.generators)
    try:
        yield states
    finally:
        if _in_main_thread():
            generators.restore_all(states)


def _global(moved: set[int]) -> list[int]:
    """Outside the main thread the global generators prove nothing, since the model draws from them too."""
    return sorted(number for number in moved if number < len(generators.GLOBAL) and _in_main_thread())


def _draws_in_c(found: Fingerprint) -> bool:
    opencv = "cv2" in found.read and found.read & {"randu", "randn", "randShuffle"}
    return bool(opencv or found.called_bare & _UNSEEDED_CALLS or found.read & _NEVER_SEEDED)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
