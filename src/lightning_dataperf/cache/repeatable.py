"""Catching a dataset that draws random numbers, whose augmentation a cache would freeze."""

import threading
import time
from collections.abc import Callable
from typing import Any

from lightning_dataperf.cache.counters import Counters
from lightning_dataperf.cache.fingerprint import Fingerprint
from lightning_dataperf.core import generators

_MOST_TRIES, _LEAST_TRIES, _PATIENCE_S = 20, 8, 2.0
_GLOBAL_NAMES = ("Python's `random`", "`numpy.random`", "torch")
_SEEDED_BY_ARGUMENT = frozenset({"default_rng", "Random", "RandomState", "PCG64", "SeedSequence", "seed"})
_NEVER_SEEDED = frozenset({"urandom", "secrets", "SystemRandom", "uuid4", "randu", "randShuffle", "imgaug"})


class Repeatable:
    """Every load is watched for draws. A sample is loaded a second time only if there is a sign of one."""

    def __init__(self, name: str, counters: Counters) -> None:
        self._name, self._counters = name, counters
        self._seeds_itself: list[Any] = []

    def check(self, saved: generators.Saved, found: Fingerprint, index: int, differs: Callable[[], bool]) -> bool:
        """Call this after a load. `differs` loads again. True if it draws, though to no effect that we could see."""
        moved = [each for each in generators.moved_since(saved) if not any(each is own for own in self._seeds_itself)]
        unseeded = found.read if found.unseeded else found.called_bare
        unseen = unseeded & _SEEDED_BY_ARGUMENT or found.read & _NEVER_SEEDED
        # Beside the main thread, the global generators are also moved by the model.
        certain = [each for each in moved if generators.is_global(each)] * _in_main_thread()
        if not certain and (not (moved or unseen) or self._counters.has_seen("compared")):
            return False
        after = generators.save_all(found.generators)
        try:
            if differs():
                raise self._refusal(f"gave two different results for index {index}")
            again = generators.moved_since(after)
            # One that ends where it ended before is seeded by the load, as in `torch.manual_seed(index)`.
            self._seeds_itself += [each for each in moved if not any(each is other for other in again)]
            for generator, name in zip(generators.GLOBAL, _GLOBAL_NAMES, strict=True):
                if any(generator is each for each in again) and _in_main_thread():
                    raise self._refusal(f"draws random numbers from {name} as it loads index {index}")
            if not (again or unseen):
                return False
            deadline = time.monotonic() + _PATIENCE_S
            for tries in range(1, _MOST_TRIES):
                if tries >= _LEAST_TRIES and time.monotonic() > deadline:
                    break
                if differs():
                    raise self._refusal(f"gave two different results for index {index}")
            return self._counters.first_time("compared") and any(not generators.is_global(each) for each in again)
        finally:
            if _in_main_thread():
                generators.restore_all(after)

    def _refusal(self, evidence: str) -> ValueError:
        return ValueError(
            f"{self._name} {evidence}, so caching it would freeze its random augmentation. Leave only the repeatable "
            "part (read, decode, resize) in the dataset, and pass the random part as "
            "`CachedDataset(dataset, transform=...)`, which runs at every access."
        )


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
