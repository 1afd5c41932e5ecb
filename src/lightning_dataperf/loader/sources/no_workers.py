"""An elastic pass over a loader with no workers. The main process loads, except while `PureReader` allows workers."""

import logging
from functools import partial
from typing import Any

from lightning_dataperf.loader.executors.base import NoWorkers, Result, Task
from lightning_dataperf.loader.executors.inline import InlineExecutor
from lightning_dataperf.loader.placement import ELASTIC, place
from lightning_dataperf.loader.safety.reader import PureReader
from lightning_dataperf.loader.seeds import name_generators
from lightning_dataperf.loader.sources.elastic import ElasticLoader, ElasticSource
from lightning_dataperf.loader.sources.prefetch import Prefetcher
from lightning_dataperf.loader.sources.seeding import PassSeeding
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.util.log import describe, duration

PATIENCE_S = 30.0
"""For a worker's batch, and at least ten times the slowest batch so far."""
_START_PATIENCE_S = 120.0
_SHORT_PASS_S = 60.0


class NoWorkersSource(ElasticSource):
    """A batch that a worker cannot give exactly is loaded again in the main process."""

    def __init__(self, loader: ElasticLoader) -> None:
        super().__init__(loader)
        self._reader: PureReader
        self._inline: InlineExecutor | None = None
        self._slowest_s = 0.0
        self._loaded_here = self._loaded_by_workers = self._filling_a_cache = self._gave_up = False

    def _begin(self, indices: Any) -> PassSeeding:
        loader, tuner = self._loader, self._tuner
        self._named = name_generators(loader.refresh().scan.generators)
        seeding = super()._begin(indices)
        self._begin_epoch()
        if not tuner.batches and tuner.max_workers != 0:
            self._reader.check_before_loading(indices)
            tuner.refused_at_once = tuner.evidence.repeats
            if tuner.refused_at_once:
                loader.refresh()  # It steps down.
        if not tuner.left_alone and not tuner.evidence.obstacle:
            tuner.place(ELASTIC)
        return seeding

    def _begin_epoch(self) -> None:
        loader, tuner = self._loader, self._tuner
        warn = partial(tuner.tell_once, "late change")
        upcoming = partial(self._indices.next_batch, before=self._horizon)
        self._reader = PureReader(
            loader.settings, loader.fetcher, self._named, tuner.evidence, tuner.seeds, warn, upcoming
        )
        self._loaded_by_workers = False
        # Each try costs a fork and a batch, so one that keeps failing is made ever more rarely.
        self._gave_up = loader.failed_passes.bit_count() > 1
        loader.failed_passes += self._gave_up

    def _load(self, indices: Any, seeding: PassSeeding) -> Result:
        if self._loader.epoch_length and self._indices.batch_index >= self._horizon:
            self._end()
            self._horizon += self._loader.epoch_length
            self._begin_epoch()
        result = self._from_a_worker(indices, seeding)
        if result is None or result.error is not None or not set(result.drew_from) <= seeding.keyed:
            result = self._from_the_main_process(indices, seeding, result)
        else:
            self._loaded_by_workers, self._loader.failed_passes = True, 0
            self._tuner.note_workers_batch()
        self._slowest_s = max(self._slowest_s, result.cost.wall_s)
        return result

    def _delivered(self, result: Result) -> None:
        super()._delivered(result)
        if self._indices.batch_index + 1 >= min(self._horizon, self._indices.length):
            self._indices.close()
            self._end()  # The loop may never ask again, and it expects no processes.

    def _from_a_worker(self, indices: Any, seeding: PassSeeding) -> Result | None:
        tuner, reader = self._tuner, self._reader
        try:
            if not self._wants_workers() or not reader.may_use_workers(tuner.waits_for_workers):
                self._stop_workers()
                return None
            if not self._loaded_here and tuner.evidence.draws and self._prefetcher is None:
                return None  # The first batch sets the seed keys that workers need.
            prefetcher = self._prefetcher or self._start_workers(seeding)
            prefetcher.executor.resize(tuner.setting)
            if not prefetcher.executor.ready_workers:
                prefetcher.executor.poll(0.0)
                if not (prefetcher.executor.ready_workers or tuner.waits_for_workers):
                    return None
            patience_s = (
                max(PATIENCE_S, 10 * self._slowest_s) if prefetcher.executor.ready_workers else _START_PATIENCE_S
            )
            result = prefetcher.take(indices, tuner.setting, self._horizon, patience_s)
        except NoWorkers as error:
            tuner.evidence.found_refusal(error)
        else:
            if result is None:
                reader.objection = f"a worker hung for {duration(patience_s)}"
            elif reader.accepts(result):
                return result
        self._stop_workers()
        return None

    def _from_the_main_process(self, indices: Any, seeding: PassSeeding, void: Result | None) -> Result:
        """`void` is a worker's, which raised or drew from a generator that had no key yet."""
        tuner, reader = self._tuner, self._reader
        if void is not None and self._prefetcher is not None:
            void.discard()
            self._prefetcher.cancel()  # This batch may set keys that they lack.
        self._inline = self._inline or self._new_inline_executor(self._loader.fetcher)
        task = Task(indices, seeding.now(self._indices.batch_index))
        result = reader.load_here(task, self._inline.load, first=not tuner.batches and tuner.max_workers != 0)
        self._loaded_here = True
        tuner.evidence.draws |= bool(result.drew_from)
        if void is not None and void.error is not None and result.error is None:
            reader.objection = f"a worker raised {describe(void.error)}, and the main process did not"
        elif void is not None and (unknown := set(void.drew_from) - set(result.drew_from) - seeding.keyed):
            reader.objection = f"it draws from a generator that workers cannot follow ({min(unknown)})"
        self._say_why_no_workers()
        return result

    def _wants_workers(self) -> bool:
        tuner, evidence = self._tuner, self._tuner.evidence
        if self._indices.no_forecast:
            evidence.obstacle = evidence.obstacle or self._indices.no_forecast
        if evidence.keeps_a_cache and self._slowest_s and not tuner.min_workers:
            # Workers would lose it at each pass's end. If filling it is quick, the next pass shows what loading costs.
            evidence.keeps_a_cache = False
            self._filling_a_cache = self._slowest_s * min(self._indices.length, self._horizon) < _SHORT_PASS_S
            if self._filling_a_cache:
                tuner.impose(Setting(0), "this pass fills a cache in the main process, which workers would lose")
        return tuner.setting.workers > 0 and not (self._filling_a_cache or self._gave_up)

    def _start_workers(self, seeding: PassSeeding) -> Prefetcher:
        fetcher = self._reader.fetcher
        executor = self._new_process_executor(fetcher, name_generators(fetcher.scan.generators, self._named), 0)
        self._prefetcher = Prefetcher(executor, self._indices, seeding, timeout_s=0)
        executor.resize(self._tuner.setting)
        self._reader.workers_started()
        if self._inline is not None:
            self._inline.resize(self._tuner.setting)
        return self._prefetcher

    def _say_why_no_workers(self) -> None:
        tuner = self._tuner
        if tuner.evidence.obstacle:
            placement = place(self._loader.settings, None, tuner.evidence, None)
            tuner.cap(0, placement.reason, placement.outcome, placement.fix)
        elif self._reader.objection and not self._gave_up:
            self._gave_up = True
            self._loader.failed_passes += not self._loaded_by_workers
            tuner.pause_workers(self._reader.objection, logging.INFO if self._loaded_by_workers else logging.WARNING)

    def _running_workers(self) -> int | None:
        return None if self._filling_a_cache else super()._running_workers()

    def _end(self) -> None:
        self._stop_workers()
        if self._inline is not None:
            self._inline.close()
            self._inline = None
        if self._seeding is not None:
            self._reader.close()

    def _stop_workers(self) -> None:
        if (prefetcher := self._prefetcher) is not None:
            try:
                self._reader.workers_stopping()
            finally:
                prefetcher.cancel()
                prefetcher.executor.close()
                self._prefetcher = None
                self._indices.close()
