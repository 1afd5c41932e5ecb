"""DataTimeMonitor."""

import os
import sys
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_dataperf.cache.decoders import session
from lightning_dataperf.cache.samples.savings import CacheUsage
from lightning_dataperf.callbacks.base import RunCallback, never_fatal
from lightning_dataperf.callbacks.decode_cache import DecodeCache
from lightning_dataperf.callbacks.fast_loading import FastLoading
from lightning_dataperf.callbacks.loop_log import LoopLog
from lightning_dataperf.callbacks.step_hooks import StepHooks
from lightning_dataperf.callbacks.worker_tuner import WorkerTuner
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.fast import session as fast
from lightning_dataperf.measure import subjects
from lightning_dataperf.measure.sampling.startup import ProcessUsage, StartupTimer, process
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.report.recording import Recording, RunHistory
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util import arguments
from lightning_dataperf.util.batch import batch_size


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

    _LIVE = ("_recording", "_logs", "_startup")
    _by_command = False
    """Whether `dataperf run` added it. Standard output is then the script's."""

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
        self.sample_stacks = arguments.flag("sample_stacks", sample_stacks)
        self._history, self._run_id = RunHistory(), ""
        self._recording: Recording | None = None
        self._logs: dict[str, LoopLog] | None = None
        self._startup: StartupTimer | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank goes on with the start-up that the launching process has timed so far."""
        return {**super().__getstate__(), "_startup": process.timer}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == lightning.SET_AS_A_RUN_BEGINS and (module := getattr(value, "__self__", None)) is not None:
            self._begin(lightning.attached_trainer(module))

    def report(self) -> Report:
        """This rank's timings so far, over all the calls that one trainer has made."""
        return self._recording.report("running") if self._recording else self._history.final

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Both of these are collectives, so every rank must reach them whatever fails on one.
        folder = self.dirpath or trainer.log_dir or trainer.default_root_dir
        self._begin(trainer)
        path = self._history.path or (self._history.claim(folder) if trainer.is_global_zero else None)
        self._history.path, self._run_id = trainer.strategy.broadcast((path, uuid.uuid4().hex))
        super().setup(trainer, pl_module, stage)

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._startup is not None and not trainer.sanity_checking:
            self._end_startup(trainer)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_startup(trainer)  # It may come from `prepare_data`, before there is a run to end.
        super().on_exception(trainer, pl_module, exception)

    @never_fatal
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._logs is not None and not self._failed:
            self._logs[lightning.current_loop(trainer)].finish()

    on_validation_end = on_test_end = on_predict_end = on_train_end

    def _begin(self, trainer: Any) -> None:
        if trainer is None or self._history.trainer_token == (token := lightning.identity(trainer)):
            return
        self._history = RunHistory(token)
        try:
            self._startup = process.claim(self._startup)
            self._startup.resume(self._history.diagnosis_failed, self.sample_stacks)
        except Exception as error:
            self._history.diagnosis_failed(error)

    def _end_startup(self, trainer: Any) -> None:
        timer, self._startup = self._startup, None
        if timer is not None:
            try:
                timer.stop()
                self._history.startup = timer.result()
                self._history.first_step = lightning.training_batches(trainer)
                if trainer.training:
                    done, total = lightning.progress(trainer, "train")
                    self._history.planned_steps = max((total or 0) - done, 0)
            except Exception as error:
                self._history.diagnosis_failed(error)

    def _attach(self, trainer: Any, patches: Patches) -> None:
        history, cuda = self._history, cuda_api.cuda(trainer.strategy.root_device)
        every = (self.log_every_n_steps or trainer.log_every_n_steps, self.print_every_n_steps or 0)
        self._logs = {
            name: LoopLog(name, trainer, history.stats.setdefault(name, LoopStats()), *every, cuda, self._save_if_due)
            for name in lightning.loops(trainer)
        }
        base = Report(clock="cuda" if cuda else "host", rank=trainer.global_rank, world_size=trainer.world_size)
        self._recording = Recording(
            history,
            {name: log.clock for name, log in self._logs.items()},
            partial(lightning.current_loop, trainer),
            replace(base, by_command=self._by_command),
            self._run_id,
            lightning.local_ranks(trainer),
            self.sample_stacks,
        )
        self._recording.tuners = [callback for callback in trainer.callbacks if isinstance(callback, WorkerTuner)]
        caches = [callback for callback in trainer.callbacks if isinstance(callback, DecodeCache)]
        if (cache := caches[-1] if caches else session.current()) is not None:
            self._recording.decode_cache = cache.stats
        fasts = [callback for callback in trainer.callbacks if isinstance(callback, FastLoading)]
        if (kernels := fasts[-1] if fasts else fast.current()) is not None:
            self._recording.kernels = kernels.stats
        for name, loop in lightning.loops(trainer).items():
            note_batch, count = history.samples.loops[name].note_batch, partial(self._count_samples, name)
            StepHooks(name, trainer, self._logs[name].clock, self._fail, note_batch, count).attach(patches, loop)
        self._recording.sample_caches = (usage := CacheUsage()).stats
        lightning.wrap_loaders(patches, trainer, partial(self._note_loader, usage), outermost=False)

    def _note_loader(self, usage: CacheUsage, loop: str, index: int, loader: Any) -> None:
        usage.note_loader(loader)
        self._history.samples.loops[loop].note_loader(index, loader)
        self._history.counters[loop] = batch_size if index else subjects.sample_counter(loader)

    def _count_samples(self, loop: str, batch: Any) -> int:
        return self._history.counters.get(loop, batch_size)(batch)

    def _save_if_due(self) -> None:
        if self._recording is not None and self._recording.save_is_due():
            self._recording.save("running")

    def _detach(self, trainer: Any, status: str) -> None:
        recording, logs, self._recording, self._logs = self._recording, self._logs, None, None
        if recording is None or logs is None:
            return
        self._end_startup(trainer)
        recording.stop()
        status = "unmeasured" if self._failed else status
        for log in logs.values():
            log.stop(wait_for_device=status == "finished")
        report, path = recording.save(status)
        if trainer.is_global_zero:
            print(self._history.summary(report, path), file=sys.stderr if self._by_command else None, flush=True)

    def _results(self) -> dict[str, Any]:
        return {"_history": self._history}


process.imported = process.imported or ProcessUsage.now()
