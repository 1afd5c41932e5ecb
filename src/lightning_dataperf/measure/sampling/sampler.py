"""The thread that samples stacks, and its sampling interval."""

import itertools
import os
import sys
import threading
from collections.abc import Callable

from lightning_dataperf.measure.sampling.thread_clock import ThreadClock

DENSE_S, SPARSE_S = 0.002, 0.04
_TICKS_PER_INCREASE, _ROUTINE_WEIGHT = 100, 8
_GOLDEN_RATIO = 0.6180339887
_FAST_SWITCH_S = 0.0001
TICKS_UNTIL_SPARSE = round(_TICKS_PER_INCREASE * SPARSE_S / DENSE_S)
THREAD_NAME = "dataperf-sampler"


def interval_s(ticks: int, routine: int = 0) -> float:
    """Dense at first, so that a few batches are enough. Then sparse, which still catches a rare stall.

    Dense stacks cost a busy loader several percent. So the gaps grow sooner for each of the `ticks` that was `routine`:
    it found a wait for workers, or a worker that has met no sample much slower than the rest.
    """
    return min(DENSE_S * (1 + (ticks + _ROUTINE_WEIGHT * routine) / _TICKS_PER_INCREASE), SPARSE_S)


def can_sample() -> bool:
    """With no GIL, reading another thread's frames can crash Python."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


class SamplerThread:
    """Samples the thread that makes it. `tick` takes one stack, and returns the seconds until the next."""

    def __init__(self, tick: Callable[[], float], fail: Callable[[Exception], None]) -> None:
        self.clock = ThreadClock()
        self.target = threading.get_ident()
        self.planned_s = DENSE_S
        self._tick, self._fail, self._pid = tick, fail, os.getpid()
        self._stop = threading.Lock()
        self._stop.acquire()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        if self._pid == os.getpid() and self._thread.is_alive():
            self._stop.release()
            self._thread.join()

    def set_fast_switching(self, wanted: bool) -> None:
        """By default we get the GIL after 5 ms or at the next I/O, which would blame the I/O for Python code's time."""
        _switch_interval.set(self, wanted)

    def _run(self) -> None:
        try:
            for number in itertools.count():
                if self._stop.acquire(timeout=self.planned_s):
                    return
                # Uneven gaps, so that sampling does not synchronise with the batches.
                self.planned_s = self._tick() * (0.5 + number * _GOLDEN_RATIO % 1)
        except Exception as error:
            self._fail(error)
        finally:
            self.set_fast_switching(False)
            self.clock.close()


class _SwitchInterval:
    """Python's switch interval, short while any sampler wants that, and otherwise as the user had it."""

    def __init__(self) -> None:
        self._samplers: set[SamplerThread] = set()
        self._users_s = self._ours_s = sys.getswitchinterval()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def set(self, sampler: SamplerThread, wanted: bool) -> None:
        if wanted != (sampler in self._samplers):
            (self._samplers.add if wanted else self._samplers.discard)(sampler)
            self._apply()

    def _reset(self) -> None:
        self._samplers.clear()
        self._apply()

    def _apply(self) -> None:
        if (now_s := sys.getswitchinterval()) != self._ours_s:
            self._users_s = now_s
        # Python keeps whole microseconds, rounded down.
        sys.setswitchinterval((min(_FAST_SWITCH_S, self._users_s) if self._samplers else self._users_s) + 1e-7)
        self._ours_s = sys.getswitchinterval()


_switch_interval = _SwitchInterval()
