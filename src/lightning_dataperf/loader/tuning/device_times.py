"""The step and the wait as the device saw them.

The host only queues a step, so its own time for one can be a tenth of the true time, and would call for ten times the
workers. Its wait, in turn, costs nothing while the device still has work.
"""

import statistics
from collections import deque
from typing import NamedTuple

from lightning_dataperf.compat.cuda import Cuda, Event
from lightning_dataperf.loader.tuning.model import Observation, Setting

_MAX_UNREAD = 1024


class _Step(NamedTuple):
    """One step and the wait that follows it."""

    began: Event
    asked: Event
    ended: Event
    setting: Setting


class DeviceTimes:
    """Marks the device's queue around each fetch of one pass, and reads the marks late, so that nothing waits."""

    def __init__(self, device: Cuda) -> None:
        self._device = device
        self._asked: Event | None = None
        self._delivered: Event | None = None
        self._unread: deque[_Step] = deque(maxlen=_MAX_UNREAD)

    def begin_fetch(self) -> None:
        self._asked = self._device.mark()

    def end_fetch(self, seen: Observation, setting: Setting) -> Observation:
        """`seen`, with the times of the steps under `setting` that the device has finished since the last call."""
        began, self._delivered = self._delivered, self._device.mark()
        if began is None or self._asked is None or seen.step_s is None:
            return seen._replace(step_s=None)
        self._unread.append(_Step(began, self._asked, self._delivered, setting))
        finished = []
        while self._unread and self._unread[0].ended.query():
            finished.append(self._unread.popleft())
        if not (steps := [step for step in finished if step.setting == setting]):
            return seen._replace(step_s=None)
        return seen._replace(
            step_s=statistics.fmean(step.began.elapsed_time(step.asked) for step in steps) / 1e3,
            wait_s=statistics.fmean(step.asked.elapsed_time(step.ended) for step in steps) / 1e3,
        )
