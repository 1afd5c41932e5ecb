"""DataTimeMonitor."""

import os
import sys
import uuid
from functools import partial
from typing import Any

from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.callbacks.loop_log import LoopLog, OutputSteps
from lightning_dataperf.callbacks.step_hooks import StepHooks
from lightning_dataperf.callbacks.worker_tuner import WorkerTuner
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.measure.sampling.run_sampler import SampledLoop
from lightning_dataperf.measure.sampling.startup import ProcessUsage, StartupTimer, process
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.report.recording import Record, Recording
from lightning_dataperf.report.render import text
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util import arguments


class DataTimeMonitor(RunCallback):
    """Measures how long every step waits for its batch, logs that, names the cause, and saves a report.

    Example::

        monitor = DataTimeMonitor(print_every_n_steps=50)
        Trainer(callbacks=[monitor]).fit(model, loader)
        monitor.report().to_dict()["loops"]["train"]["data_fraction"]

    Args:
        dirpath: The folder for `dataperf.json`. By default the trainer's log folder.
        log_every_n_steps: How often the loggers get the means since the last time. By default the trainer's setting.
        print_every_n_steps: Also print a line with iteration, learning rate, ETA, time, data time and memory.
        sample_stacks: `False` starts no sampler thread and leaves `Process.start` alone. The timings stay, but the
            report cannot name the cause of a wait, or split start-up inside the Trainer.
    """

    _LIVE = ("_run", "_startup")
    _prints_to_stderr = False

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        log_every_n_steps: int | None = None,
        print_every_n_steps: int | None = None,
        *,
        sample_stacks: bool = True,
    ) -> None:
        super().__init__()
        self.dirpath = arguments.optional_folder("dirpath", dirpath)
        self.log_every_n_steps = arguments.optional_whole_number("log_every_n_steps", log_every_n_steps, 1)
        self.print_every_n_steps = arguments.optional_whole_number("print_every_n_steps", print_every_n_steps, 1)
        if not isinstance(sample_stacks, bool):
            raise TypeError(f"`sample_stacks` must be True or False; got {sample_stacks!r}.")
        self.sample_stacks = sample_stacks
        self._record = Record()
        self._run: _MonitoredCall | None = None
        self._startup: StartupTimer | None = None
        self._topic = ""

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank goes on with the start-up that the launching process has timed so far."""
        return {**super().__getstate__(), "_startup": process.timer}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == lightning.SET_AS_A_RUN_BEGINS and (module := getattr(value, "__self__", None)) is not None:
            self._begin(lightning.attached_trainer(module))

    def report(self) -> Report:
        """This rank's timings so far, over all the calls that one trainer has made."""
        return self._run.report("running") if self._run else self._record.final

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Both of these are collectives, so every rank must reach them whatever fails on one.
        folder = self.dirpath or trainer.log_dir or trainer.default_root_dir
        self._begin(trainer)
        path = self._record.path or (self._record.claim(folder) if trainer.is_global_zero else None)
        self._record.path, self._topic = trainer.strategy.broadcast((path, uuid.uuid4().hex))
        super().setup(trainer, pl_module, stage)

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._startup is not None and not trainer.sanity_checking:
            self._end_startup(trainer)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_startup(trainer)  # It may come from `prepare_data`, before there is a run to end.
        super().on_exception(trainer, pl_module, exception)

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

    def _begin(self, trainer: Any) -> None:
        if trainer is None or self._record.trainer_token == (token := lightning.identity(trainer)):
            return
        self._record = Record(token)
        try:
            self._startup = process.claim(self._startup)
            self._startup.resume(self._record.diagnosis_failed, self.sample_stacks)
        except Exception as error:
            self._record.diagnosis_failed(error)

    def _end_startup(self, trainer: Any) -> None:
        timer, self._startup = self._startup, None
        if timer is not None:
            try:
                timer.stop()
                self._record.startup = timer.result()
                self._record.first_step = lightning.training_batches(trainer)
            except Exception as error:
                self._record.diagnosis_failed(error)

    def _attach(self, trainer: Any, patches: Patches) -> None:
        self._run = _MonitoredCall(self, trainer, self._record, self._topic)
        for name, loop in lightning.loops(trainer).items():
            StepHooks(name, trainer, self._run.loops[name].clock, self._fail).attach(patches, loop)
        lightning.wrap_loaders(patches, trainer, self._note_loader, outermost=False)

    def _note_loader(self, loop: str, index: int, loader: Any) -> None:
        self._record.evidence.of(loop).note_loader(index, loader)

    def _detach(self, trainer: Any, status: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            self._end_startup(trainer)
            run.finish("unmeasured" if self._failed else status)

    def _results(self) -> dict[str, Any]:
        return {"_record": self._record}


class _MonitoredCall:
    """The clocks and the recording of one `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, monitor: DataTimeMonitor, trainer: Any, record: Record, topic: str) -> None:
        self._trainer, self._record, self._to_stderr = trainer, record, monitor._prints_to_stderr
        cuda = cuda_api.cuda(trainer.strategy.root_device)
        every = OutputSteps(monitor.log_every_n_steps or trainer.log_every_n_steps, monitor.print_every_n_steps or 0)
        self.loops = {
            name: LoopLog(name, trainer, record.stats.setdefault(name, LoopStats()), every, cuda, self._save_if_due)
            for name in lightning.loops(trainer)
        }
        self._recording = Recording(
            record,
            {name: SampledLoop(loop.clock, record.stats[name]) for name, loop in self.loops.items()},
            partial(lightning.current_loop, trainer),
            Report(clock="cuda" if cuda else "host", rank=trainer.global_rank, world_size=trainer.world_size),
            topic,
            lightning.local_ranks(trainer),
            monitor.sample_stacks,
        )

    def report(self, status: str) -> Report:
        tuners = [callback for callback in self._trainer.callbacks if isinstance(callback, WorkerTuner)]
        decisions = [decision for tuner in tuners for decision in tuner.decisions]
        return self._recording.report(status=status, decisions=decisions, tuned=bool(tuners))

    def finish(self, status: str) -> None:
        self._recording.stop()
        for loop in self.loops.values():
            loop.stop(wait_for_device=status == "finished")
        report = self._record.final = self._recording.among_ranks(self.report(status))
        path = self._record.save(report)
        if self._trainer.is_global_zero:
            recent = {name: stats.recent_fraction() for name, stats in self._record.stats.items()}
            print(text.summary(report, path, recent), file=sys.stderr if self._to_stderr else sys.stdout, flush=True)

    def _save_if_due(self) -> None:
        if self._recording.save_is_due():
            self._record.save(self._recording.among_ranks(self.report("running")))


process.imported = process.imported or ProcessUsage.now()
