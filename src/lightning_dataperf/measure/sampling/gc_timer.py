"""Timing the garbage collector's pauses, which no stack shows: they look like a slow line."""

import gc
import operator
import time
from collections import deque
from functools import partial

_LONG_S = 0.002
"""Shorter pauses are collections of young objects, which are part of any Python code's cost."""
_MAX_UNREAD = 4096


class GcTimer:
    """Notes when each collection in this process starts and stops, until it is closed."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_MAX_UNREAD)
        """Starts are negative."""
        self._started: float | None = None
        now = iter(time.perf_counter, None)
        # Python ignores what a collector's callback raises, so one written in Python would swallow a Ctrl-C. This one
        # is all C: `callback(phase, info)` reads the property of that name, which appends the time.
        clocks = {"start": map(operator.neg, now), "stop": now}
        phases = {phase: property(partial(next, map(self._times.append, clock))) for phase, clock in clocks.items()}
        self._callback = partial(getattr, type("Phases", (), phases)())
        gc.callbacks.append(self._callback)

    def paused_s(self) -> float:
        """The time in long pauses that have ended since the last call."""
        total_s = 0.0
        while self._times:
            if (moment := self._times.popleft()) < 0:
                self._started = -moment
            elif self._started is not None:
                pause_s, self._started = moment - self._started, None
                total_s += pause_s if pause_s >= _LONG_S else 0.0
        return total_s

    def close(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
