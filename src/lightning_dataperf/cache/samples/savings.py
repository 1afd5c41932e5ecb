"""What each `CachedDataset` under a run's loaders has saved, for the report."""

import contextlib
from typing import Any

from lightning_dataperf.cache.samples.counters import Counters
from lightning_dataperf.cache.samples.dataset import CachedDataset
from lightning_dataperf.measure.records import SampleCacheStats
from lightning_dataperf.util import datasets

_MAX_DATASETS = 64


class CacheUsage:
    """Holds the caches' counters and not the datasets, so that it keeps no data alive."""

    def __init__(self) -> None:
        self._before: dict[Counters, tuple[str, int, int]] = {}
        """Each dataset's name, and its hits and misses from before this run."""

    def note_loader(self, loader: Any) -> None:
        """Looks beneath wrappers such as `Subset` and `ConcatDataset`."""
        with contextlib.suppress(Exception):  # A loader may have no dataset.
            for dataset in datasets.layers(loader.dataset):
                if isinstance(dataset, CachedDataset) and len(self._before) < _MAX_DATASETS:
                    cache = dataset._cache
                    self._before.setdefault(cache.counters, (cache.name, *cache.counters.totals()))

    def stats(self) -> list[SampleCacheStats]:
        found = []
        for counters, (name, hits_before, misses_before) in self._before.copy().items():
            hits, misses = counters.totals()
            hits, misses = hits - hits_before, misses - misses_before
            found.append(SampleCacheStats(name, hits, misses, hits * counters.mean_load_s()))
        return found
