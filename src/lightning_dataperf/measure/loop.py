"""Timing a loop that has no Trainer, for `TunedLoader` and `dataperf run`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_dataperf.compat.cuda import Cuda
from lightning_dataperf.measure.accumulation import Accumulation
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.util.batch import batch_size


class LoopTimer:
    """Times a loop from its loader's side: a step lasts from one request for a batch to the next."""

    def __init__(self, device: Cuda | None = None, sees_optimiser: bool = False) -> None:
        """With `sees_optimiser`, the owner sets `optimised` whenever an optimiser steps."""
        self._steps, self._sees_optimiser = Accumulation(LoopStats()), sees_optimiser
        self.optimised = False
        self.open_step: tuple[int, bool] | None = None
        """The running step's number of samples, and whether it starts an epoch."""
        self._use(device)

    @property
    def stats(self) -> LoopStats:
        return self._steps.stats

    @property
    def steps(self) -> int:
        return self._steps.steps

    def forget(self, keep: int) -> None:
        """Drop the finished steps, except the last `keep` if those are batches of the step that is running."""
        self.step_clock.flush()
        self._steps.restart(keep)

    def flush(self, wait_for_device: bool = True) -> None:
        if wait_for_device:
            self.step_clock.flush()
        self._steps.flush()

    def time(self, begin: Callable[[], Iterator[Any]], length: Callable[[], int], device: Cuda | None) -> Iterator[Any]:
        """One pass over the iterator that `begin` makes."""
        self.end_step()
        self.move_to(device)
        self.step_clock.begin_wait()
        try:
            return TimedPass(self, begin(), length)
        finally:
            self.step_clock.end_wait()

    def move_to(self, device: Cuda | None) -> None:
        """Between two steps. A script may look at its data before it moves its model to a GPU."""
        if device is not None and self.clock == "host":
            self._use(device)

    def begin_step_without_loader(self) -> None:
        self.step_clock.begin_step()
        self.open_step = (0, False)

    def add_batch(self, batch: Any, starts_epoch: bool, count: Callable[[Any], int] = batch_size) -> None:
        """Ends a fetch. A step may take several batches, as from zipped loaders."""
        self.step_clock.end_wait()
        samples, started = self.open_step or (0, False)
        self.open_step = (samples + count(batch), started or starts_epoch)

    def abandon_step(self) -> None:
        """Ends a fetch that gave no batch: the pass is over, or the user's code has raised."""
        self.step_clock.end_wait()
        self.step_clock.abandon_step()
        self.open_step = None

    def end_step(self, owner: "LoopTimer | None" = None) -> None:
        """With `owner`, the step counts as one of that loop."""
        if self.open_step is not None:
            note = ((owner or self)._steps, *self.open_step, self.optimised or not self._sees_optimiser)
            self.open_step, self.optimised = None, False
            self.step_clock.end_step(note)

    def report(self) -> LoopReport:
        """The finished steps. Inside a step it does not wait for the device, which would change that step's time."""
        if self.open_step is None:
            self.flush()
        return self.stats.report()

    def _use(self, device: Cuda | None) -> None:
        self.clock = "cuda" if device else "host"
        self.step_clock = StepClock(lambda data_s, step_s, note: note[0].add(data_s, step_s, *note[1:]), device)


class TimedPass(Iterator[Any]):
    """A loader's iterator that tells a `LoopTimer` of each request."""

    def __init__(self, timer: LoopTimer, batches: Iterator[Any], length: Callable[[], int]) -> None:
        self._timer, self._batches, self._length = timer, batches, length
        self._started = False

    def __next__(self) -> Any:
        starts_epoch, self._started = not self._started, True
        self._timer.end_step()
        self._timer.step_clock.begin_fetch()
        try:
            batch = next(self._batches)
        except BaseException:
            self._timer.abandon_step()
            raise
        self._timer.add_batch(batch, starts_epoch)
        return batch

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._timer.end_step()  # The loop was left early, and its last step ends here.
