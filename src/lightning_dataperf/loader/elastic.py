"""The elastic placement: our own iterator over the user's sampler and dataset."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.loader.epoch import Epoch, Moment
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.fixed import Relay
from lightning_dataperf.loader.indices import IndexStream, Pace
from lightning_dataperf.loader.placement import ELASTIC
from lightning_dataperf.loader.planned import PlannedLoader
from lightning_dataperf.loader.scheduler import Scheduler, StepDown
from lightning_dataperf.loader.seeding import Seeds
from lightning_dataperf.loader.tuning.device_times import DeviceTimes
from lightning_dataperf.loader.tuning.model import Observation
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.loader.workers.dispatcher import WorkerError
from lightning_dataperf.measure import labels


class Elastic:
    """Starts each pass, and keeps the scheduler between passes. After a step down, a stock loader takes its place."""

    def __init__(
        self, loader: DataLoader[Any], fetcher: Fetcher, tuner: Tuner, seeds: Seeds, moment: Callable[[], Moment]
    ) -> None:
        self.loader, self.tuner, self.seeds, self.moment = loader, tuner, seeds, moment
        self.relay: Relay | None = None
        self._fetcher = fetcher
        self._scheduler: Scheduler | None = None
        self._closer: weakref.finalize[Any, Any] | None = None
        self.first_pass, self._rescan = True, False
        self.checks_first = False
        """With no workers too, the check comes before the first batch, so that hidden state gets the stock bytes."""
        self.epoch_length = 0
        """If not 0, a pass is many epochs of this length, and no batch is loaded before its epoch begins."""
        self.pace: Pace | None = None
        """Of the loader whose run this one resumes, so that another `num_workers` leaves the order as it was."""

    @property
    def runs_library_code(self) -> bool:
        return bool(self._fetcher.scan.library)

    def start(self) -> Iterator[Any]:
        return self.loader.delivering(self.begin) if isinstance(self.loader, PlannedLoader) else self.begin()

    def close(self) -> None:
        self._stop_scheduler()
        self.first_pass = True
        if self.relay is not None:
            self.relay = Relay(self.loader, self.tuner)  # The old one's persistent workers go with it.

    def scheduler(self) -> Scheduler:
        if self._scheduler is None or self._scheduler.inherited:
            if self._rescan:
                self._fetcher.rescan()
            self._rescan = True  # For the scheduler after this one: nobody watches the dataset in between.
            self._scheduler = Scheduler(self.loader, self._fetcher, self.tuner)
            self._closer = weakref.finalize(self, self._scheduler.close)
        return self._scheduler

    def step_down(self, error: BaseException) -> None:
        """Hand over to `relay`, or raise what the user's own loader would have raised too."""
        self._stop_scheduler()  # Ctrl-C can land anywhere, so trust nothing that was in flight.
        if isinstance(error, WorkerError) or not isinstance(error, Exception):
            raise error
        if isinstance(error, StepDown):
            self.tuner.place(error.placement)
        else:
            self.tuner.fail(error)
        self.tuner.stop(self.loader.num_workers)
        self.relay = self.relay or Relay(self.loader, self.tuner)

    def begin(self, will_skip: bool = False) -> Iterator[Any]:
        """With `will_skip` the check waits for the first batch that is loaded, so that it loads no skipped sample."""
        if self.loader.collate_fn is not self._fetcher.collate_fn:
            self._stop_scheduler()
            self._fetcher.collate_fn, self._rescan = self.loader.collate_fn, True
        indices = IndexStream(self.loader, self.pace or Pace.of(self.loader), self.first_pass)
        self.first_pass = False
        if self.relay is None and self.loader.num_workers and not will_skip:
            try:
                self.scheduler().check_early(indices)
            except BaseException as error:
                self.step_down(error)
        if self.relay is not None:
            return self.relay.start(indices.rest(), indices.base_state)
        if not (self.tuner.evidence.obstacle or self.checks_first):
            self.tuner.place(ELASTIC)
        return ElasticIterator(self, indices)

    def _stop_scheduler(self) -> None:
        closer, self._closer, self._scheduler = self._closer, None, None
        try:
            if closer is not None:
                closer()
        except Exception as error:
            self.tuner.fail(error)


class ElasticIterator(Iterator[Any]):
    """One pass. It takes the next indices, asks the scheduler for their batch, and times the step in between."""

    def __init__(self, elastic: Elastic, indices: IndexStream) -> None:
        self._elastic, self.indices = elastic, indices
        self._skipped = 0
        self._epoch: Epoch | None = None
        self._stock: Iterator[Any] | None = None
        self._returned: tuple[float, float, int] | None = None
        self._on_device: DeviceTimes | None = None

    @labels.stage("other")
    def __next__(self) -> Any:
        if self._stock is not None:
            return next(self._stock)
        elastic = self._elastic
        if self._epoch and elastic.epoch_length and (self.indices.position + 1) % elastic.epoch_length == 0:
            self.indices.close()  # Its forecast could not know how the next epoch is shuffled.
            self._epoch = self._epoch.part(self.indices.position + 1, elastic.epoch_length)
        indices = self.indices.advance()
        if elastic.relay is None:
            try:
                batch, error = self._fetch(indices)
            except BaseException as failure:
                elastic.step_down(failure)
            else:
                if error is not None:
                    raise error
                return batch
        assert elastic.relay is not None
        self._stock = elastic.relay.start(itertools.chain([indices], self.indices.rest()), self.indices.base_state)
        return next(self._stock)

    def skip(self) -> None:
        """Pass over a batch without loading it. Only before the first `next`."""
        self.indices.skip()
        self._skipped += 1

    def peek(self) -> Any:
        """The next batch if it has arrived, else `None`. Draws nothing and advances nothing."""
        if self._epoch is None or self._elastic.relay is not None:
            return None
        try:
            return self._elastic.scheduler().peek(self._epoch)
        except Exception as error:
            self._elastic.step_down(error)
            return None

    def _fetch(self, indices: Any) -> tuple[Any, Exception | None]:
        # The sampler's time goes with the step's: it is data time, but no worker can help with it.
        asked, asked_cpu = time.perf_counter(), time.process_time()
        elastic, tuner, starts_pass = self._elastic, self._elastic.tuner, self._epoch is None
        if starts_pass and (device := tuner.device()):
            self._on_device = DeviceTimes(device)
        if self._on_device:
            self._on_device.begin_fetch()
        epoch = self._epoch = self._epoch or self._first_epoch()
        scheduler = elastic.scheduler()
        if elastic.checks_first:
            elastic.checks_first = False
            scheduler.check_first(epoch)
        loaded = scheduler.fetch(epoch, indices)
        if loaded.drew_from:
            epoch.drew_from(loaded.drew_from)
        if loaded.error is None:
            step: tuple[float | None, float] = (None, 0.0)
            if self._returned is not None and self._returned[2] == tuner.pauses:
                step = (asked - self._returned[0], asked_cpu - self._returned[1])
            seen = Observation(time.perf_counter() - asked, loaded.cost, *step)
            scheduler.observe(self._on_device.end_fetch(seen, tuner.setting) if self._on_device else seen, starts_pass)
        tuner.batches += 1
        self._returned = (time.perf_counter(), time.process_time(), tuner.pauses)
        return loaded.batch, loaded.error

    def _first_epoch(self) -> Epoch:
        elastic, moment = self._elastic, self._elastic.moment()
        epoch = Epoch(self.indices, elastic.seeds, moment._replace(horizon=moment.horizon + self._skipped))
        return epoch.part(0, elastic.epoch_length) if elastic.epoch_length else epoch
