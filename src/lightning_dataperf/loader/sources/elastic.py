"""The elastic placement: our own iterator over the user's sampler and dataset, with as many workers as help.

Each batch goes the same way. `IndexStream` gives its indices, and `PassSeeding` its seed. An executor loads it, usually
ahead of time for a `Prefetcher`. `StepTimer` then tells the tuner what it cost, and the tuner's setting sizes the
executor for the next batch. Which executor may load is all that the two subclasses decide.
"""

import abc
import dataclasses
import math
import os
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.loader.executors.base import NoWorkers, Result, WorkerError, WorkerFacts
from lightning_dataperf.loader.executors.dataset_copy import WorkerSetup
from lightning_dataperf.loader.executors.inline import InlineExecutor
from lightning_dataperf.loader.executors.processes import InitFailed, ProcessExecutor
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.placement import Kind, place
from lightning_dataperf.loader.seeds import EpochPosition
from lightning_dataperf.loader.sources.base import StepDown
from lightning_dataperf.loader.sources.indices import IndexStream
from lightning_dataperf.loader.sources.prefetch import Prefetcher
from lightning_dataperf.loader.sources.seeding import PassSeeding
from lightning_dataperf.loader.tuning.budget import Budget
from lightning_dataperf.loader.tuning.model import Limits
from lightning_dataperf.loader.tuning.steps import StepTimer
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.measure import labels


@dataclasses.dataclass
class ElasticLoader:
    """What the passes over one elastic loader share."""

    settings: DataLoader[Any]
    """A plain copy of the user's loader."""
    fetcher: Fetcher
    tuner: Tuner
    position: Callable[[], EpochPosition]
    """Is called at a pass's first batch: Lightning calls `iter()` before it knows which epoch it resumes."""
    budget: Budget
    facts: WorkerFacts = dataclasses.field(default_factory=WorkerFacts)
    longest_pass: float = 0
    epoch_length: int = 0
    """If not 0, a pass is many epochs of this length, as timm and Ultralytics take from one iterator."""
    overhead_s: float = 0.0
    """What ending the last pass and starting this one took."""
    failed_passes: int = 0
    """In a row, that went back to the main process before a worker had delivered anything."""
    kept: Any = None
    """The pass whose workers are persistent."""

    def refresh(self) -> Fetcher:
        """Scan the dataset again if it has changed. Raises `StepDown` if it can no longer be elastic."""
        self.fetcher = self.fetcher.refreshed(self.settings.collate_fn)
        self.tuner.note_code(self.fetcher.scan.code)
        # What only running has shown never moves a loader with no workers: its seeds must not depend on when it showed.
        evidence = self.tuner.evidence if self.settings.num_workers or self.tuner.refused_at_once else None
        placement = place(self.settings, self.fetcher.scan, evidence, self.tuner.max_workers)
        if placement.kind is not Kind.ELASTIC:
            raise StepDown(placement)
        return self.fetcher

    def limits(self) -> Limits:
        tuner, facts, users = self.tuner, self.facts, self.settings.num_workers
        most = 0 if tuner.evidence.obstacle and not users else tuner.max_workers
        least = 0 if most == 0 else max(tuner.min_workers, min(users, 1))
        limits = self.budget.limits(least, most, facts.pids, facts.batch_bytes, self.fetcher.scan.members)
        if self.longest_pass and not self.settings.persistent_workers:
            limits = limits._replace(restart_s=facts.start_s / self.longest_pass)
        if facts.ceiling and facts.ceiling[0] < max(limits.max_workers, least):
            most = facts.ceiling[0]
            limits = limits._replace(min_workers=min(least, most), max_workers=most, bound_by="an earlier failure")
        if 0 < self.longest_pass < limits.max_workers:
            limits = limits._replace(max_workers=int(self.longest_pass), bound_by="the batches in an epoch")
        if tuner.cluster is not None:
            limits = tuner.cluster.add_limits(limits, tuner.name, facts.batch_bytes)
        return limits


class ElasticSource(abc.ABC):
    """One pass. It is made in `iter()`, before the sampler starts."""

    def __init__(self, loader: ElasticLoader) -> None:
        self._loader, self._tuner, self._pid = loader, loader.tuner, os.getpid()
        self._indices: IndexStream
        self._named: dict[str, Any] = {}
        """The generators that this pass seeds."""
        self._seeding: PassSeeding | None = None
        self._prefetcher: Prefetcher | None = None
        self._timer = StepTimer(loader.tuner)
        self._horizon = math.inf
        """The index of the first batch that the loop is not expected to ask for."""

    def start(self, state: IndexStream) -> None:
        self._indices = state

    def state(self) -> IndexStream:
        return self._indices

    @labels.stage("other")
    def next(self) -> Any:
        try:
            indices = next(self._indices)
        except StopIteration:
            self.close()
            raise
        self._timer.begin_fetch()  # The sampler's time goes with the step's: no worker can help with it.
        try:
            seeding = self._seeding = self._seeding or self._begin(indices)
            result = self._load(indices, seeding)
            batch = result.batch if result.error is None else None
            if result.drew_from:
                seeding.note_draws(result.drew_from, self._indices.batch_index)
            self._delivered(result)
        except BaseException as error:  # Ctrl-C can land anywhere, so trust nothing that was in flight.
            self._indices.put_back(indices)
            self._stop_workers()
            raise self._for_the_caller(error)  # noqa: B904
        if result.error is not None:
            raise result.take_error()
        return batch

    def peek(self) -> Any:
        try:
            result = self._prefetcher.peek() if self._prefetcher else None
            return None if result is None or result.error else result.batch
        except Exception:  # `next` will meet it again.
            self._stop_workers()
            return None

    def close(self) -> None:
        """In a forked child, the workers and the slots are still the parent's."""
        if os.getpid() == self._pid and hasattr(self, "_indices"):
            began = time.perf_counter()
            try:
                self._indices.close()
                self._end()
            except Exception as error:
                self._tuner.fail(error)
            self._loader.overhead_s += time.perf_counter() - began

    @abc.abstractmethod
    def _load(self, indices: Any, seeding: PassSeeding) -> Result:
        """The current batch, or what the user's code raised for it."""

    @abc.abstractmethod
    def _stop_workers(self) -> None: ...

    def _end(self) -> None:
        self._stop_workers()

    def _begin(self, indices: Any) -> PassSeeding:
        """At the first batch that is loaded. A resume has skipped those before it."""
        loader, first, position = self._loader, self._indices.batch_index, self._loader.position()
        self._horizon = first + (loader.epoch_length or position.horizon)
        loader.longest_pass = max(loader.longest_pass, min(self._indices.length, self._horizon) - first, 1)
        self._timer.start_pass(loader.longest_pass, loader.overhead_s)
        loader.overhead_s = 0.0
        record = self._tuner.seeds.begin_pass(position, self._indices.pace.persistent)
        return PassSeeding(self._tuner.seeds, record, self._named, first)

    def _delivered(self, result: Result) -> None:
        if ceiling := self._loader.facts.ceiling:
            self._tuner.cap(*ceiling)
        if result.error is None:
            self._timer.end_fetch(
                result.cost, self._running_workers(), self._loader.facts.remote, result.into_new_memory
            )
        self._tuner.batches += 1

    def _running_workers(self) -> int | None:
        """How many loaded the latest batch, or `None` if that says nothing about the tuner's setting."""
        return self._prefetcher.executor.ready_workers if self._prefetcher else 0

    def _new_inline_executor(self, fetcher: Fetcher) -> InlineExecutor:
        return InlineExecutor(fetcher, self._named, self._loader.budget.shared_bytes, self._loader.facts)

    def _new_process_executor(self, fetcher: Fetcher, named: dict[str, Any], base_seed: int) -> ProcessExecutor:
        loader, budget, tuner = self._loader, self._loader.budget, self._tuner
        setup = WorkerSetup.of(loader.settings, fetcher, named, base_seed)
        context = loader.settings.multiprocessing_context
        arguments = (context, setup, budget.shared_bytes, budget.cores, loader.facts, tuner.tell)
        if tuner.cluster is None:
            return ProcessExecutor(*arguments)
        from lightning_dataperf.loader.executors.ray import RayExecutor

        return RayExecutor(tuner.cluster, tuner.name, tuner.evidence, *arguments)

    def _for_the_caller(self, error: BaseException) -> BaseException:
        """What the stock loader would have raised too passes. For anything else, the stock loader takes over."""
        if isinstance(error, InitFailed):
            return error.__cause__ or error
        if isinstance(error, (StepDown, WorkerError)) or not isinstance(error, Exception):
            return error
        if isinstance(error, NoWorkers):
            self._tuner.evidence.found_refusal(error)
            return StepDown(place(self._loader.settings, self._loader.fetcher.scan, self._tuner.evidence, None))
        self._tuner.fail(error)
        return StepDown()
