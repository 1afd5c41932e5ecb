"""Sampling inside worker processes, the stock DataLoader's or ours, and getting the results to the main process."""

import contextlib
import gc
import os
import pickle
import socket
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import Workers
from lightning_dataperf.measure.sampling import sampler
from lightning_dataperf.measure.sampling.observer import Observer
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.totals import StackTotals
from lightning_dataperf.measure.sampling.worker_usage import UsageReader, WorkerUsage
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import describe

_MAX_MESSAGE_BYTES = 1 << 17
_MAX_KEPT_WORKERS = 256
_TICKS_PER_MESSAGE = 12
_COUNT_THREADS_AT_MESSAGES = (8, 32, 128, 512)
_MEMORY_GAP_FACTOR = 20


class SamplingPlan(NamedTuple):
    """How a worker that is starting must sample itself."""

    loop: str
    ticks: int
    """How many stacks the run has of this loop already. The more, the longer the gaps."""
    cores: float
    """With more workers than this, each is sampled less often."""
    memory_is_known: bool = False
    """Whether an earlier worker has shown how memory grows. Then this one need not hurry its costly readings."""
    routine: int = 0
    """The latest worker's count of routine stacks. A new worker goes on from it, as a persistent one would."""


class WorkerSamples(NamedTuple):
    """What a worker has sampled since its last message."""

    loop: str
    pid: int
    totals: StackTotals
    usage: WorkerUsage
    start_s: float | None
    failure: str | None = None
    routine: int = 0


@dataclass
class WorkerStats:
    """The start-up time and usage of one loop's latest workers."""

    started: int = 0
    latest: dict[int, tuple[WorkerUsage, float | None]] = field(default_factory=dict)
    parallel_cpu_s: float = 0.0
    routine: int = 0

    def add(self, message: WorkerSamples) -> None:
        self.started += message.pid not in self.latest
        self.routine = message.routine
        before, _ = self.latest.get(message.pid, (WorkerUsage(), None))
        self.parallel_cpu_s += message.usage.parallel_cpu_s - before.parallel_cpu_s
        self.latest[message.pid] = (message.usage, message.start_s)
        if len(self.latest) > _MAX_KEPT_WORKERS:
            del self.latest[next(iter(self.latest))]

    def with_known_growth(self) -> list[WorkerUsage]:
        return [usage for usage, _ in list(self.latest.values()) if usage.growth_is_known]

    def summary(self) -> Workers:
        usages = [usage for usage, _ in self.latest.values()] or [WorkerUsage()]
        starts = [start_s for _, start_s in self.latest.values() if start_s is not None] or [0.0]
        # Workers run the same code, so growth that only some of them show is chance.
        known = sorted(self.with_known_growth() or usages, key=lambda usage: usage.growth_bytes)
        usual = known[(len(known) - 1) // 2]
        return Workers(
            count=max(each.workers for each in usages),
            started=self.started,
            start_s=statistics.median(starts),
            threads=statistics.median_high(each.threads for each in usages),
            on_one_core=len(frozenset().union(*(each.cores for each in usages))) == 1,
            memory_growth_bytes=usual.growth_bytes,
            copied_bytes=usual.copied_bytes,
        )


class SampleChannel:
    """While open, wraps `Process.start` so that each new worker samples itself, and receives what they send.

    That reaches every DataLoader, however deep inside other loaders and under any start method, and leaves the user's
    objects untouched. Other processes start as they always did.
    """

    def __init__(self, plan: Callable[[], SamplingPlan | None]) -> None:
        """`plan` is called for each worker as it starts. With `None`, that worker is not sampled."""
        self._plan, self._pid, self._in_use = plan, os.getpid(), False
        self._template_plan: SamplingPlan | None = None
        """For the workers of the latest template, which inherits it."""
        self._receiver, self._sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._receiver.setblocking(False)
        with contextlib.suppress(OSError):  # macOS allows 2 KB unless asked.
            self._sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 * _MAX_MESSAGE_BYTES)
            self._receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * _MAX_MESSAGE_BYTES)
        self._patches = Patches()
        self._patches.wrap(BaseProcess, "start", self._start)

    def receive(self) -> Iterator[WorkerSamples]:
        """The pickles come from our own children, over a private socket."""
        with contextlib.suppress(BlockingIOError):
            while self._in_use:
                yield pickle.loads(self._receiver.recv(_MAX_MESSAGE_BYTES))

    def close(self) -> None:
        self._patches.remove()
        self._in_use = False
        self._receiver.close()
        self._sender.close()

    def _start(self, inner: Callable[[Any], None], process: Any) -> None:
        """If several channels are open, the newest replaces the target, so the others do not sample this worker."""
        target, plan = getattr(process, "_target", None), None
        code = getattr(target, "__code__", None)
        if os.getpid() != self._pid:
            plan = self._template_plan if code in labels.worker_target else None
        elif code in labels.worker_template:
            self._template_plan = self._plan()
            self._in_use |= self._template_plan is not None
        elif code in labels.worker_target or getattr(target, "__name__", None) == "_worker_loop":
            plan = self._plan()
        if plan:
            self._in_use = True
            process._target = partial(_run_sampled, partial(_WorkerSampler, self._sender, time.time(), plan), target)
        inner(process)


def _run_sampled(start_sampler: Callable[[int], "_WorkerSampler"], target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces a worker process's target, and runs it with a sampler thread beside it."""
    gc.freeze()  # If a full collection was due at the fork, our allocations would start it, and copy the parent's heap.
    with contextlib.ExitStack() as at_end:
        # Out of threads or descriptors, the worker goes unsampled. The report then has the wait without a line.
        with contextlib.suppress(Exception):
            outer_frames = sum(1 for _ in traceback.walk_stack(sys._getframe(1)))
            at_end.callback(start_sampler(outer_frames).stop)
        return target(*args, **kwargs)


class _WorkerSampler:
    """Samples the thread that makes it, and sends its totals to the main process every few stacks."""

    def __init__(self, sender: socket.socket, started_at: float, plan: SamplingPlan, outer_frames: int) -> None:
        self._sender, self._started_at, self._plan = sender, started_at, plan
        self._totals, self._ticks = StackTotals(), 0
        self._start_s: float | None = None
        self._thread = SamplerThread(self._tick, lambda error: self._send(describe(error)))
        self._observer = Observer(self._thread, in_worker=True, outer_frames=outer_frames)
        self._usage = UsageReader(self._thread.clock, hurries=not plan.memory_is_known)
        self._starting_until = time.time()
        self._thread.start()

    def stop(self) -> None:
        self._thread.stop()
        self._observer.close()
        self._observer.end_sample(self._totals)
        self._send()

    def _tick(self) -> float:
        doing = self._observer.observe(self._totals)
        self._thread.set_fast_switching(not doing.parked or doing.stage == "idle")
        if self._start_s is None:
            if doing.stage in ("start", "other", "dataperf"):
                self._starting_until = time.time()
            elif doing.stage != "transport":  # Some lines of the stock worker's start-up look like transport.
                self._start_s = self._starting_until - self._started_at
        self._ticks += 1
        ticks = self._plan.ticks + self._ticks
        self._usage.read_memory_if_due(_MEMORY_GAP_FACTOR * sampler.interval_s(ticks) / sampler.DENSE_S)
        if self._ticks % _TICKS_PER_MESSAGE == 0 and self._totals.stacks:
            self._send()
        return sampler.interval_s(ticks, self._routine()) * max(self._usage.worker_count() / self._plan.cores, 1.0)

    def _routine(self) -> int:
        return 0 if self._observer.has_seen_slow_sample else self._plan.routine + self._observer.stacks_in_samples

    def _send(self, failure: str | None = None) -> None:
        try:
            count_threads = self._ticks // _TICKS_PER_MESSAGE in _COUNT_THREADS_AT_MESSAGES or self._ticks <= 50
            usage, routine = self._usage.usage(count_threads), self._routine()
            message = WorkerSamples(self._plan.loop, os.getpid(), self._totals, usage, self._start_s, failure, routine)
            self._sender.send(pickle.dumps(message), socket.MSG_DONTWAIT)
        except Exception:  # The socket is full, or the run is over. The totals go with the next message.
            return
        self._totals = StackTotals()
