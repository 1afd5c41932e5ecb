"""An elastic pass over a loader with workers. They see the process as it was at `iter()`, and end with the pass."""

import os
import time
from typing import Any

from lightning_dataperf.introspect.arrays import array_cells
from lightning_dataperf.introspect.watch import Watch
from lightning_dataperf.loader.executors.base import Executor, Result
from lightning_dataperf.loader.placement import ELASTIC
from lightning_dataperf.loader.safety.check import Check
from lightning_dataperf.loader.seeds import GLOBAL_NAMES, name_generators
from lightning_dataperf.loader.sources.elastic import ElasticLoader, ElasticSource
from lightning_dataperf.loader.sources.indices import IndexStream
from lightning_dataperf.loader.sources.prefetch import Prefetcher
from lightning_dataperf.loader.sources.seeding import PassSeeding
from lightning_dataperf.util import generators


class WithWorkers(ElasticSource):
    """It never loads in the training process, unless `max_workers` is 0."""

    def __init__(self, loader: ElasticLoader, will_skip: bool) -> None:
        """With `will_skip` the check waits for the first batch that is loaded, so that it loads no skipped sample."""
        super().__init__(loader)
        self._fetcher, self._will_skip = loader.refresh(), will_skip
        self._named = name_generators(self._fetcher.scan.generators)
        self._held_states = {
            name: generators.digest(each) for name, each in self._named.items() if name not in GLOBAL_NAMES
        }
        self._executor: Executor | None = None
        self._arrays = Watch(())
        """For persistent workers: the arrays that they have copies of."""
        self._base_seed, self._ended = 0, False

    def start(self, state: IndexStream) -> None:
        super().start(state)
        self._base_seed = self._tuner.seeds.note_base_seed(state.base_seed)
        try:
            if not self._will_skip:
                self._check(state.drawn)
            began = time.perf_counter()
            if self._loader.settings.persistent_workers:
                self._take_over_persistent_workers()
            self._start_workers()
            self._loader.overhead_s += time.perf_counter() - began
        except BaseException as error:
            self._stop_workers()
            raise self._for_the_caller(error)  # noqa: B904

    def stop_keeping(self) -> None:
        """Its workers are no longer persistent."""
        self._loader.kept = None
        if self._ended and os.getpid() == self._pid:
            self._stop_workers()

    def _begin(self, indices: Any) -> PassSeeding:
        self._check([indices, *self._indices.drawn])
        self._tuner.place(ELASTIC)
        seeded = self._start_workers().worker_states()
        seeding = super()._begin(indices)
        # torch seeds the global generators from the base seed, and `worker_init_fn` may then seed any again.
        states = {name: f"{name} {self._base_seed}" for name in GLOBAL_NAMES} | self._held_states | seeded
        seeding.set_all_keys(
            states, {name: "" if name in seeded else state for name, state in self._held_states.items()}
        )
        if self._fetcher.scan.shared and not self._tuner.evidence.checked:
            self._indices.no_forecast = self._fetcher.scan.shared  # A load on a wrong guess would leave a trace.
        return seeding

    def _load(self, indices: Any, seeding: PassSeeding) -> Result:
        executor, evidence, settings = self._start_workers(), self._tuner.evidence, self._loader.settings
        self._prefetcher = self._prefetcher or Prefetcher(executor, self._indices, seeding, settings.timeout)
        result = self._prefetcher.take(indices, self._tuner.setting, self._horizon)
        assert result is not None
        self._tuner.note_workers_batch()
        effects = result.effects
        if (effects.changed or effects.made_generator) and not evidence.obstacle:
            # This pass ends with the user's count, and the next is the stock loader's.
            note = evidence.found_lazy_generator if effects.made_generator else evidence.found_change
            note(effects.made_generator or effects.changed or "")
            evidence.late, self._loader.facts.ceiling = True, (settings.num_workers, evidence.obstacle or "")
        return result

    def _check(self, batches: list[Any]) -> None:
        evidence, fetcher = self._tuner.evidence, self._fetcher
        never = fetcher.only_indexes or fetcher.scan.shared or self._tuner.max_workers == 0
        if batches and not (never or evidence.checked):
            Check(self._loader.settings, fetcher, self._named, evidence).run(batches)
            if evidence.obstacle:
                self._loader.refresh()

    def _start_workers(self) -> Executor:
        """Again, if a later pass has taken this one's persistent workers, or an interrupt has stopped them."""
        self._ended = False
        if self._executor is None and self._tuner.max_workers == 0:
            self._executor = self._new_inline_executor(self._fetcher)
        elif self._executor is None:
            self._executor = executor = self._new_process_executor(self._fetcher, self._named, self._base_seed)
            executor.resize(self._tuner.setting)
            if self._loader.kept is self:
                self._arrays = Watch(array_cells(self._fetcher.scan.arrays, executor.forks))
        self._executor.resize(self._tuner.setting)
        return self._executor

    def _take_over_persistent_workers(self) -> None:
        """Unless the dataset has changed since they started."""
        kept: WithWorkers | None = self._loader.kept
        if kept is not None:
            unchanged = kept._pid == self._pid and kept._fetcher is self._fetcher
            if unchanged and not kept._arrays.changes(thorough=True):
                kept._cancel()
                self._executor, self._arrays, kept._executor = kept._executor, kept._arrays, None
            kept.stop_keeping()
        self._loader.kept = self

    def _end(self) -> None:
        self._ended = True
        self._cancel()
        if self._loader.kept is not self:
            self._stop_workers()

    def _cancel(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.cancel()
            self._prefetcher = None

    def _stop_workers(self) -> None:
        self._cancel()
        if self._executor is not None:
            self._executor.close()
            self._executor, self._arrays = None, Watch(())
