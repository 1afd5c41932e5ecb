"""The step clock: how long each step took, and how much of that was a wait for data."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_dataperf.compat.cuda import Cuda

_MAX_UNREAD_STEPS = 1024

OnStep = Callable[[float, float, Any], None]
"""Takes data time, step time, and the note given to `end_step`."""


class StepClock:
    """Adds up a loop's waits and steps.

    With a device, time is read from events in its queue. Python runs ahead of the device, so a wait on the host
    costs nothing while earlier work still runs; between two events it shows only if the device stood idle. Events are
    read once the device has passed them, a few steps late, so nothing here makes the host wait.
    """

    def __init__(self, on_step: OnStep, device: Cuda | None = None) -> None:
        self._on_step = on_step
        self._device = device
        self._mark: Callable[[], Any] = device.mark if device else time.perf_counter
        self._wait_began: Any = None
        self._step_began: Any = None
        self._waits: list[tuple[Any, Any]] = []
        self._waits_before_step = 0
        self._unread: deque[tuple[list[tuple[Any, Any]], int, Any, Any, Any]] = deque()

    @property
    def waiting(self) -> bool:
        return self._wait_began is not None

    @property
    def stepping(self) -> bool:
        return self._step_began is not None

    @property
    def starting_epoch(self) -> bool:
        """Whether this is an epoch's first step, which alone has a wait before it begins."""
        return self._step_began is None or self._waits_before_step > 0

    def begin_step(self) -> None:
        """Has no effect inside a step. Waits that came before it, as an epoch started, are added to the step."""
        if self._step_began is None:
            self._step_began, self._waits_before_step = self._mark(), len(self._waits)

    def begin_wait(self) -> None:
        """Has no effect inside a wait."""
        if self._wait_began is None:
            self._wait_began = self._mark()

    def begin_fetch(self) -> None:
        self.begin_step()
        self.begin_wait()

    def end_wait(self) -> None:
        if self._wait_began is not None:
            self._waits.append((self._wait_began, self._mark()))
            self._wait_began = None

    def end_step(self, note: Any) -> None:
        waits, before, began, ended = self._waits, self._waits_before_step, self._step_began, self._mark()
        self._waits, self._step_began, self._wait_began = [], None, None
        if self._device is None and len(waits) == 1 and not before:  # The fast path, for nearly every step.
            self._on_step(waits[0][1] - waits[0][0], ended - began, note)
        else:
            self._unread.append((waits, before, began, ended, note))
            self._read(keep=_MAX_UNREAD_STEPS)

    def abandon_step(self) -> None:
        """Drop the open step, as when the loader ran out. Its finished waits count toward the next step."""
        self._step_began = self._wait_began = None

    def flush(self) -> None:
        """Report every finished step, waiting for the device if need be."""
        self._read(keep=0)

    def close(self) -> None:
        """Free the device's events now. Left in garbage, they would crash a forked worker that collects it."""
        self.abandon_step()
        self._waits = []
        self._unread.clear()

    def _read(self, keep: int) -> None:
        while self._unread:
            waits, before, began, ended, note = self._unread[0]
            if self._device and not ended.query():
                if len(self._unread) <= keep:
                    return
                ended.synchronize()
            self._unread.popleft()
            spans = [self._between(*wait) for wait in waits]
            self._on_step(sum(spans), sum(spans[:before]) + self._between(began, ended), note)

    def _between(self, start: Any, end: Any) -> float:
        return float(max(start.elapsed_time(end) / 1e3, 0.0) if self._device else end - start)
