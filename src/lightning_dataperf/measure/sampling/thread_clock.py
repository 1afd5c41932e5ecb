"""Whether a thread of this process is computing, blocked, or waiting for a core."""

import os
import threading
import time

from lightning_dataperf.measure.load_cost import LoadCost

_CARRY_S = 0.05
_BUSY_SHARE = 0.9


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
        self._process_busy = False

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

    def cost(self, helper: int | None = None) -> LoadCost:
        """The time to charge to this stack. `helper` is the native ID of a thread that the target is waiting for."""
        # A library that blocks with the GIL held is never seen asleep, so time past `_CARRY_S` is charged anyway.
        carried = (0.0, _CARRY_S, 0.0) if self.running else (_CARRY_S, 0.0, _CARRY_S)
        charged = [max(due - kept, 0.0) for due, kept in zip(self._uncharged, carried, strict=True)]
        cpu_s, blocked_s, queued_s = charged
        self._uncharged = [due - seconds for due, seconds in zip(self._uncharged, charged, strict=True)]
        if not self.running and ((helper and is_running(helper)) or self._others_compute(helper or self._native_id)):
            return LoadCost(cpu_s + blocked_s, 0.0, queued_s)
        return LoadCost(cpu_s, blocked_s, queued_s)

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

    def _others_compute(self, native_id: int) -> bool:
        """Asleep on a lock while the process is busy: it is waiting for the GIL, or for a native thread pool."""
        return self._process_busy and b"futex" in _read_once(native_id, "wchan")


def is_running(native_id: int) -> bool:
    return bool(_parse_state(_read_once(native_id, "stat")))


def _parse_state(stat: bytes) -> bool | None:
    return stat.rpartition(b") ")[2][:1] == b"R" if stat else None


def _open(native_id: int, name: str) -> int | None:
    try:
        return os.open(f"/proc/self/task/{native_id}/{name}", os.O_RDONLY)
    except OSError:
        return None


def _read(descriptor: int | None) -> bytes:
    try:
        text = b"" if descriptor is None else os.pread(descriptor, 64, 0)
    except OSError:
        return b""
    ThreadClock.bytes_read += len(text)
    return text


def _read_once(native_id: int, name: str) -> bytes:
    descriptor = _open(native_id, name)
    try:
        return _read(descriptor)
    finally:
        if descriptor is not None:
            os.close(descriptor)
