"""Whether a thread of this process is computing, blocked, or waiting for a core.

A thread that sleeps until other threads or child processes have computed for it counts as computing.
"""

import os
import re
import threading
import time
from typing import NamedTuple

from lightning_dataperf.measure.load_cost import LoadCost

_CARRY_S = 0.05
_BUSY_SHARE = 0.9
_FOR_A_CHILD = re.compile(rb"pipe|do_wait|poll|select|clone|vfork|futex")
"""The kernel's functions in which a thread may be waiting for a child process."""


class Waiter(NamedTuple):
    """The thread whose state counts for a stack."""

    helper: int | None = None
    """The native ID of a Python thread that the sampled one waits for."""
    loads: bool = False
    """Whether it is in the dataset or `collate_fn`. Only then are native threads and children looked at."""


class ThreadClock:
    """A thread's time computing, blocked and queued. It is made in that thread, and read from another.

    A sampler gets a core most easily when its target sleeps, so counting samples would overstate blocking. Instead the
    kernel's clocks give the time in each state, and each clock's time goes to the next stack seen in that state.
    """

    bytes_read = 0
    """What all instances have read from /proc, which start-up subtracts from the process's reads."""

    def __init__(self) -> None:
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clock else None
        self._native_id = threading.get_native_id()
        self._stat, self._schedstat = (_open(self._native_id, name) for name in ("stat", "schedstat"))
        self._last = self._clocks()
        self._uncharged = [0.0, 0.0, 0.0]
        self.elapsed_s = self.process_s = 0.0
        """The wall time and the whole process's CPU time between the last two readings."""
        self.running = True
        self.parallel_cpu_s = 0.0
        """The CPU time of threads and children that was not charged, since several computed at once."""
        self._process_busy = False
        self._earlier_children = set(_children(self._native_id))
        """These are not the loader's. They may be other ranks."""

    def read(self) -> None:
        """Call this straight after taking the stack."""
        # Reading gives up the GIL, which wakes a thread that was only waiting for us. So it shows as running.
        state = _parse_state(_read(self._stat))
        now = self._clocks()
        self.elapsed_s, cpu_s, queued_s, self.process_s = (new - old for new, old in zip(now, self._last, strict=True))
        self._last = now
        self._process_busy = self.process_s - cpu_s > _BUSY_SHARE * self.elapsed_s
        self.running = cpu_s > self.elapsed_s / 2 if state is None else state
        for number, seconds in enumerate((cpu_s, self.elapsed_s - cpu_s - queued_s, queued_s)):
            self._uncharged[number] += seconds

    def cost(self, waiter: Waiter | None = None) -> LoadCost:
        """The time to charge to this stack."""
        # A library that blocks with the GIL held is never seen asleep, so time past `_CARRY_S` is charged anyway.
        carried = (0.0, _CARRY_S, 0.0) if self.running else (_CARRY_S, 0.0, _CARRY_S)
        charged = [max(due - kept, 0.0) for due, kept in zip(self._uncharged, carried, strict=True)]
        cpu_s, blocked_s, queued_s = charged
        self._uncharged = [due - seconds for due, seconds in zip(self._uncharged, charged, strict=True)]
        if self.running or waiter is None or not (cores := self._cores_working_for(waiter)):
            return LoadCost(cpu_s, blocked_s, queued_s)
        self.parallel_cpu_s += blocked_s * max(cores - 1, 0.0)
        return LoadCost(cpu_s + blocked_s * min(cores, 1.0), 0.0, queued_s + blocked_s * max(1 - cores, 0.0))

    def cpu_s(self) -> float:
        return time.process_time() if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)

    def close(self) -> None:
        descriptors, self._stat, self._schedstat = (self._stat, self._schedstat), None, None
        for descriptor in descriptors:
            if descriptor is not None:
                os.close(descriptor)

    def _clocks(self) -> tuple[float, float, float, float]:
        words = _read(self._schedstat).split()
        return time.perf_counter(), self.cpu_s(), int(words[1]) / 1e9 if words else 0.0, time.process_time()

    def _cores_working_for(self, waiter: Waiter) -> float:
        """How many cores the threads and children get that a sleeping thread waits for. 0 if none is ready to run."""
        if waiter.helper and (share := _core_share(waiter.helper)):
            return share
        thread = waiter.helper or self._native_id
        place, others = _read_once(thread, "wchan"), []
        if waiter.loads and b"futex" in place:
            pythons = {each.native_id for each in threading.enumerate()}
            others = [each for each in _threads(os.getpid()) if each not in pythons]
        if waiter.loads and _FOR_A_CHILD.search(place):
            # A pool's processes are children of the thread that submits, and another thread waits for them.
            started = (child for each in {thread, self._native_id} for child in _children(each))
            children = [each for each in started if each not in self._earlier_children]
            for child in children:
                children += _children(child)
                others += _threads(child)
        # On a lock in a busy process, with no native thread to show for it, it waits for the GIL.
        return sum(map(_core_share, others)) or float(self._process_busy and b"futex" in place)


def is_running(native_id: int) -> bool:
    return bool(_parse_state(_read_once(native_id, "stat")))


def _core_share(native_id: int) -> float:
    """For a thread that is ready to run: the share of such time in which it has had a core. Otherwise 0."""
    if not is_running(native_id):
        return 0.0
    ran, queued = map(int, _read_once(native_id, "schedstat").split()[:2] or (0, 0))
    return ran / (ran + queued) if ran else 1.0


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _children(native_id: int) -> list[int]:
    return list(map(int, _read_once(native_id, "children", 4096).split()))


def _parse_state(stat: bytes) -> bool | None:
    return stat.rpartition(b") ")[2][:1] == b"R" if stat else None


def _open(native_id: int, name: str) -> int | None:
    try:
        return os.open(f"/proc/{native_id}/task/{native_id}/{name}", os.O_RDONLY)
    except OSError:
        return None


def _read(descriptor: int | None, most: int = 64) -> bytes:
    try:
        text = b"" if descriptor is None else os.pread(descriptor, most, 0)
    except OSError:
        return b""
    ThreadClock.bytes_read += len(text)
    return text


def _read_once(native_id: int, name: str, most: int = 64) -> bytes:
    descriptor = _open(native_id, name)
    try:
        return _read(descriptor, most)
    finally:
        if descriptor is not None:
            os.close(descriptor)
