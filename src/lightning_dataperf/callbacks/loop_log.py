"""Sending one loop's timings to its statistics, the progress bar, the loggers and the terminal."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.cuda import Cuda
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.stats import Interval, LoopStats
from lightning_dataperf.report.render import text


class OutputSteps(NamedTuple):
    """Steps between two writes to the loggers, and between two printed lines; 0 for never."""

    log: int
    print: int


class LoopLog:
    """One loop's step clock, and the outputs that its steps go to."""

    def __init__(
        self,
        name: str,
        trainer: Any,
        stats: LoopStats,
        every: OutputSteps,
        cuda: Cuda | None,
        after_step: Callable[[], None],
    ) -> None:
        self.clock = StepClock(self._add, cuda)
        self._name, self._trainer, self._stats = name, trainer, stats
        self._every, self._cuda, self._after_step = every, cuda, after_step
        self._unlogged, self._unprinted = Interval(stats), Interval(stats)
        self._data_key, self._step_key = f"{name}/data_time", f"{name}/step_time"
        self._train_step, self._output_due = 0, 0

    def finish(self) -> None:
        """The loop has ended. Log the steps since the last time, so that a short loop is not missed."""
        self.clock.flush()
        if self._every.log and self._unlogged.steps:
            self._log()

    def stop(self, wait_for_device: bool) -> None:
        """After an exception the loggers or the device may be what broke, so leave both alone."""
        self._every = OutputSteps(0, 0)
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
        if self._stats.steps >= self._output_due:
            self._output()
        self._after_step()

    def _output(self) -> None:
        gaps = [sys.maxsize]
        for every, interval, write in (
            (self._every.log, self._unlogged, self._log),
            (self._every.print, self._unprinted, self._print),
        ):
            if every:
                if interval.steps >= every:
                    write()
                gaps.append(every - interval.steps)
        self._output_due = self._stats.steps + min(gaps)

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
        optimizers = trainer.optimizers if self._name == "train" else []
        rates = [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups if "lr" in group]
        memory_bytes = self._cuda.peak_memory_bytes() if self._cuda else psutil.Process().memory_info().rss
        line = text.progress_line(self._name, *lightning.progress(trainer, self._name), rates, means, memory_bytes)
        lightning.print_above_bar(trainer, line)
