"""DataTimeMonitor."""

import os
import time
from typing import Any

import psutil

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.callbacks.loop_log import Cadence, LoopLog
from lightning_dataperf.callbacks.step_hooks import StepHooks
from lightning_dataperf.callbacks.worker_tuner import WorkerTuner
from lightning_dataperf.core import arguments, device, lightning, report_file
from lightning_dataperf.core.log import warn_fallback
from lightning_dataperf.core.patches import Patches
from lightning_dataperf.core.report import Report, Startup
from lightning_dataperf.diagnosis.findings import findings
from lightning_dataperf.render import text
from lightning_dataperf.timing.stats import LoopStats

_SAVE_EVERY_S = 60.0


class DataTimeMonitor(RunCallback):
    """Measures how long every step waits for its batch, logs that, and saves a report.

    Example::

        monitor = DataTimeMonitor(print_every_n_steps=50)
        Trainer(callbacks=[monitor]).fit(model, loader)
        monitor.report().to_dict()["loops"]["train"]["data_fraction"]

    Args:
        dirpath: The folder for `dataperf.json`. By default the trainer's log folder.
        log_every_n_steps: How often the loggers get the means since the last time. By default the trainer's setting.
        print_every_n_steps: Also print a line with iteration, learning rate, ETA, time, data time and memory.
    """

    _LIVE = ("_run",)

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        log_every_n_steps: int | None = None,
        print_every_n_steps: int | None = None,
    ) -> None:
        super().__init__()
        if dirpath is not None and not isinstance(dirpath, (str, os.PathLike)):
            raise TypeError(f"`dirpath` must be the path of a folder; got {dirpath!r}.")
        if dirpath is not None and os.path.isfile(dirpath):
            raise ValueError(f"`dirpath` must be a folder, and {os.fspath(dirpath)!r} is a file. Pass its folder.")
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.log_every_n_steps = arguments.optional_whole_number("log_every_n_steps", log_every_n_steps, 1)
        self.print_every_n_steps = arguments.optional_whole_number("print_every_n_steps", print_every_n_steps, 1)
        self._record = _Record()
        self._run: _Run | None = None

    def report(self) -> Report:
        """This rank's timings so far, over all the calls that one trainer has made."""
        return self._run.report("running") if self._run else self._record.final

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Both of these are collectives, so every rank must reach them whatever fails on one.
        folder = self.dirpath or trainer.log_dir or trainer.default_root_dir
        if self._record.trainer_token != (token := lightning.identity(trainer)):
            self._record = _Record(token)
        path = self._record.path or (self._record.claim(folder) if trainer.is_global_zero else None)
        self._record.path = trainer.strategy.broadcast(path)
        super().setup(trainer, pl_module, stage)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish_loop("train")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish_loop("val")

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish_loop("test")

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish_loop("predict")

    @never_fatal
    def _finish_loop(self, name: str) -> None:
        if self._run is not None and not self._failed:
            self._run.loops[name].finish()

    def _attach(self, trainer: Any, patches: Patches) -> None:
        self._run = _Run(self, trainer, self._record)
        for name, loop in lightning.loops(trainer).items():
            StepHooks(name, trainer, self._run.loops[name].clock, self._fail).attach(patches, loop)

    def _detach(self, trainer: Any, status: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.conclude("unmeasured" if self._failed else status)

    def _results(self) -> dict[str, Any]:
        return {"_record": self._record}


class _Record:
    """What lasts from one call of a trainer to its next."""

    def __init__(self, trainer_token: str | None = None) -> None:
        self.trainer_token = trainer_token
        self.stats: dict[str, LoopStats] = {}
        self.startup = Startup()
        self.final = Report()
        self.path: str | None = None
        self._warned = False

    def claim(self, folder: str) -> str | None:
        try:
            return report_file.claim(folder)
        except Exception as error:
            self._warn(f"the report cannot be saved in {folder}; pass another `dirpath`", error)
            return None

    def save(self, report: Report) -> str | None:
        if self.path is None:
            return None
        path = report_file.for_rank(self.path, report.rank)
        try:
            report_file.save(report, path)
        except Exception as error:
            self._warn(f"the report cannot be saved as {path}; pass another `dirpath`", error)
            return None
        return path

    def _warn(self, consequence: str, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            warn_fallback(consequence, error)


class _Run:
    """One `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, monitor: DataTimeMonitor, trainer: Any, record: _Record) -> None:
        self._trainer, self._record = trainer, record
        self._cuda = device.cuda(trainer.strategy.root_device)
        self._save_due = 0.0
        every = Cadence(monitor.log_every_n_steps or trainer.log_every_n_steps, monitor.print_every_n_steps or 0)
        self.loops = {
            name: LoopLog(name, trainer, record.stats.setdefault(name, LoopStats()), every, self._cuda, self._tick)
            for name in lightning.loops(trainer)
        }

    def report(self, status: str) -> Report:
        loops = {name: stats.report() for name, stats in self._record.stats.items() if stats.steps}
        return Report(
            loops=loops,
            startup=self._record.startup,
            findings=findings(loops),
            decisions=[decision for tuner in self._tuners() for decision in tuner.decisions],
            status=status,
            clock="cuda" if self._cuda else "host",
            rank=self._trainer.global_rank,
            world_size=self._trainer.world_size,
        )

    def conclude(self, status: str) -> None:
        for loop in self.loops.values():
            loop.stop(wait_for_device=status == "finished")
        report = self._record.final = self.report(status)
        path = self._record.save(report)
        if self._trainer.is_global_zero:
            recent = {name: stats.recent_fraction() for name, stats in self._record.stats.items()}
            print(text.summary(report, path, bool(self._tuners()), recent), flush=True)

    def _tuners(self) -> list[WorkerTuner]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, WorkerTuner)]

    def _tick(self, data_s: float, step_s: float) -> None:
        if (now := time.monotonic()) < self._save_due:
            return
        if not self._record.startup.total_s:
            since_start_s = time.time() - psutil.Process().create_time()
            self._record.startup = Startup(max(since_start_s - step_s, 0.0) + data_s, {"first_batch": data_s})
        elif self._save_due:  # So that a run that is killed outright still leaves its figures.
            self._record.save(self.report("running"))
        self._save_due = now + _SAVE_EVERY_S
