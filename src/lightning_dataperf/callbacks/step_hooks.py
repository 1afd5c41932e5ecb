"""Driving a step clock from inside Lightning's loops."""

from collections.abc import Callable
from typing import Any

from lightning_dataperf.core import lightning
from lightning_dataperf.core.batch import batch_size
from lightning_dataperf.core.patches import Patches
from lightning_dataperf.timing.clock import StepClock


class StepHooks:
    """The wrappers for one loop. Only what runs through `_ours` is guarded, so the user's exceptions pass."""

    def __init__(self, name: str, trainer: Any, clock: StepClock, fail: Callable[[Exception], None]) -> None:
        self.name, self.clock = name, clock
        self._starts_epoch = True
        self._trainer, self._fail = trainer, fail
        self._fetches_in_step = lightning.step_fetches_for_itself(trainer, name)
        self._samples = 0
        self._in_step, self._arrived_already = False, False

    def attach(self, patches: Patches, loop: Any) -> None:
        points = {"start": self._start, "before_fetch": self._before_fetch, "after_fetch": self._after_fetch}
        lightning.wrap_timing_points(patches, self.name, loop, step=self._step, **points)
        patches.wrap(self._trainer.strategy, "batch_to_device", self._to_device)

    def _ours(self, action: Callable[..., None], *args: Any) -> None:
        try:
            if not self._trainer.sanity_checking:
                action(*args)
        except Exception as error:
            self._fail(error)

    def _start(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._starts_epoch = True
        self._ours(self.clock.abandon_step)
        self._ours(self.clock.begin_wait)
        try:
            return inner(*args, **kwargs)
        finally:
            self._ours(self.clock.end_wait)

    def _before_fetch(self, inner: Callable[[], None]) -> None:
        inner()
        self._ours(self._begin_fetch)

    def _begin_fetch(self) -> None:
        if not self.clock.waiting:  # Else Lightning is fetching ahead as the epoch starts.
            self.clock.begin_step()
        self.clock.begin_wait()

    def _after_fetch(self, inner: Callable[[], None]) -> None:
        self._ours(self.clock.end_wait)
        inner()

    def _to_device(self, inner: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._in_step:
            return inner(batch, *args, **kwargs)
        if self._fetches_in_step:
            self._ours(self.clock.begin_wait)
            try:
                moved = inner(batch, *args, **kwargs)
            finally:
                self._ours(self.clock.end_wait)
        else:
            moved = inner(batch, *args, **kwargs)
        self._ours(self._arrived, moved)
        return moved

    def _arrived(self, batch: Any) -> None:
        if not (self._arrived_already or self._fetches_in_step):
            self.clock.extend_wait()  # Over the transfer hooks and the copy.
            self._samples, self._arrived_already = batch_size(batch), True

    def _step(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ours(self.clock.begin_step)
        self._samples, self._arrived_already, self._in_step = 0, False, True
        try:
            result = inner(*args, **kwargs)
        except BaseException:
            self._ours(self.clock.abandon_step)
            raise
        finally:
            self._in_step = False
        self._ours(self._end_step)
        return result

    def _end_step(self) -> None:
        if not (self._arrived_already or self._fetches_in_step):  # On resuming, Lightning can advance with no batch.
            self.clock.abandon_step()
            return
        if self._fetches_in_step:
            self._samples = batch_size(lightning.last_fetched(self._trainer, self.name))
        note, self._starts_epoch = (self._samples, self._starts_epoch, lightning.logger_step(self._trainer)), False
        self.clock.end_step(note)
