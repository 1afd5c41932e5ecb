"""Sending one loop's timings to its statistics, the progress bar, the loggers and the terminal."""

import datetime
from collections.abc import Callable
from typing import Any

import psutil
import torch

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.cuda import Cuda
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.stats import Interval, LoopStats


class LoopLog:
    """One loop's step clock, and the outputs that its steps go to."""

    def __init__(
        self,
        name: str,
        trainer: Any,
        stats: LoopStats,
        log_every: int,
        print_every: int,
        cuda: Cuda | None,
        after_step: Callable[[], None],
    ) -> None:
        """`log_every` and `print_every` count steps, and 0 means never."""
        self.clock = StepClock(self._add, cuda)
        self._name, self._trainer, self._stats = name, trainer, stats
        self._log_every, self._print_every, self._cuda, self._after_step = log_every, print_every, cuda, after_step
        self._unlogged, self._unprinted = Interval(stats), Interval(stats)
        self._data_key, self._step_key = f"{name}/data_time", f"{name}/step_time"
        self._train_step = 0

    def finish(self) -> None:
        """The loop has ended. Log the steps since the last time, so that a short loop is not missed."""
        self.clock.flush()
        if self._log_every and self._unlogged.steps:
            self._log()

    def stop(self, wait_for_device: bool) -> None:
        """After an exception the loggers or the device may be what broke, so leave both alone."""
        self._log_every = self._print_every = 0
        if wait_for_device:
            self.clock.flush()
        self.clock.close()

    def _add(self, data_s: float, step_s: float, note: tuple[int, bool, int]) -> None:
        samples, starts_epoch, self._train_step = note
        self._stats.add(data_s, step_s, samples, starts_epoch)
        bar = lightning.progress_bar_metrics(self._trainer)
        bar[self._data_key] = data_s
        if self._name == "train":
            bar[self._step_key] = step_s
        if self._log_every and self._unlogged.steps >= self._log_every:
            self._log()
        if self._print_every and self._unprinted.steps >= self._print_every:
            self._print()
        self._after_step()

    def _log(self) -> None:
        metrics = {f"{self._name}/{key}": value for key, value in self._unlogged.read().items()}
        values = torch.tensor(list(metrics.values()), device="cpu").unbind()
        lightning.publish_metrics(self._trainer, dict(zip(metrics, values, strict=True)))
        # The x axis that Lightning itself uses for values from each step.
        step = self._train_step if self._name == "train" else self._stats.steps - 1
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(metrics), step=step)

    def _print(self) -> None:
        trainer, means = self._trainer, self._unprinted.read()
        if not trainer.is_global_zero:
            return
        done, total = lightning.progress(trainer, self._name)
        parts = [f"[dataperf] {self._name} iter {done}" + (f"/{total}" if total else "")]
        optimizers = trainer.optimizers if self._name == "train" else []
        if rates := [float(group["lr"]) for each in optimizers for group in each.param_groups if "lr" in group]:
            parts.append("lr: " + " ".join(f"{rate:.3e}" for rate in dict.fromkeys(rates)))
        if total:
            parts.append(f"eta: {datetime.timedelta(seconds=round(max(total - done, 0) * means['step_time']))}")
        parts += [f"time: {means['step_time']:.4f}", f"data_time: {means['data_time']:.4f}"]
        memory_bytes = self._cuda.peak_memory_bytes() if self._cuda else psutil.Process().memory_info().rss
        lightning.print_above_bar(trainer, "  ".join([*parts, f"memory: {memory_bytes >> 20} MB"]))
