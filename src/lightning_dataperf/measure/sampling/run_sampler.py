"""Sampling a run from its main process: the waits that happen here, and what the workers send."""

import contextlib
import socket
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_dataperf.compat import lightning
from lightning_dataperf.measure import labels, subjects
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.records import SYNCING, BatchFacts, Competition, LoaderFacts, LoopReport, Profile
from lightning_dataperf.measure.sampling import repeatable, sampler, source
from lightning_dataperf.measure.sampling.activity import Activity, StackMemo
from lightning_dataperf.measure.sampling.competition import CompetitionMeter
from lightning_dataperf.measure.sampling.observer import Observer
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.source import Frame
from lightning_dataperf.measure.sampling.totals import StackTotals
from lightning_dataperf.measure.sampling.workers import SampleChannel, SamplingPlan, WorkerStats
from lightning_dataperf.measure.stats import LoopStats, ratio

_IN_STEP_INTERVAL_S = 0.05
_SYNCING_MODULES = ("torch.autograd", "torch.distributed", "torch.nn.parallel")


@dataclass
class LoopSamples:
    """What sampling has found for one loop."""

    totals: StackTotals = field(default_factory=StackTotals)
    workers: WorkerStats = field(default_factory=WorkerStats)
    dense_ticks: int = 0
    """The stacks that were taken while the loop's wait was long enough to sample densely."""
    ticks_for_workers: int = 0
    """Those of them that found a wait for workers."""
    lengths: dict[int, int] = field(default_factory=dict)
    """The length of each loader's dataset."""
    datamodule: str = ""
    loader: LoaderFacts = field(default_factory=LoaderFacts)
    dataset: weakref.ref[Any] | None = None
    dataset_state: int | None = None
    edited: bool = False
    batch: BatchFacts | None = None
    step_s: float = 0.0
    step_cpu_s: float = 0.0
    """The wall time and the process's CPU time that were sampled inside steps."""
    parallel_cpu_s: float = 0.0
    competition: Competition = field(default_factory=Competition)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("dataset", "dataset_state")}

    def note_loader(self, number: int, loader: Any) -> None:
        is_repeatable = not number and (self.loader.repeatable if self.lengths else repeatable.is_repeatable(loader))
        batches, self.lengths[number] = subjects.lengths(loader)
        if not number:
            persistent = getattr(loader, "persistent_workers", False) is True
            self.loader = replace(subjects.of_loader(loader), batches=batches, persistent=persistent)
            with contextlib.suppress(AttributeError, TypeError):  # A list takes no weak reference.
                self.dataset = weakref.ref(loader.dataset)
        self.loader = replace(self.loader, repeatable=is_repeatable)
        with contextlib.suppress(Exception):
            self.datamodule = labels.datamodule_of(getattr(loader, "sampler", loader)) or self.datamodule

    def note_batch(self, batch: Any) -> None:
        """With the first batch of each pass."""
        if not self.edited:
            before, self.dataset_state = self.dataset_state, subjects.state_of(self.dataset and self.dataset())
            self.edited = before not in (None, self.dataset_state)
        if self.batch is None:
            self.batch = subjects.of_batch(batch)

    def profile(self, steps: int) -> Profile:
        profile = self.totals.profile(steps, self.workers.summary(), sum(self.lengths.values()))
        profile = replace(profile, datamodule=self.datamodule, step_cores=ratio(self.step_cpu_s, self.step_s))
        profile = replace(profile, parallel_cpu_s=self.parallel_cpu_s + self.workers.parallel_cpu_s)
        loader = replace(self.loader, repeatable=self.loader.repeatable and not self.totals.draws, edited=self.edited)
        return replace(profile, loader=loader, batch=self.batch or BatchFacts(), competition=self.competition)


@dataclass
class RunSamples:
    """Everything that sampling has found. It lasts over all the calls of one trainer."""

    loops: defaultdict[str, LoopSamples] = field(default_factory=lambda: defaultdict(LoopSamples))
    steps: Counter[str | None] = field(default_factory=Counter)
    """With several ranks: the stacks from outside the waits, by the user's line or `SYNCING`."""


class RunSampler:
    """Samples the thread that makes it, and the workers that start, until it is stopped."""

    def __init__(
        self,
        samples: RunSamples,
        clocks: dict[str, StepClock],
        stats: dict[str, LoopStats],
        current_loop: Callable[[], str],
        cores: float,
        has_ranks: bool,
        fail: Callable[[Exception], None],
    ) -> None:
        """`clocks` and `stats` may gain entries later. `current_loop` gives the loop of a worker that starts now."""
        self._samples, self._clocks, self._stats, self._current_loop = samples, clocks, stats, current_loop
        self._cores, self._has_ranks, self._fail = cores, has_ranks, fail
        self._lock = threading.Lock()
        self._last: StackTotals | None = None
        self._in_step = StackMemo(_in_step)
        self._competition = None if has_ranks else CompetitionMeter(cores)  # It would count the other ranks.
        self._thread = SamplerThread(self._tick, fail)
        self._channel = SampleChannel(self._plan_for_worker) if hasattr(socket, "AF_UNIX") else None
        self._observer = Observer(self._thread, in_worker=False)
        try:
            self._thread.start()
        except BaseException:
            self.stop()
            raise

    def profiles(self, loops: dict[str, LoopReport]) -> dict[str, Profile]:
        competition = self._competition.read() if self._competition else Competition()
        with self._lock:
            self._receive()
            for name in loops.keys() & self._clocks.keys():
                self._samples.loops[name].competition = competition
            return {name: self._samples.loops[name].profile(loop.steps) for name, loop in loops.items()}

    def stop(self) -> None:
        self._thread.stop()
        self._observer.close()
        with self._lock:
            self._add_to(None)
            self._receive()
            if self._channel is not None:
                self._channel.close()

    def _plan_for_worker(self) -> SamplingPlan | None:
        try:
            if (name := self._current_loop()) not in self._clocks:
                return None
            loop = self._samples.loops[name]
            memory_is_known = bool(loop.workers.with_known_growth())
            ticks = loop.dense_ticks if self._stats[name].wait_matters() else sampler.TICKS_UNTIL_SPARSE
            return SamplingPlan(name, ticks, self._cores, memory_is_known, loop.workers.routine)
        except Exception as error:
            self._fail(error)
            return None

    def _tick(self) -> float:
        with self._lock:
            clocks = self._clocks.copy()
            if name := next((name for name, clock in clocks.items() if clock.waiting), None):
                self._add_to(totals := self._samples.loops[name].totals)
                doing, sparse_s = self._observer.observe(totals, clocks[name].starting_epoch), sampler.SPARSE_S
                self._samples.loops[name].parallel_cpu_s += self._thread.clock.parallel_cpu_s
                self._thread.clock.parallel_cpu_s = 0.0
            else:
                name = next((name for name, clock in clocks.items() if clock.stepping), None)
                self._sample_outside_a_wait(name)
                doing, sparse_s = Activity("other"), _IN_STEP_INTERVAL_S
            self._receive()
        if name is None:  # Between two steps, or before the first.
            return min(self._thread.planned_s * 2, sampler.SPARSE_S)
        matters = self._stats[name].wait_matters()
        self._thread.set_fast_switching(matters and not doing.parked)
        if not matters:
            return sparse_s
        loop = self._samples.loops[name]
        loop.dense_ticks += 1
        loop.ticks_for_workers += doing.stage == "workers"
        return sampler.interval_s(loop.dense_ticks, loop.ticks_for_workers)

    def _sample_outside_a_wait(self, stepping: str | None) -> None:
        stack = source.stack_of(self._thread.target) if stepping and self._has_ranks else None
        self._observer.skip()
        if stepping and self._last is None:  # Else part of the time since the last stack was a wait.
            loop = self._samples.loops[stepping]
            loop.step_s += self._thread.clock.elapsed_s
            loop.step_cpu_s += self._thread.clock.process_s
        self._add_to(None)
        if stack:
            self._samples.steps[self._in_step(stack)] += 1

    def _add_to(self, totals: StackTotals | None) -> None:
        """Stacks go to `totals` from now on. If that is a change, the sample that was being loaded is done."""
        if self._last is not None and self._last is not totals:
            self._observer.end_sample(self._last)
        self._last = totals

    def _receive(self) -> None:
        for message in self._channel.receive() if self._channel else ():
            loop = self._samples.loops[message.loop]
            loop.totals.merge(message.totals)
            loop.workers.add(message)
            if message.failure:
                self._fail(RuntimeError(f"in a worker: {message.failure}"))


def _in_step(stack: list[Frame]) -> str | None:
    """`SYNCING`, or else the line of the user's code."""
    inside = max((number for number, frame in enumerate(stack) if frame.function == lightning.RUN_FUNCTION), default=0)
    return SYNCING if stack[-1].module.startswith(_SYNCING_MODULES) else source.locate(stack[inside:]).where
