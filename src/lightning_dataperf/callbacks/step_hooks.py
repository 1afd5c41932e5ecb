"""Driving a step clock from inside Lightning's loops."""

from collections.abc import Callable
from typing import Any

from lightning_dataperf.compat import lightning
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.process.patches import Patches


class StepHooks:
    """The wrappers that time one of Lightning's loops. Only our own calls are guarded: the user's exceptions pass."""

    def __init__(
        self,
        name: str,
        trainer: Any,
        clock: StepClock,
        fail: Callable[[Exception], None],
        on_first_batch: Callable[[Any], None],
        count: Callable[[Any], int],
    ) -> None:
        """`on_first_batch` gets each epoch's first batch, as it was before its transfer. `count` gives its samples."""
        self._on_first_batch, self._count = on_first_batch, count
        self._name, self._trainer, self._clock, self._fail = name, trainer, clock, fail
        self._logger_step = lightning.logger_step_reader(trainer)
        self._fetches_in_step = lightning.step_fetches_for_itself(trainer, name)
        self._measuring, self._starts_epoch = False, True
        self._starting, self._in_step = False, False
        self._samples: int | None = None

    def attach(self, patches: Patches, loop: Any) -> None:
        lightning.wrap_timing_points(patches, self._name, loop, self._start, self._before_fetch, self._step)
        if self._fetches_in_step:
            lightning.wrap_fetch_end(patches, self._name, loop, self._after_fetch)
        to_device = self._to_device_in_step if self._fetches_in_step else self._to_device
        patches.wrap(self._trainer.strategy, "batch_to_device", to_device)

    def _guarded(self, action: Callable[[], None]) -> None:
        if self._measuring:
            try:
                action()
            except Exception as error:
                self._measuring = False
                self._fail(error)

    def _start(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Making the loaders and their iterators, which is where samplers and workers start."""
        self._measuring, self._starts_epoch = not self._trainer.sanity_checking, True
        self._guarded(self._clock.abandon_step)
        self._guarded(self._clock.begin_wait)
        self._starting = True
        try:
            return inner(*args, **kwargs)
        finally:
            self._starting = False
            self._guarded(self._clock.end_wait)

    def _before_fetch(self, inner: Callable[[], None]) -> None:
        inner()
        if not self._starting:  # Else Lightning is fetching ahead, inside the wait that is already running.
            self._guarded(self._clock.begin_wait if self._in_step else self._clock.begin_fetch)

    def _after_fetch(self, inner: Callable[[], None]) -> None:
        if not self._starting:
            self._guarded(self._clock.end_wait)
        inner()

    def _to_device(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The wait that began with the fetch ends here, after the transfer hooks and the copy."""
        batch = inner(*args, **kwargs)
        if self._measuring and self._in_step and self._samples is None:
            self._guarded(self._clock.end_wait)
            self._samples = self._count(batch)
            if self._starts_epoch and args:
                self._on_first_batch(args[0])
        return batch

    def _to_device_in_step(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A step that fetches for itself may also move its batches itself."""
        if not self._in_step:
            return inner(*args, **kwargs)
        self._guarded(self._clock.begin_wait)
        try:
            return inner(*args, **kwargs)
        finally:
            self._guarded(self._clock.end_wait)

    def _step(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._guarded(self._clock.begin_step)
        self._in_step, self._samples = True, None
        try:
            result = inner(*args, **kwargs)
        except BaseException:
            self._guarded(self._clock.abandon_step)
            raise
        finally:
            self._in_step = False
        self._guarded(self._end_step)
        return result

    def _end_step(self) -> None:
        if self._fetches_in_step:
            self._samples = self._count(lightning.last_fetched(self._trainer, self._name))
        if self._samples is None:  # On resuming, Lightning can advance with no batch.
            self._clock.abandon_step()
        else:
            note, self._starts_epoch = (self._samples, self._starts_epoch, self._logger_step()), False
            self._clock.end_step(note)
