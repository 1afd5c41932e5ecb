"""Timing start-up: from the start of Python to the first step, by phase."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lightning_dataperf.measure.records import PHASES, Phase, Startup
from lightning_dataperf.measure.sampling import phases, source
from lightning_dataperf.measure.sampling.activity import HelperThreads, StackMemo
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.thread_clock import ThreadClock
from lightning_dataperf.measure.sampling.totals import Costs

_SITES_A_PHASE = 8
_SHORTEST_S, _LONGEST_S, _GROWTH = 0.004, 0.05, 0.005


class ProcessUsage(NamedTuple):
    """The wall time, CPU time and reads of this process so far."""

    wall_s: float = 0.0
    cpu_s: float = 0.0
    read_bytes: int = 0

    @classmethod
    def now(cls) -> "ProcessUsage":
        times, read_bytes = os.times(), 0
        with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError, psutil.Error):
            counters = psutil.Process().io_counters()
            # The first counts what the page cache served, and the second what was read through a memory map.
            read_bytes = max(getattr(counters, "read_chars", 0) - ThreadClock.bytes_read, counters.read_bytes)
        return cls(_age_s(), time.process_time() + times.children_user + times.children_system, read_bytes)

    @classmethod
    def before_python(cls) -> "ProcessUsage":
        """A shell script that ends in `exec python` hands on its process, with all that its commands have used.

        The kernel keeps no time of the `exec`. The earliest sign of Python is the import of `logging`, which is among
        the first things that torch, and our own command, do.
        """
        now, times, read_by_others = cls.now(), os.times(), 0
        with contextlib.suppress(OSError, ValueError, IndexError):
            read_by_others = now.read_bytes - int(Path("/proc/thread-self/io").read_bytes().split()[1])
        wall_s = now.wall_s - logging.makeLogRecord({}).relativeCreated / 1e3
        return cls(max(wall_s, 0.0), times.children_user + times.children_system, max(read_by_others, 0))


@dataclass
class _PhaseTotals:
    """What one phase has used, and at which lines."""

    used: ProcessUsage = field(default_factory=ProcessUsage)
    costs: Costs = field(default_factory=Costs)


class StartupTimer:
    """Splits start-up into phases, by sampling the thread that calls `resume`. A copy in a rank goes on from there."""

    def __init__(self, since: ProcessUsage) -> None:
        self._totals: dict[str, _PhaseTotals] = {}
        self._since, self._phase, self._phase_s = since, "trainer", 0.0
        self._pid = os.getpid()
        self._began = time.time() - (_age_s() - since.wall_s)
        self._sampler: SamplerThread | None = None
        self.loading_is_script = False
        """A plain loop is under way, and a Trainer may yet follow it."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sampler": None, "_totals": self._totals_now(), "_pid": 0}

    def add_unsampled(self, phase: str, until: ProcessUsage) -> None:
        """Time that passed before sampling could begin."""
        self._add(self._totals, phase, until, max(until.wall_s - self._since.wall_s, 0.0))
        self._since = until

    def resume(self, fail: Callable[[Exception], None], sample_stacks: bool = True) -> None:
        """With no stacks to tell the phases apart, the rest of start-up counts as "trainer"."""
        self.loading_is_script = False
        if self._pid != os.getpid():  # A rank that was spawned or forked. What has happened since is its launch.
            if self._pid:
                self._add(self._totals, self._phase, self._since, self._phase_s)
            self._pid, self._sampler, self._since = os.getpid(), None, ProcessUsage()
            self._phase, self._phase_s = "trainer", self._uncounted_s(self._totals)
        elif self._sampler is not None and self._sampler.target != threading.get_ident():
            self.stop()
        if not sample_stacks:
            self.stop()
            self._enter("trainer")
        elif self._sampler is None:
            self._sampler = SamplerThread(self._ticker(), fail)
            self._sampler.start()

    def stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
            self._sampler = None

    def result(self) -> Startup:
        """As of now."""
        totals = self._totals_now()
        names = [name for name in PHASES if name in totals]
        seconds = {name: totals[name].used.wall_s for name in names}
        details = {name: Phase(*totals[name].used[1:], totals[name].costs.sites(_SITES_A_PHASE)) for name in names}
        return Startup(sum(seconds.values()), seconds, details)

    def _ticker(self) -> Callable[[], float]:
        describe, helpers = StackMemo(phases.describe), HelperThreads(threading.get_ident())

        def tick() -> float:
            assert self._sampler is not None
            clock, stack = self._sampler.clock, source.stack_of(self._sampler.target)
            clock.read()
            if stack:
                phase, own = describe(stack)
                doing, helper = helpers.behind(own)
                if self.loading_is_script and phase in ("worker_start", "first_batch"):
                    phase = "script"
                self._sampler.set_fast_switching(own.stage != "import" and not own.parked)
                self._enter(phase)
                self._phase_s += clock.elapsed_s
                self._totals.setdefault(phase, _PhaseTotals()).costs.charge(doing, clock.cost(helper))
            return min(_SHORTEST_S + _GROWTH * self._phase_s, _LONGEST_S)

        return tick

    def _enter(self, phase: str) -> None:
        if phase != self._phase:
            now = ProcessUsage.now()
            self._add(self._totals, self._phase, now, self._phase_s)
            self._since, self._phase, self._phase_s = now, phase, 0.0

    def _totals_now(self) -> dict[str, _PhaseTotals]:
        totals = {name: _PhaseTotals(each.used, Costs(each.costs.copy())) for name, each in self._totals.copy().items()}
        self._add(totals, self._phase, ProcessUsage.now(), self._uncounted_s(totals))
        return totals

    def _uncounted_s(self, totals: dict[str, _PhaseTotals]) -> float:
        return max(time.time() - self._began - sum(each.used.wall_s for each in totals.values()), 0.0)

    def _add(self, totals: dict[str, _PhaseTotals], phase: str, until: ProcessUsage, wall_s: float) -> None:
        total = totals.setdefault(phase, _PhaseTotals())
        total.used = ProcessUsage(
            total.used.wall_s + wall_s,
            total.used.cpu_s + max(until.cpu_s - self._since.cpu_s, 0.0),
            total.used.read_bytes + max(until.read_bytes - self._since.read_bytes, 0),
        )


class _ProcessStartup:
    """This process's own start-up, which only its first run reports."""

    def __init__(self) -> None:
        self.timer: StartupTimer | None = None
        self.imported: ProcessUsage | None = None
        self.has_trainer = False
        self.on_trainer_start: Callable[[], None] = lambda: None
        self._claimed = False
        self._pid, self._origin = os.getpid(), ProcessUsage.before_python()

    def sample_from_now(self, fail: Callable[[Exception], None]) -> None:
        self.timer = StartupTimer(self._origin)
        self.timer.add_unsampled("imports", ProcessUsage.now())
        self.timer.resume(fail)

    def claim(self, inherited: StartupTimer | None) -> StartupTimer:
        """The timer for a trainer that begins now. `inherited` is the launcher's, in a spawned rank."""
        self.on_trainer_start()
        timer, self.timer = self.timer or inherited, None
        first, self._claimed = not self._claimed, True
        if self._pid != os.getpid():  # A forked child's clocks start at the fork, and it has imported nothing.
            self._pid, self._origin, self.imported = os.getpid(), ProcessUsage(), None
        if timer is None:
            timer = StartupTimer(self._origin if first else ProcessUsage.now())
            if first:
                timer.add_unsampled("imports", self.imported or self._origin)
                timer.add_unsampled("script", ProcessUsage.now())
        return timer


def _age_s() -> float:
    with contextlib.suppress(AttributeError, OSError, ValueError, IndexError):
        # psutil's figure can be a second out, since it goes through the boot time in whole seconds.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()[19])
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)
    return max(time.time() - psutil.Process().create_time(), 0.0)


process = _ProcessStartup()
