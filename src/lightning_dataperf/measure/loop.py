"""Timing a plain loop from inside its iterator: a step lasts from one request for a batch to the next."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning_dataperf.compat.cuda import Cuda
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.util.batch import batch_size


def step_clock(stats: LoopStats, device: Cuda | None) -> StepClock:
    """Its notes are each step's samples, and whether that step starts an epoch."""
    return StepClock(lambda data_s, step_s, note: stats.add(data_s, step_s, *note), device)


class LoopTimer:
    def __init__(self) -> None:
        self.clock = "host"
        self._stats = LoopStats()
        self._clock = step_clock(self._stats, None)
        self._open_step: tuple[int, bool] | None = None

    def time(self, begin: Callable[[], Iterator[Any]], length: Callable[[], int], device: Cuda | None) -> Iterator[Any]:
        self.end_step()
        if device is not None and self.clock == "host":
            self.clock, self._clock = "cuda", step_clock(self._stats, device)
        self._clock.begin_wait()
        try:
            return TimedPass(self, begin(), length)
        finally:
            self._clock.end_wait()

    def fetch(self, batches: Iterator[Any], starts_epoch: bool) -> Any:
        self.end_step()
        self._clock.begin_fetch()
        try:
            batch = next(batches)
        except BaseException:
            self._clock.end_wait()
            self._clock.abandon_step()
            raise
        self._clock.end_wait()
        self._open_step = (batch_size(batch), starts_epoch)
        return batch

    def end_step(self) -> None:
        if self._open_step is not None:
            note, self._open_step = self._open_step, None
            self._clock.end_step(note)

    def report(self) -> LoopReport:
        """Of the steps that have ended. Within a step it does not wait for the device, which would change that step."""
        if self._open_step is None:
            self._clock.flush()
        return self._stats.report()


class TimedPass(Iterator[Any]):
    def __init__(self, timer: LoopTimer, batches: Iterator[Any], length: Callable[[], int]) -> None:
        self._timer, self._batches, self._length = timer, batches, length
        self._started = False

    def __next__(self) -> Any:
        starts, self._started = not self._started, True
        return self._timer.fetch(self._batches, starts)

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        self._timer.end_step()  # The loop was left early, and its last step ends here.
