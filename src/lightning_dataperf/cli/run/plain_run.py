"""The recording of a script's plain loops. A step lasts from one request for a batch to the next, from any loader."""

import sys
import time
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import SequentialSampler

from lightning_dataperf.cli.run.settings import Settings
from lightning_dataperf.core import device, host, lightning
from lightning_dataperf.core.batch import batch_size
from lightning_dataperf.core.log import say
from lightning_dataperf.core.report import Report
from lightning_dataperf.diagnosis.recording import SAVE_EVERY_S, Record, Recording
from lightning_dataperf.render import text
from lightning_dataperf.timing.clock import StepClock
from lightning_dataperf.timing.sampling.startup import process
from lightning_dataperf.timing.sampling.watch import Watched
from lightning_dataperf.timing.stats import LoopStats


class PlainRun:
    def __init__(self, told: Settings) -> None:
        self._told, self._record = told, Record()
        self._cuda = device.cuda() if torch.cuda.is_initialized() else None
        self._clocks: dict[str, StepClock] = {}
        self._watched: dict[str, Watched] = {}
        self._names: dict[int, str] = {}
        self._passes: weakref.WeakKeyDictionary[Any, tuple[str, bool]] = weakref.WeakKeyDictionary()
        self._tuned: list[Any] = []
        self._name, self._starts_epoch = "train", True
        self._open_step: tuple[int, bool] | None = None
        self._under_way, self._save_due = False, time.monotonic() + SAVE_EVERY_S
        self._rank, world_size = host.rank_and_world_size()
        blank = Report(clock="cuda" if self._cuda else "host", rank=self._rank, world_size=world_size)
        self._recording = Recording(self._record, self._watched, lambda: self._name, blank, "plain")
        if self._recording.board is not None and not self._rank:
            self._recording.board.post("path", self._path() or "")

    def begin_pass(self, loader: Any) -> bool:
        self._end_step()
        self._name = self._name_of(loader)
        if self._name not in self._clocks:
            stats = self._record.stats[self._name] = LoopStats()
            self._clocks[self._name] = StepClock(partial(_add, stats), self._cuda)
            self._watched[self._name] = Watched(self._clocks[self._name], stats.wait_matters)
        self._record.evidence.of(self._name).note_loader(0, loader)
        if type(loader).__name__ == "TunedLoader" and self._name == "train":
            self._tuned = [loader]
        self._clocks[self._name].begin_wait()
        return True

    def pass_begun(self, batches: Any) -> None:
        self._clocks[self._name].end_wait()
        self._passes[batches] = (self._name, True)

    def begin_fetch(self, batches: Any) -> bool:
        if (known := self._passes.get(batches)) is None:
            return False
        self._end_step()
        self._name, self._starts_epoch = known
        if self._starts_epoch:
            self._passes[batches] = (self._name, False)
        if (now := time.monotonic()) >= self._save_due:
            self._save_due = now + SAVE_EVERY_S
            self._save("running")
        self._clocks[self._name].begin_fetch()
        return True

    def fetched(self, batch: Any) -> None:
        self._clocks[self._name].end_wait()
        self._open_step = (batch_size(batch), self._starts_epoch)
        if not self._under_way:
            self._end_startup()

    def give_up(self) -> None:
        """The pass is over, or the user's code has raised."""
        self._clocks[self._name].end_wait()
        self._clocks[self._name].abandon_step()

    def discard(self) -> None:
        self._recording.stop()

    def conclude(self, status: str) -> None:
        """A step that is still open has no known end, and is left out."""
        self._recording.stop()
        if not self._under_way:
            self._end_startup()
        if status == "finished":
            for clock in self._clocks.values():
                clock.flush()
        report, path = self._save(status)
        if not self._rank:
            print(text.summary(report, path, {}), file=sys.stderr, flush=True)
            if self._told.tune and not report.tuned:
                say("--tune needs a Trainer. In your own loop, write `loader = TunedLoader(loader)`.")

    def _name_of(self, loader: Any) -> str:
        """A loader trains, unless gradients are off or it reads in order while another one already trains."""
        in_order = isinstance(sampler := getattr(loader, "sampler", None), SequentialSampler)
        in_order |= getattr(sampler, "shuffle", None) is False
        key = id(getattr(loader, "dataset", loader))
        if not torch.is_grad_enabled():
            return "val"
        return self._names.setdefault(key, "val" if in_order and "train" in self._clocks else "train")

    def _end_step(self) -> None:
        if self._open_step is not None:
            note, self._open_step = self._open_step, None
            self._clocks[self._name].end_step(note)

    def _end_startup(self) -> None:
        self._under_way = True
        if (watch := process.watch) is not None:
            self._record.startup, watch.loading_is_script = watch.result(), True
            if not lightning.hub_types():  # No Trainer is in sight, whose start-up this would be.
                watch.stop()
                process.watch = None

    def _path(self) -> str | None:
        if self._record.path is None:
            if self._recording.board is None or not self._rank:
                self._record.path = self._record.claim(self._told.dirpath or self._told.folder)
            else:
                self._record.path = self._recording.board.read(["path"]).get("path") or None
        return self._record.path

    def _save(self, status: str) -> tuple[Report, str | None]:
        if not self._rank or status in ("running", "finished"):  # Else rank 0 may be gone, and its store with it.
            self._path()
        decisions = [replace(each, loader="train") for loader in self._tuned for each in loader.decisions]
        report = self._recording.report(status=status, tuned=bool(self._tuned), decisions=decisions)
        report = self._recording.among_ranks(report)
        return report, self._record.save(report)


def _add(stats: LoopStats, data_s: float, step_s: float, note: tuple[int, bool]) -> None:
    stats.add(data_s, step_s, *note)
