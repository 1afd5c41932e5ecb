"""The thread that takes the samples."""

import itertools
import os
import sys
import threading
from collections.abc import Callable

from lightning_dataperf.measure.sampling.meter import Meter

DENSE_S, SPARSE_S = 0.002, 0.04
_TICKS_A_STEP = 100
_GOLDEN = 0.6180339887
_SHARP_SWITCH_S = 0.0001
SETTLED_TICKS = round(_TICKS_A_STEP * SPARSE_S / DENSE_S)
THREAD_NAME = "dataperf-sampler"


def interval_s(ticks: int) -> float:
    """Dense at first, so that a few batches are enough. Then sparse, which still catches a rare stall."""
    return min(DENSE_S * (1 + ticks / _TICKS_A_STEP), SPARSE_S)


class Sampler:
    """Watches the thread that makes it. `tick` looks once, and returns how long to wait before the next look."""

    def __init__(self, tick: Callable[[], float], fail: Callable[[Exception], None]) -> None:
        self.meter = Meter()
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

    def sharpen(self, wanted: bool) -> None:
        """Python hands us the GIL after 5 ms, or at the next I/O. That would pin plain Python code on the I/O."""
        _switching.set(self, wanted)

    def _run(self) -> None:
        try:
            for number in itertools.count():
                if self._stop.acquire(timeout=self.planned_s):
                    return
                # Uneven gaps, so that the samples do not fall in step with the batches.
                self.planned_s = self._tick() * (0.5 + number * _GOLDEN % 1)
        except Exception as error:
            self._fail(error)
        finally:
            self.sharpen(False)
            self.meter.close()


class _Switching:
    """Python's switch interval, short while any sampler wants that, and otherwise as the user had it."""

    def __init__(self) -> None:
        self._wanting: set[Sampler] = set()
        self._users_s = self._ours_s = sys.getswitchinterval()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def set(self, sampler: Sampler, wanted: bool) -> None:
        if wanted != (sampler in self._wanting):
            (self._wanting.add if wanted else self._wanting.discard)(sampler)
            self._apply()

    def _forget(self) -> None:
        self._wanting.clear()
        self._apply()

    def _apply(self) -> None:
        if (now_s := sys.getswitchinterval()) != self._ours_s:
            self._users_s = now_s
        # Python keeps whole microseconds, rounded down.
        sys.setswitchinterval((min(_SHARP_SWITCH_S, self._users_s) if self._wanting else self._users_s) + 1e-7)
        self._ours_s = sys.getswitchinterval()


_switching = _Switching()
