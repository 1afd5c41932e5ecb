"""The private parts of Lightning's fit loop that an exact resume reads and sets.

Lightning's own restart differs between releases, and skips or repeats work. So we turn it off, and set the loop's
counters to those of the run that never stopped.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch

from lightning_dataperf.compat.lightning import Patcher, Wrapper

HOOKS = {
    "sanity_check": ("trainer", "_run_sanity_check"),
    "restore": ("checkpoints", "_restore_modules_and_callbacks"),
    "restore_for_finder": ("checkpoints", "restore"),
    "requeue": ("signals", "_slurm_sigusr_handler_fn"),
    "run": ("fit", "run"),
    "set_up_data": ("fit", "setup_data"),
    "begin_epoch": ("fit", "on_advance_start"),
    "end_epoch": ("fit", "on_advance_end"),
    "begin_steps": ("epoch", "on_run_start"),
    "step": ("epoch", "advance"),
    "after_step": ("epoch", "on_advance_end"),
    "validate": ("val", "run"),
    "end_validation": ("val", "on_run_end"),
}
"""By our names: the loop, and its method."""


class FitLoop:
    """One trainer's fit loop, with the epoch loop and the validation loop inside it."""

    def __init__(self, trainer: Any, callback: Any) -> None:
        self._trainer, self._fit, self._callback = trainer, trainer.fit_loop, callback
        self._checkpoints, self._signals = trainer._checkpoint_connector, trainer._signal_connector
        self._epoch, self._val = self._fit.epoch_loop, self._fit.epoch_loop.val_loop
        # If Lightning has moved any of these, that must show now and not in a step.
        attrgetter("_data_fetcher", "_should_reload_train_dl", "_can_stop_early", "_restarting")(self._fit)
        attrgetter("_should_check_val_fx", "_should_accumulate", "_num_ready_batches_reached")(self._epoch)
        attrgetter("_restarting", "update_lr_schedulers", "batch_progress.is_last_batch")(self._epoch)
        self.progress()
        self.metrics()

    def wrap(self, patches: Patcher, hook: str, wrapper: Wrapper, for_finder: Wrapper | None = None) -> None:
        """A finder's calls go past `wrapper`."""

        def call(inner: Wrapper, *args: Any, **kwargs: Any) -> Any:
            chosen = for_finder if self.in_finder else wrapper
            return inner(*args, **kwargs) if chosen is None else chosen(inner, *args, **kwargs)

        loop, method = HOOKS[hook]
        patches.wrap(getattr(self, f"_{loop}"), method, call)

    @property
    def in_finder(self) -> bool:
        """The finders of a learning rate and of a batch size run this same loop, with the callbacks taken out."""
        return self._callback not in self._trainer.callbacks

    @property
    def will_request_loader(self) -> bool:
        """Whether `setup_data` calls `train_dataloader()` now."""
        return bool(self._fit._combined_loader is None or self._fit._should_reload_train_dl)

    @property
    def has_fetched_ahead(self) -> bool:
        """From a loader with no length, Lightning takes each batch one step early."""
        return bool(getattr(self._fit._data_fetcher, "batches", None))

    @property
    def at_last_batch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def is_stopping(self) -> bool:
        trainer = self._trainer
        return bool(
            0 <= trainer.max_steps <= trainer.global_step or (trainer.should_stop and self._fit._can_stop_early)
        )

    @property
    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    def validates_only_to_stop(self) -> bool:
        """Lightning validates once more when it is told to stop, as by `max_time`."""
        trainer = self._trainer
        if not (trainer.should_stop and self.is_stopping) or self.at_last_batch:
            return False
        trainer.should_stop = False
        try:
            return not self._epoch._should_check_val_fx(self._fit._data_fetcher)
        finally:
            trainer.should_stop = True

    def progress(self) -> dict[str, Any]:
        counts, cycling = self._epoch.batch_progress, getattr(self._fit._combined_loader, "_iterator", None)
        return {
            "epoch": int(self._fit.epoch_progress.current.processed),
            "batches": int(counts.current.processed),
            "total_batches": int(counts.total.processed),
            "logger_step": int(self._epoch._batches_that_stepped),
            "last_batch": counts.current.processed > 0 and self.at_last_batch,
            "cycled": list(getattr(cycling, "_consumed", ())),
            "val_is_set_up": self._val._combined_loader is not None,
            "val_requested": float(self._val._last_val_dl_reload_epoch),
        }

    def metrics(self) -> dict[str, float]:
        """What schedulers and callbacks monitor. A resumed run may need them before it has logged anything."""
        logged = self._trainer._logger_connector._callback_metrics
        return {name: float(value) for name, value in logged.items() if torch.is_tensor(value) and value.numel() == 1}

    def set_metrics(self, metrics: Mapping[str, float]) -> None:
        tensors = {
            name: torch.tensor(value, device=self._trainer.strategy.root_device) for name, value in metrics.items()
        }
        self._trainer._logger_connector._callback_metrics.update(tensors)

    def set_epoch(self, epoch: int) -> None:
        for counts in (self._fit.epoch_progress.current, self._fit.epoch_progress.total):
            _set_all(counts, epoch)

    def set_epoch_begun(self) -> None:
        for counts in (self._fit.epoch_progress.current, self._fit.epoch_progress.total):
            counts.ready = counts.started = counts.processed + 1

    def end_restart(self, progress: Mapping[str, Any]) -> None:
        """Have Lightning begin this epoch as it begins any other."""
        for loop in (self._fit, self._epoch, self._val):
            loop._restarting = False
            getattr(loop, "on_iteration_done", lambda: None)()
        self.set_epoch(progress["epoch"])
        _set_all(self._epoch.batch_progress.total, progress["total_batches"])
        self._epoch._batches_that_stepped = progress["logger_step"]

    def set_up_validation(self, progress: Mapping[str, Any]) -> None:
        if not progress.get("val_is_set_up", True):  # A finder drops the loaders, and the next validation asks again.
            self._val._combined_loader = None
        elif self._trainer.enable_validation:
            self._trainer.validating = True
            self._val.setup_data()
            self._trainer.training = True
            self._val._last_val_dl_reload_epoch = progress["val_requested"]

    def set_batches_done(self, progress: Mapping[str, Any]) -> None:
        _set_all(self._epoch.batch_progress.current, progress["batches"])
        self._epoch.batch_progress.is_last_batch = progress["last_batch"]

    def forget_loaders(self) -> None:
        if self._fit._data_fetcher is not None:
            self._fit._data_fetcher.teardown()
        self._fit._combined_loader = None

    def request_loaders(self) -> None:
        self.forget_loaders()
        self._fit.setup_data()

    def start_loaders(self) -> None:
        iter(self._fit._data_fetcher)

    def set_cycles(self, progress: Mapping[str, Any]) -> None:
        """Which loaders of a `CombinedLoader` have been through once, and the index that `dataloader_iter` gives."""
        iterator = self._fit._combined_loader._iterator
        iterator._idx += progress["batches"]
        for number, cycled in enumerate(progress["cycled"][: len(getattr(iterator, "_consumed", ()))]):
            iterator._consumed[number] |= cycled

    def finish_step(self, patches: Patcher, validate: bool) -> None:
        """What follows `on_train_batch_end`. The caller removes the `patches`."""
        if not validate:
            patches.wrap(self._epoch, "_should_check_val_fx", lambda inner, fetcher: False)
        self._epoch.on_advance_end(self._fit._data_fetcher)

    def step_plateau_schedulers(self) -> None:
        """Lightning does this after it has saved the checkpoint of an epoch's end."""
        self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    @contextlib.contextmanager
    def keeping_the_checkpoint(self) -> Iterator[None]:
        """A finder ends by loading a checkpoint of its own, and Lightning then forgets the one that it was resuming."""
        connector = self._checkpoints
        kept = connector._loaded_checkpoint, connector._ckpt_path
        try:
            yield
        finally:
            connector._loaded_checkpoint, connector._ckpt_path = kept

    def modes_before_validation(self) -> dict[str, bool]:
        """Each module's `training`, by its path."""
        return dict(self._val._module_mode.mode)


def _set_all(counts: Any, value: int) -> None:
    for field in dataclasses.fields(counts):
        setattr(counts, field.name, value)
