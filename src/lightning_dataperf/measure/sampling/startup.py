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
from lightning_dataperf.measure.sampling import phases
from lightning_dataperf.measure.sampling.activity import Helpers, Known, stack_of
from lightning_dataperf.measure.sampling.meter import Meter
from lightning_dataperf.measure.sampling.sampler import Sampler
from lightning_dataperf.measure.sampling.tally import Costs

_SITES_A_PHASE = 8
_SHORTEST_S, _LONGEST_S, _GROWTH = 0.004, 0.05, 0.005


class Usage(NamedTuple):
    """Of this process so far."""

    wall_s: float = 0.0
    cpu_s: float = 0.0
    read_bytes: int = 0

    @classmethod
    def now(cls) -> "Usage":
        times, read_bytes = os.times(), 0
        with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError, psutil.Error):
            counters = psutil.Process().io_counters()
            # The first counts what the page cache served, and the second what was read through a memory map.
            read_bytes = max(getattr(counters, "read_chars", 0) - Meter.bytes_read, counters.read_bytes)
        return cls(_age_s(), time.process_time() + times.children_user + times.children_system, read_bytes)

    @classmethod
    def before_python(cls) -> "Usage":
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
class _Account:
    used: Usage = field(default_factory=Usage)
    costs: Costs = field(default_factory=Costs)


class StartupWatch:
    """Samples the thread that calls `resume`. A copy in another process can resume where this one was."""

    def __init__(self, since: Usage) -> None:
        self._accounts: dict[str, _Account] = {}
        self._since, self._phase, self._phase_s = since, "trainer", 0.0
        self._pid = os.getpid()
        self._began = time.time() - (_age_s() - since.wall_s)
        self._sampler: Sampler | None = None
        self.loading_is_script = False
        """A plain loop is under way, and a Trainer may yet follow it."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sampler": None, "_accounts": self._settled(), "_pid": 0}

    def book(self, phase: str, until: Usage) -> None:
        """Time that passed before anything could watch it."""
        self._add(self._accounts, phase, until, max(until.wall_s - self._since.wall_s, 0.0))
        self._since = until

    def resume(self, fail: Callable[[Exception], None]) -> None:
        self.loading_is_script = False
        if self._pid != os.getpid():  # A rank that was spawned or forked. What has happened since is its launch.
            if self._pid:
                self._add(self._accounts, self._phase, self._since, self._phase_s)
            self._pid, self._sampler, self._since = os.getpid(), None, Usage()
            self._phase, self._phase_s = "trainer", self._unbooked_s(self._accounts)
        elif self._sampler is not None and self._sampler.target != threading.get_ident():
            self.stop()
        if self._sampler is None:
            self._sampler = Sampler(self._ticker(), fail)
            self._sampler.start()

    def stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
            self._sampler = None

    def result(self) -> Startup:
        """As of now."""
        accounts = self._settled()
        names = [name for name in PHASES if name in accounts]
        seconds = {name: accounts[name].used.wall_s for name in names}
        details = {name: Phase(*accounts[name].used[1:], accounts[name].costs.sites(_SITES_A_PHASE)) for name in names}
        return Startup(sum(seconds.values()), seconds, details)

    def _ticker(self) -> Callable[[], float]:
        describe, helpers = Known(phases.describe), Helpers(threading.get_ident())

        def tick() -> float:
            assert self._sampler is not None
            meter, stack = self._sampler.meter, stack_of(self._sampler.target)
            meter.read()
            if stack:
                phase, own = describe(stack)
                doing, helper = helpers.behind(own)
                if self.loading_is_script and phase in ("worker_start", "first_batch"):
                    phase = "script"
                self._sampler.sharpen(own.stage != "import" and not own.parked)
                if phase != self._phase:
                    now = Usage.now()
                    self._add(self._accounts, self._phase, now, self._phase_s)
                    self._since, self._phase, self._phase_s = now, phase, 0.0
                self._phase_s += meter.elapsed_s
                self._accounts.setdefault(phase, _Account()).costs.book(doing, meter.cost(helper))
            return min(_SHORTEST_S + _GROWTH * self._phase_s, _LONGEST_S)

        return tick

    def _settled(self) -> dict[str, _Account]:
        accounts = {name: _Account(each.used, Costs(each.costs.copy())) for name, each in self._accounts.copy().items()}
        self._add(accounts, self._phase, Usage.now(), self._unbooked_s(accounts))
        return accounts

    def _unbooked_s(self, accounts: dict[str, _Account]) -> float:
        return max(time.time() - self._began - sum(account.used.wall_s for account in accounts.values()), 0.0)

    def _add(self, accounts: dict[str, _Account], phase: str, until: Usage, wall_s: float) -> None:
        account = accounts.setdefault(phase, _Account())
        account.used = Usage(
            account.used.wall_s + wall_s,
            account.used.cpu_s + max(until.cpu_s - self._since.cpu_s, 0.0),
            account.used.read_bytes + max(until.read_bytes - self._since.read_bytes, 0),
        )


class _Process:
    """The start of the process belongs to its first run alone."""

    def __init__(self) -> None:
        self.watch: StartupWatch | None = None
        self.imported: Usage | None = None
        self.has_trainer = False
        self.on_claim: Callable[[], None] = lambda: None
        self._claimed = False
        self._pid, self._origin = os.getpid(), Usage.before_python()

    def watch_from_the_start(self, fail: Callable[[Exception], None]) -> None:
        self.watch = StartupWatch(self._origin)
        self.watch.book("imports", Usage.now())
        self.watch.resume(fail)

    def claim(self, inherited: StartupWatch | None) -> StartupWatch:
        self.on_claim()
        watch, self.watch = self.watch or inherited, None
        first, self._claimed = not self._claimed, True
        if self._pid != os.getpid():  # A forked child's clocks start at the fork, and it has imported nothing.
            self._pid, self._origin, self.imported = os.getpid(), Usage(), None
        if watch is None:
            watch = StartupWatch(self._origin if first else Usage.now())
            if first:
                watch.book("imports", self.imported or self._origin)
                watch.book("script", Usage.now())
        return watch


def _age_s() -> float:
    with contextlib.suppress(AttributeError, OSError, ValueError, IndexError):
        # psutil's figure can be a second out, since it goes through the boot time in whole seconds.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()[19])
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)
    return max(time.time() - psutil.Process().create_time(), 0.0)


process = _Process()
