"""Loading one batch. The main process and the workers run this same code."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_dataperf.introspect.scan import scan_dataset
from lightning_dataperf.loader import tables
from lightning_dataperf.loader.seeding import BatchSeed, stream_numbers
from lightning_dataperf.loader.transport.collate import Allocate, CollatingInto
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.load_cost import BRIEF_S, LoadCost, LoadTimer
from lightning_dataperf.process.child import one_thread_here
from lightning_dataperf.util import generators


class Loaded(NamedTuple):
    """A batch, or what the user's code raised for it."""

    batch: Any
    error: Exception | None
    cost: LoadCost = LoadCost()
    drew_from: Sequence[int] = ()
    """The numbers of the held generators that it drew from."""
    drew: bool = False
    """Whether it drew from any generator. Set only on request."""


class Fetcher:
    """The dataset and `collate_fn`, with what the latest scan found in them."""

    def __init__(self, dataset: Any, collate_fn: Any, batched: bool, had_workers: bool) -> None:
        self.dataset, self.collate_fn, self.had_workers = dataset, collate_fn, had_workers
        self._batched = batched
        self._last_wall_s = BRIEF_S
        self.generators: list[Any] = []
        """Those that the dataset holds, which each batch seeds."""
        self.reseeded: set[int] = set()
        """The numbers of those that the user's `worker_init_fn` has seeded in this process."""
        self._streams: list[int] = []
        self.seeds_new_generators = True
        self.rescan()

    def __reduce__(self) -> tuple[Any, ...]:
        state = (self.generators, self._streams)
        return Fetcher, (self.dataset, self.collate_fn, self._batched, self.had_workers), state

    def __setstate__(self, state: tuple[list[Any], list[int]]) -> None:
        """A generator in a module arrives as a copy that nothing draws from. This process's own takes its place."""
        sent, self._streams = state
        self.generators = _replaced(sent, self.scan.generators)[0]

    def rescan(self, keep_numbers: bool = False) -> None:
        """In a worker, `keep_numbers` leaves each generator under the number by which the main process knows it."""
        self.scan = scan_dataset(self.dataset, self.collate_fn, watch_shared=not self.had_workers)
        self._is_table = self._batched and tables.is_table(self.dataset)
        if not self.seeds_new_generators:
            return
        found = self.scan.generators
        if keep_numbers:
            # If the main process loads too, a replacement takes the old one's number.
            kept, new = _replaced(self.generators, found, replace=not self.had_workers)
            found = [*kept, *new]
        streams = stream_numbers(list(map(generators.digest, found)))
        self.generators, self._streams = found, streams

    def load(self, indices: Any, seed: BatchSeed, allocate: Allocate, watch_draws: bool = False) -> Loaded:
        if self.scan.only_indexes:  # Seeding would cost as much as a small batch does.
            return self._collated(indices, allocate)
        seed.apply(self.generators, self._streams, self.reseeded)
        seeded = generators.save_all(self.generators) if watch_draws else generators.save(self.generators)
        loaded = self._collated(indices, allocate)
        if moved := set(map(id, generators.moved_since(seeded))):
            numbers = [number for number, generator in enumerate(self.generators) if id(generator) in moved]
            return loaded._replace(drew_from=numbers, drew=True)
        return loaded

    def load_here(self, indices: Any, seed: BatchSeed, allocate: Allocate, one_thread: bool, watch: bool) -> Loaded:
        """Load in the main process, and leave its random state as a worker would have: untouched."""
        saved = [] if self.scan.only_indexes else generators.save_all(self.generators)
        try:
            with one_thread_here() if one_thread else contextlib.nullcontext():
                return self.load(indices, seed, allocate, watch)
        finally:
            generators.restore_all(saved)

    @labels.stage("collate")
    def _collated(self, indices: Any, allocate: Allocate) -> Loaded:
        timer = LoadTimer(brief=self._last_wall_s < BRIEF_S)
        batch, error = None, None
        try:
            if self._is_table:
                batch = tables.gather(self.dataset, self.collate_fn, indices, allocate)
            if batch is None:
                with CollatingInto(allocate, self.had_workers):
                    batch = self.collate_fn(self._samples(indices))
        except Exception as raised:
            error = raised
        cost = timer.cost()
        self._last_wall_s = cost.wall_s
        return Loaded(batch, error, cost)

    @labels.stage("dataset")
    def _samples(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            with labels.Fetch(None, indices):
                return dataset[indices]
        with labels.Fetch(indices) as fetch:
            if getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(indices)
            return [dataset[index] for index in fetch.each(indices)]


def _replaced(known: list[Any], found: list[Any], replace: bool = True) -> tuple[list[Any], list[Any]]:
    """`known`, with a new one of `found` in the place of each that was not found, and the new ones that are left."""
    known_ids, found_ids = set(map(id, known)), set(map(id, found))
    new = [generator for generator in found if id(generator) not in known_ids]
    return [new.pop(0) if replace and new and id(old) not in found_ids else old for old in known], new
