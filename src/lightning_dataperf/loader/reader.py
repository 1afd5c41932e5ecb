"""Loading one batch. The main process and the workers run this same code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lightning_dataperf.loader import seeding
from lightning_dataperf.loader.safety.rounding import LongSums
from lightning_dataperf.loader.safety.survey import survey
from lightning_dataperf.loader.transport.collate import Allocate, CollatingInto
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.probe import BRIEF_S, LoadCost, Probe
from lightning_dataperf.util import generators


class Loaded(NamedTuple):
    batch: Any
    error: Exception | None
    """Raised by the user's code, and theirs to see."""
    cost: LoadCost = LoadCost()
    long_sum: str | None = None
    drew: bool = False
    """Whether loading drew random numbers. This and `long_sum` are set only when we inspect."""


class Reader:
    def __init__(self, dataset: Any, collate_fn: Any, batched: bool, had_workers: bool) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn
        self._batched, self._had_workers = batched, had_workers
        self._last_wall_s = BRIEF_S
        self.resurvey()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.dataset, self.collate_fn, self._batched, self._had_workers)

    def resurvey(self) -> None:
        self.survey = survey(self.dataset, self.collate_fn, watch_shared=not self._had_workers)
        self._opencv = "cv2" in self.survey.names and not generators.OPENCV_DRAWS.isdisjoint(self.survey.names)

    def load(self, indices: Any, key: bytes, allocate: Allocate, inspect: bool = False) -> Loaded:
        seeding.seed_all(key, self.survey.generators, self._opencv)
        if not inspect:
            return self._read(indices, allocate)
        seeded = generators.save_all(self.survey.generators)
        with LongSums() as sums:
            loaded = self._read(indices, allocate)
        return loaded._replace(long_sum=sums.found, drew=bool(generators.moved_since(seeded)))

    def load_here(
        self, indices: Any, key: Callable[[], bytes], allocate: Allocate, inspect: bool, one_thread: bool
    ) -> Loaded:
        """Load in the main process, and leave its random state as a worker would have: untouched."""
        if not (self.survey.may_draw or inspect or one_thread):  # Seeding would cost as much as a small batch does.
            return self._read(indices, allocate)
        saved = generators.save_all(self.survey.generators)
        threads = torch.get_num_threads()
        try:
            if one_thread:
                torch.set_num_threads(1)
            return self.load(indices, key(), allocate, inspect)
        finally:
            generators.restore_all(saved)
            if one_thread:
                torch.set_num_threads(threads)

    @labels.stage("collate")
    def _read(self, indices: Any, allocate: Allocate) -> Loaded:
        probe = Probe(brief=self._last_wall_s < BRIEF_S)
        batch, error = None, None
        try:
            with CollatingInto(allocate, self._had_workers):
                batch = self.collate_fn(self._samples(indices))
        except Exception as raised:
            error = raised
        cost = probe.cost()
        self._last_wall_s = cost.wall_s
        return Loaded(batch, error, cost)

    @labels.stage("dataset")
    def _samples(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            with labels.Fetch(1, indices):
                return dataset[indices]
        with labels.Fetch(len(indices) if isinstance(indices, (list, tuple)) else 1) as fetch:
            if getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(indices)
            return [dataset[index] for index in fetch.each(indices)]
