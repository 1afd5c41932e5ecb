"""Loading one batch. The main process and the workers run this same code."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_dataperf.introspect.scan import scan_dataset
from lightning_dataperf.introspect.watch import Change
from lightning_dataperf.loader import tables
from lightning_dataperf.loader.transport.collate import Allocate, CollatingInto
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.load_cost import BRIEF_S, LoadCost, LoadTimer
from lightning_dataperf.util import datasets

OnSample = Callable[[Any], None]


class Loaded(NamedTuple):
    """A batch, or what the user's code raised for it."""

    batch: Any
    error: Exception | None
    cost: LoadCost = LoadCost()


class Fetcher:
    """The dataset and `collate_fn`, with what a scan found in them."""

    def __init__(self, dataset: Any, collate_fn: Any, batched: bool, with_workers: bool) -> None:
        """`with_workers` says that the user's `num_workers` is 1 or more, whatever the tuner has done since."""
        self.dataset, self.collate_fn, self.batched, self.with_workers = dataset, collate_fn, batched, with_workers
        self.scan = scan_dataset(dataset, collate_fn)
        self.change: Change | None = None
        """The first that was seen since the scan."""
        self._is_table = batched and tables.is_table(dataset)
        self._last_wall_s = BRIEF_S

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Fetcher":
        return cls(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, loader.num_workers > 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.dataset, self.collate_fn, self.batched, self.with_workers)

    @property
    def only_indexes(self) -> bool:
        """Whether it only copies rows of tensors, and so needs no seeds and no check."""
        return self.scan.only_indexes and self.batched

    def holds(self, value: object) -> bool:
        return id(value) in self.scan.own_objects

    def note(self, changes: list[Change]) -> list[Change]:
        """The scan's cells show a change once, so whoever sees one says so here."""
        self.change = self.change or next(iter(changes), None)
        return changes

    def refreshed(self, collate_fn: Any = None) -> "Fetcher":
        """Itself if nothing has changed since its scan, and else a new one."""
        self.note(self.scan.watch.changes(thorough=True))
        if self.change is None and collate_fn in (None, self.collate_fn):
            return self
        return Fetcher(self.dataset, collate_fn or self.collate_fn, self.batched, self.with_workers)

    @labels.stage("collate")
    def load(self, indices: Any, allocate: Allocate, on_sample: OnSample | None = None) -> Loaded:
        timer = LoadTimer(brief=self._last_wall_s < BRIEF_S)
        batch = None
        try:
            if self._is_table and on_sample is None:
                batch = tables.gather(self.dataset, self.collate_fn, indices, allocate)
            if batch is None:
                with CollatingInto(allocate, self.with_workers):
                    batch = self.collate_fn(self._samples(indices, on_sample))
        except Exception as error:
            return Loaded(None, error, timer.cost())
        cost = timer.cost()
        self._last_wall_s = cost.wall_s
        return Loaded(batch, None, cost)

    @property
    def loads_one_by_one(self) -> bool:
        """Whether the first samples of a batch are what they would be without the rest."""
        return self.batched and datasets.loads_one_by_one(self.dataset)

    @labels.stage("dataset")
    def _samples(self, indices: Any, on_sample: OnSample | None) -> Any:
        dataset, samples, one_by_one = self.dataset, list[Any](), self.loads_one_by_one
        with labels.Fetch(dataset, indices) if self.batched else labels.Fetch(dataset, None, indices) as fetch:
            if one_by_one and (on_sample or not getattr(dataset, "__getitems__", None)):  # A `Subset`'s own is quicker.
                for index in fetch.each():
                    samples.append(dataset[index])
                    if on_sample:
                        on_sample(samples[-1])
                return samples
            asked = fetch.each() if one_by_one else indices
            samples = dataset.__getitems__(asked) if self.batched else dataset[asked]
        if on_sample:
            on_sample(samples)
        return samples
