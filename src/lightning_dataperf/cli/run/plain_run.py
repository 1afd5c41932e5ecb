"""The report of a script that has no Trainer."""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import SequentialSampler

from lightning_dataperf.cache.decoders import session
from lightning_dataperf.cache.samples.savings import CacheUsage
from lightning_dataperf.cli.run.plain_tuner import PlainTuner
from lightning_dataperf.cli.run.settings import RunSettings
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.fast import session as fast
from lightning_dataperf.measure import subjects
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.loop import LoopTimer
from lightning_dataperf.measure.records import Startup
from lightning_dataperf.measure.sampling.startup import process
from lightning_dataperf.measure.sampling.totals import StackTotals
from lightning_dataperf.process import host
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.report.recording import Recording, RunHistory
from lightning_dataperf.report.render import text
from lightning_dataperf.report.schema import Report

OnResult = Callable[[Any], None]

_PREVIEW_STEPS = 2
"""A pass this short is a preview of the data, not training."""


@dataclass
class _TimedIterator:
    """One iterator of a loader."""

    loop: str
    dataset: int
    """Its `id`."""
    count_samples: Callable[[Any], int]
    shuffles: bool
    has_gradients: bool
    unused: bool = True


class PlainRun:
    """Sorts a script's loaders into "train" and "val", gives each of the two a `LoopTimer`, and saves their report."""

    def __init__(self, options: RunSettings, tuned_classes: list[type], patches: Patches) -> None:
        self._options, self._tuned_classes, self._history = options, tuned_classes, RunHistory()
        self._cuda = cuda_api.in_use()
        self._timers: dict[str, LoopTimer] = {}
        self._clocks: dict[str, StepClock] = {}
        self._loop, self._timer = "train", LoopTimer()
        self._loop_of_dataset: dict[int, str] = {}
        self._passes: weakref.WeakKeyDictionary[Any, _TimedIterator] = weakref.WeakKeyDictionary()
        self._iterators_in_step: dict[int, _TimedIterator] = {}
        self._optimisers_in_step: set[int] = set()
        """In a step that has no loader."""
        self._has_startup = self._has_trained = self._trains_on_loader = self._trains_without_loader = False
        self._train_passes, self._steps_before_pass, self._latest_startup = 0, 0, Startup()
        self._pass_ended_at: float | None = None
        self._rank, world_size = host.rank_and_world_size()
        base = Report(clock="cuda" if self._cuda else "host", rank=self._rank, world_size=world_size, plain_loop=True)
        base = replace(base, by_command=True)
        self._recording = Recording(self._history, self._clocks, lambda: self._loop, base, "plain")
        self._tuner, self._caches = PlainTuner(options.ray_address), CacheUsage()
        self._recording.sample_caches = self._caches.stats
        patches.on_remove(self._tuner.close)
        self._recording.tuners = self._always_tuners = [self._tuner] if options.tune else []
        if self._recording.rank_store is not None and not self._rank:
            self._recording.rank_store.post("path", self._path() or "")

    def begin_pass(self, loader: Any) -> OnResult:
        """Before `iter(loader)`. Returns what to call with the iterator."""
        self._end_step()
        self._note_time_between_passes()
        begun = self._new_pass(loader)
        self._switch_to(begun.loop)
        self._look_for_device()
        self._note_speed_ups()
        self._caches.note_loader(loader)
        (samples := self._history.samples.loops[self._loop]).note_loader(0, loader)
        framework, planned = subjects.calling_trainer(samples.loader.batches)
        self._history.framework = framework or self._history.framework
        if self._loop == "train":
            self._history.planned_steps = planned or self._history.planned_steps
        if issubclass(type(loader), tuple(self._tuned_classes)) and self._loop == "train":
            self._recording.tuners = [loader, *self._always_tuners]
        self._timer.step_clock.begin_wait()
        return partial(self._on_iterator, begun)

    def iterator_maker(self, loader: Any) -> Callable[[Callable[[], Any]], Any] | None:
        """Under `--tune`, within the `iter(loader)` that `begin_pass` was told of."""
        return self._tuner.iterator_maker(loader, self._loop)

    def tunes(self, iterator: Any) -> bool:
        """Whether it is of a loader that `--tune` has attached to."""
        return self._tuner.made(iterator)

    def begin_fetch(self, iterator: Any) -> OnResult | None:
        """Before `next(iterator)`. Returns what to call with the batch, or `None` if this iterator is not timed."""
        if (known := self._passes.get(iterator)) is None:
            return None
        self._note_time_between_passes()
        loop, starts_epoch, known.unused = known.loop, known.unused, False
        # Else it joins the step, as with `zip`.
        if loop != self._loop or id(iterator) in self._iterators_in_step or self._optimisers_in_step:
            self._end_step()
        self._iterators_in_step[id(iterator)] = known
        self._switch_to(loop)
        if starts_epoch:
            self._train_passes += loop == "train"  # An iterator that is never used is no pass.
            self._steps_before_pass = self._timer.steps
        if self._timer.open_step is None:
            self._between_steps()
        self._timer.step_clock.begin_fetch()
        return partial(self._on_batch, known, starts_epoch)

    def on_optimiser_step(self, optimiser: object) -> None:
        passes = self._iterators_in_step.values()
        if self._timer.open_step and any(each.loop == "train" or each.has_gradients for each in passes):
            self._trains_on_loader = True
            for each in passes:  # A later fold that reads in order looked like validation until now.
                each.loop = self._loop_of_dataset[each.dataset] = "train"
        self._timer.optimised = True
        if not self._trains_on_loader:
            self._step_without_loader(id(optimiser))
            self._pass_ended_at = None
        elif self._pass_ended_at is not None:  # It trains on batches that it has kept, as `itertools.cycle` does.
            self._note_time_between_passes()
            self._pass_ended_at = time.perf_counter()
        if not self._has_trained and self._train_passes:
            if self._loop == "train" and passes and self._train_passes > len(passes):
                self._forget_steps(keep=self._timer.steps - self._steps_before_pass)
            self._begin_training()

    def abandon_step(self) -> None:
        self._timer.abandon_step()
        self._iterators_in_step.clear()
        self._optimisers_in_step.clear()
        self._pass_ended_at = time.perf_counter()

    @property
    def has_steps(self) -> bool:
        return any(timer.steps for timer in self._timers.values())

    def discard(self) -> None:
        self._recording.stop()
        for timer in self._timers.values():
            timer.step_clock.close()

    def finish(self, status: str) -> None:
        """A step that is still open has no known end, and is left out."""
        self._recording.stop()
        self._note_speed_ups()
        if not self._has_startup:
            self._note_startup()
        for timer in self._timers.values():
            timer.flush(wait_for_device=status == "finished")
        if status == "finished":
            self._tuner.tuners.conclude()
        report, path = self._save(status)
        if not self._rank:
            print(text.summary(report, path, {}), file=sys.stderr, flush=True)

    def _on_iterator(self, begun: _TimedIterator, iterator: Any) -> None:
        self._timer.step_clock.end_wait()
        self._passes[iterator] = begun

    def _on_batch(self, known: _TimedIterator, starts_epoch: bool, batch: Any) -> None:
        self._timer.add_batch(batch, starts_epoch, known.count_samples)
        if starts_epoch:
            self._history.samples.loops[self._loop].note_batch(batch)
            if not self._has_trained:
                self._note_startup()

    def _step_without_loader(self, optimiser: int) -> None:
        """A step lasts from one step of an optimiser to its next, so a GAN's two optimisers make one."""
        if not self._optimisers_in_step:
            self.abandon_step()
            self._switch_to("train")
            self._latest_startup = process.timer.result() if process.timer else self._latest_startup
        elif optimiser in self._optimisers_in_step:
            if not self._trains_without_loader:
                self._trains_without_loader = True
                self._forget_steps(keep=0)
                self._begin_training()
            self._timer.end_step()
            self._optimisers_in_step.clear()
        if not self._optimisers_in_step:
            self._between_steps()
            self._timer.begin_step_without_loader()
        self._optimisers_in_step.add(optimiser)

    def _forget_steps(self, keep: int) -> None:
        """Passes that ended before training began, as for a dataset's mean, count as start-up."""
        self._timer.forget(keep)
        self._history.between_passes_s = 0.0
        self._history.stats["train"] = self._timer.stats
        self._history.samples.loops["train"].totals = StackTotals()
        self._has_startup, self._history.startup = True, self._latest_startup

    def _note_time_between_passes(self) -> None:
        ended_at, self._pass_ended_at = self._pass_ended_at, None
        if ended_at is not None and self.has_steps:
            self._history.between_passes_s += time.perf_counter() - ended_at

    def _begin_training(self) -> None:
        self._has_trained = True
        if process.timer is not None and not lightning.hub_types():  # With Lightning imported, a Trainer may follow.
            process.timer.stop()
            process.timer = None

    def _new_pass(self, loader: Any) -> _TimedIterator:
        """A loader trains, unless gradients are off, or it reads in order while another trains or is about to."""
        sampler, dataset = getattr(loader, "sampler", loader), getattr(loader, "dataset", loader)
        in_order = isinstance(sampler, SequentialSampler) or getattr(sampler, "shuffle", None) is False
        trains = self._has_trained or ("train" in self._timers and self._timers["train"].steps > _PREVIEW_STEPS)
        if not trains:  # The dataset's own iterators, as in TorchIO's `Queue`, are not the loop's.
            own = {id(value) for value in getattr(dataset, "__dict__", {}).values()}
            trains = any(each.unused and each.shuffles and id(key) not in own for key, each in self._passes.items())
        loop = "val"
        if has_gradients := torch.is_grad_enabled():
            if id(dataset) not in self._loop_of_dataset:
                with contextlib.suppress(TypeError):  # Another dataset may get this one's `id`.
                    weakref.finalize(dataset, self._loop_of_dataset.pop, id(dataset), None)
            loop = self._loop_of_dataset.setdefault(id(dataset), "val" if in_order and trains else "train")
        return _TimedIterator(loop, id(dataset), subjects.sample_counter(loader), not in_order, has_gradients)

    def _timer_of(self, loop: str) -> LoopTimer:
        if loop not in self._timers:
            timer = self._timers[loop] = LoopTimer(self._cuda, sees_optimiser=loop == "train")
            self._history.stats[loop], self._clocks[loop] = timer.stats, timer.step_clock
        return self._timers[loop]

    def _switch_to(self, loop: str) -> None:
        if loop != self._loop:
            self._tuner.tuners.note_pause()
        self._loop, self._timer = loop, self._timer_of(loop)

    def _look_for_device(self) -> None:
        if self._cuda is None and (device := cuda_api.in_use()) is not None:
            self._cuda = device
            self._recording.use_device_clock()
            for loop, timer in self._timers.items():
                timer.move_to(device)
                self._clocks[loop] = timer.step_clock

    def _end_step(self) -> None:
        if self._optimisers_in_step:  # It began with no loader, and no optimiser has ended it.
            self.abandon_step()
        loop = next((each.loop for each in self._iterators_in_step.values()), self._loop)
        self._iterators_in_step.clear()
        self._timer.end_step(self._timer_of(loop) if self._timer.open_step else None)

    def _between_steps(self) -> None:
        self._look_for_device()
        if self._recording.save_is_due():
            self._save("running")

    def _note_speed_ups(self) -> None:
        if (cache := session.current()) is not None:
            self._recording.decode_cache = cache.stats
        if (kernels := fast.current()) is not None:
            self._recording.kernels = kernels.stats

    def _note_startup(self) -> None:
        if (timer := process.timer) is not None:
            self._latest_startup, timer.loading_is_script = timer.result(), True
        if not self._has_startup:
            self._has_startup, self._history.startup = True, self._latest_startup

    def _path(self) -> str | None:
        if self._history.path is None:
            if self._recording.rank_store is None or not self._rank:
                self._history.path = self._history.claim(self._options.dirpath or self._options.folder)
            else:
                self._history.path = self._recording.rank_store.read(["path"]).get("path") or None
        return self._history.path

    def _save(self, status: str) -> tuple[Report, str | None]:
        if not self._rank or status in ("running", "finished"):  # Else rank 0 may be gone, and its store with it.
            self._path()
        return self._recording.save(status)
