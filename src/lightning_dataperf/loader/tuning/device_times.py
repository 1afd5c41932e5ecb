"""The step and the wait as the device saw them.

The host only queues a step, so its own time for one can be a tenth of the true time, and would call for ten times the
workers. Its wait, in turn, costs nothing while the device still has work.
"""

import statistics

from lightning_dataperf.compat.cuda import Cuda
from lightning_dataperf.loader.tuning.model import Observation, Setting
from lightning_dataperf.measure.clock import StepClock


class DeviceTimes:
    """For one pass. To its clock, a step runs from one delivery to the next, and so ends with its wait."""

    def __init__(self, device: Cuda) -> None:
        finished = self._finished = list[tuple[float, float, Setting]]()
        self._clock = StepClock(lambda *step: finished.append(step), device)

    def begin_fetch(self) -> None:
        if self._clock.stepping:
            self._clock.begin_wait()

    def end_fetch(self, seen: Observation, setting: Setting) -> Observation:
        """`seen`, with the times of the steps under `setting` that the device has finished since the last call."""
        if self._clock.waiting and seen.step_s is not None:
            self._clock.end_wait()
            self._clock.end_step(setting)
        self._clock.abandon_step()
        self._clock.begin_step()
        steps = [(wait_s, whole_s - wait_s) for wait_s, whole_s, under in self._finished if under == setting]
        self._finished.clear()
        if not steps:
            return seen._replace(step_s=None)
        wait_s, step_s = map(statistics.fmean, zip(*steps, strict=True))
        return seen._replace(step_s=step_s, wait_s=wait_s)
