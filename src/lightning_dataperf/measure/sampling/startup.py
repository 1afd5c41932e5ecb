"""Timing start-up: from the start of Python to the first step, by phase."""

import contextlib
import logging
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lightning_dataperf.compat import lightning
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import PHASES, Phase, Startup
from lightning_dataperf.measure.sampling import activity, source
from lightning_dataperf.measure.sampling.activity import Activity, HelperThreads, StackMemo
from lightning_dataperf.measure.sampling.sampler import SamplerThread, can_sample
from lightning_dataperf.measure.sampling.source import Frame
from lightning_dataperf.measure.sampling.thread_clock import ThreadClock
from lightning_dataperf.measure.sampling.totals import Costs

_SITES_A_PHASE = 8
_SHORTEST_S, _LONGEST_S, _GROWTH = 0.004, 0.05, 0.005
_DATASET_NAME = re.compile(r"data_?(set|module)|load_data", re.IGNORECASE)
_LOADER_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")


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


class StartupTimer:
    """Splits start-up into phases, by sampling the thread that calls `resume`. A rank's copy continues it."""

    def __init__(self, since: ProcessUsage) -> None:
        self._used: dict[str, ProcessUsage] = {}
        self._costs: dict[str, Costs] = defaultdict(Costs)
        self._since, self._phase, self._phase_s = since, "trainer", 0.0
        self._pid = os.getpid()
        self._began = time.time() - (_age_s() - since.wall_s)
        self._sampler: SamplerThread | None = None
        self.loading_is_script = False
        """Set once a plain loop has begun: if a Trainer follows, that loading counts as the phase "script"."""

    def __getstate__(self) -> dict[str, Any]:
        costs = defaultdict(Costs, {name: Costs(each.copy()) for name, each in self._costs.copy().items()})
        return {**vars(self), "_sampler": None, "_used": self._used_so_far(), "_costs": costs, "_pid": 0}

    def add_unsampled(self, phase: str, until: ProcessUsage) -> None:
        """Time that passed before sampling could begin."""
        self._add(self._used, phase, until, max(until.wall_s - self._since.wall_s, 0.0))
        self._since = until

    def resume(self, fail: Callable[[Exception], None], sample_stacks: bool = True) -> None:
        """With no stacks to tell the phases apart, the rest of start-up counts as "trainer"."""
        self.loading_is_script = False
        if self._pid != os.getpid():  # A rank that was spawned or forked. What has happened since is its launch.
            if self._pid:
                self._add(self._used, self._phase, self._since, self._phase_s)
            self._pid, self._sampler, self._since = os.getpid(), None, ProcessUsage()
            self._phase, self._phase_s = "trainer", self._uncounted_s(self._used)
        elif self._sampler is not None and self._sampler.target != threading.get_ident():
            self.stop()
        if not (sample_stacks and can_sample()):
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
        """The phases so far."""
        so_far = self._used_so_far()
        used = {name: so_far[name] for name in PHASES if name in so_far}
        seconds = {name: each.wall_s for name, each in used.items()}
        details = {name: Phase(*each[1:], self._costs[name].sites(_SITES_A_PHASE)) for name, each in used.items()}
        return Startup(sum(seconds.values()), seconds, details)

    def _ticker(self) -> Callable[[], float]:
        phase_of = StackMemo(lambda whole: phase_and_activity(source.visible(whole)))
        helpers = HelperThreads(threading.get_ident())

        def tick() -> float:
            assert self._sampler is not None
            clock, stack = self._sampler.clock, source.positions(self._sampler.target)
            clock.read()
            if stack:
                phase, own = phase_of(stack)
                doing, helper = helpers.working_for(own)
                if own.builder and (decoder := doing.location.decoder):  # A library's preload.
                    location = source.Location(own.builder, decoder, own.location.where, decoder, installed=True)
                    doing = doing._replace(location=location)
                if self.loading_is_script and phase in ("worker_start", "first_batch"):
                    phase = "script"
                self._sampler.set_fast_switching(own.stage != "import" and not own.parked)
                self._enter(phase)
                self._phase_s += clock.elapsed_s
                self._costs[phase].charge(doing, clock.cost(helper))
            return min(_SHORTEST_S + _GROWTH * self._phase_s, _LONGEST_S)

        return tick

    def _enter(self, phase: str) -> None:
        if phase != self._phase:
            now = ProcessUsage.now()
            self._add(self._used, self._phase, now, self._phase_s)
            self._since, self._phase, self._phase_s = now, phase, 0.0

    def _used_so_far(self) -> dict[str, ProcessUsage]:
        used = self._used.copy()
        self._add(used, self._phase, ProcessUsage.now(), self._uncounted_s(used))
        return used

    def _uncounted_s(self, used: dict[str, ProcessUsage]) -> float:
        return max(time.time() - self._began - sum(each.wall_s for each in used.values()), 0.0)

    def _add(self, used: dict[str, ProcessUsage], phase: str, until: ProcessUsage, wall_s: float) -> None:
        old = used.get(phase, ProcessUsage())
        cpu_s, read_bytes = max(until.cpu_s - self._since.cpu_s, 0.0), max(until.read_bytes - self._since.read_bytes, 0)
        used[phase] = ProcessUsage(old.wall_s + wall_s, old.cpu_s + cpu_s, old.read_bytes + read_bytes)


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


def phase_and_activity(stack: list[Frame]) -> tuple[str, Activity]:
    """The phase, and what is being done in it. A library's import has the stage "import"."""
    phase, inside = _phase(stack)
    below = stack[inside:]
    if phase in ("worker_start", "first_batch"):
        return phase, activity.loading(below)
    if below and (own := labels.stage_of(below[-1].code)) in labels.OWN_WORK:
        return phase, Activity(str(own))
    location = source.locate(below)
    innermost = max((number for number, frame in enumerate(below) if frame.is_users), default=0)
    if any(frame.imports for frame in below[innermost:]):
        location = location if below[innermost].is_users else source.Location(call=location.call)
        return "imports" if phase in ("script", "trainer", "dataset") else phase, Activity("import", location)
    if phase == "script":
        imports = any(frame.imports for frame in stack)
        phase = "dataset" if any(map(_builds_dataset, stack)) else "imports" if imports else phase
    builder = next((source.where(each) for each in below[:innermost:-1] if _builds_dataset(each)), None)
    if builder is None and below and below[-1].is_ours and not location.where:
        return phase, Activity("dataperf")
    return phase, Activity(activity.dataset_stage(below, location), location, activity.is_parked(stack), builder)


def _phase(stack: list[Frame]) -> tuple[str, int]:
    """The phase, and how many outer frames come before that phase's own."""
    phase, inside = "script", 0
    for number, frame in enumerate(stack):
        if frame.package in lightning.PACKAGES:
            if named := lightning.STARTUP_PHASES.get(frame.function):
                return named, number + 1
            if frame.function == lightning.RUN_FUNCTION:
                phase, inside = "trainer", number + 1
        if frame.code in labels.plain_loop and phase == "script":
            phase, inside = "first_batch", number + 1
    waits_for_ranks = any(frame.function == "barrier" for frame in stack[inside:])
    if phase != "script" and not waits_for_ranks and any(map(_loads, stack[inside:])):
        return "worker_start" if activity.loading(stack[inside:]).stage == "start" else "first_batch", inside
    return phase, inside


def _loads(frame: Frame) -> bool:
    if frame.package in lightning.PACKAGES:
        return frame.function in lightning.LOADING_STAGES
    return frame.module.startswith(_LOADER_MODULES) or labels.stage_of(frame.code) not in (None, "idle", "cache")


def _builds_dataset(frame: Frame) -> bool:
    if frame.package == "datasets" or _DATASET_NAME.search(getattr(frame.code, "co_qualname", frame.function)):
        return not frame.in_framework
    if frame.function != "__init__":
        return False
    for kind in list(frame.scope.values()):
        if issubclass(type(kind), type) and getattr(vars(kind).get("__init__"), "__code__", None) is frame.code:
            names = [base.__name__ for base in kind.__mro__]
            if any(map(_DATASET_NAME.search, names)) or ("Module" not in names and hasattr(kind, "__getitem__")):
                return True
    return False
