"""Catching a dataset that draws random numbers, whose augmentation a cache would freeze."""

import logging
import os
import random
import threading
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from lightning_dataperf.cache.counters import Counters
from lightning_dataperf.cache.fingerprint import Fingerprint
from lightning_dataperf.util import generators
from lightning_dataperf.util.log import say

_MOST_TRIES, _LEAST_TRIES, _PATIENCE_S = 20, 8, 2.0
_GLOBAL_NAMES = ("Python's `random`", "`numpy.random`", "torch")
# These draw in C, where we have no state to compare.
_UNSEEDED_CALLS = frozenset({"Random", "seed"})
_NEVER_SEEDED = frozenset({"urandom", "uuid4", "imgaug"})


class _Entropy(threading.local):
    draws = 0


_entropy = _Entropy()


def _counted_urandom(size: int) -> bytes:
    _entropy.draws += 1
    return os.urandom(size)


class Before(NamedTuple):
    states: generators.Saved
    entropy_draws: int


class Repeatable:
    """Every load is watched for draws. A sample is loaded a second time only if there is a sign of one."""

    def __init__(self, name: str, counters: Counters) -> None:
        self._name, self._counters = name, counters
        self._seeded_by_load: set[int] = set()
        if vars(random).get("_urandom") is os.urandom:  # NumPy seeds each new generator from here, unless told a seed.
            vars(random)["_urandom"] = _counted_urandom

    def before_load(self, found: Fingerprint) -> Before:
        return Before(generators.save_all(found.generators), _entropy.draws)

    def check(self, before: Before, found: Fingerprint, index: int, differs: Callable[[], bool]) -> None:
        """`differs` loads the sample again, and compares."""
        moved = self._moved(before.states)
        unseen = _entropy.draws != before.entropy_draws or _draws_in_c(found)
        if not (moved or unseen):
            return
        # Each combination of sources is compared once: a rare class may get a pipeline that the others do not.
        sign = zlib.crc32(repr((sorted(moved), unseen)).encode())
        if not _global(moved) and self._counters.has_seen(sign):
            return
        after = generators.save_all(found.generators)
        try:
            self._compare(index, differs, 1)
            again = self._moved(after)
            # One that ends where it ended before is seeded by the load, as with `torch.manual_seed(index)`.
            self._seeded_by_load |= moved - again
            if drawn := _global(again):
                raise self._refusal(f"draws random numbers from {_GLOBAL_NAMES[drawn[0]]} as it loads index {index}")
            if again or unseen:
                self._compare(index, differs, _MOST_TRIES - 1)
        finally:
            if _in_main_thread():
                generators.restore_all(after)
        own = [after[number][0] for number in again if number >= len(generators.GLOBAL)]
        # Albumentations draws even for a step that always applies, and keeps each step's probability beside it.
        chances = [[chance for held, chance in found.chances if held is generator] for generator in own]
        if rare := [chance for each in chances for chance in each if 0 < chance < 1]:
            raise self._refusal(f"applies a step with p={rare[0]} as it loads index {index}")
        if self._counters.first_time(sign) and not all(chances):
            say(
                f"{self._name} draws from a generator of its own, though sample {index} came out the same each time. "
                "If that is a rare augmentation, the cache freezes it: move it to `transform`.",
                level=logging.WARNING,
            )

    def _moved(self, states: generators.Saved) -> set[int]:
        moved = set(map(id, generators.moved_since(states)))
        return {number for number, (each, _) in enumerate(states) if id(each) in moved} - self._seeded_by_load

    def _compare(self, index: int, differs: Callable[[], bool], most: int) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        for tries in range(most):
            if tries >= _LEAST_TRIES and time.monotonic() > deadline:
                return
            if differs():
                raise self._refusal(f"gave two different results for index {index}")

    def _refusal(self, evidence: str) -> ValueError:
        return ValueError(
            f"{self._name} {evidence}, so caching it would freeze its random augmentation. Leave only the repeatable "
            "part (read, decode, resize) in the dataset, and pass the random part as "
            "`CachedDataset(dataset, transform=...)`, which runs at every access."
        )


def _global(moved: set[int]) -> list[int]:
    """Beside the main thread these prove nothing, since the model moves them too."""
    return sorted(number for number in moved if number < len(generators.GLOBAL) and _in_main_thread())


def _draws_in_c(found: Fingerprint) -> bool:
    opencv = "cv2" in found.read and found.read & generators.OPENCV_DRAWS
    return bool(opencv or found.called_bare & _UNSEEDED_CALLS or found.read & _NEVER_SEEDED)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
