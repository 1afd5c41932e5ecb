"""The recording of a script's plain loops. A step lasts from one request for a batch to the next."""

import sys
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import SequentialSampler

from lightning_dataperf.cli.run.settings import Settings
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.loop import step_clock
from lightning_dataperf.measure.records import Startup
from lightning_dataperf.measure.sampling.startup import process
from lightning_dataperf.measure.sampling.tally import Tally
from lightning_dataperf.measure.sampling.watch import Watched
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.process import host
from lightning_dataperf.report.recording import Record, Recording
from lightning_dataperf.report.render import text
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.batch import batch_size
from lightning_dataperf.util.log import say

_A_LOOK = 2
"""So few batches are someone looking at the data."""


class PlainRun:
    def __init__(self, told: Settings, tuned_classes: list[type]) -> None:
        self._told, self._tuned_classes, self._record = told, tuned_classes, Record()
        self._cuda = cuda_api.cuda() if torch.cuda.is_initialized() else None
        self._clocks: dict[str, StepClock] = {}
        self._watched: dict[str, Watched] = {}
        self._names: dict[int, str] = {}
        self._passes: weakref.WeakKeyDictionary[Any, tuple[str, bool]] = weakref.WeakKeyDictionary()
        self._tuned: list[Any] = []
        self._name, self._starts_epoch = "train", True
        self._open_step: tuple[int, bool] | None = None
        self._in_step: set[int] = set()
        self._under_way, self._has_trained = False, False
        self._passes_begun, self._latest_startup = 0, Startup()
        self._hook = register_optimizer_step_post_hook(self._note_training)
        self._rank, world_size = host.rank_and_world_size()
        blank = Report(clock="cuda" if self._cuda else "host", rank=self._rank, world_size=world_size, plain_loop=True)
        self._recording = Recording(self._record, self._watched, lambda: self._name, blank, "plain")
        if self._recording.board is not None and not self._rank:
            self._recording.board.post("path", self._path() or "")

    def begin_pass(self, loader: Any) -> bool:
        self._end_step()
        self._name = self._name_of(loader)
        if self._name not in self._clocks:
            self._begin_loop(self._name)
        self._record.evidence.of(self._name).note_loader(0, loader)
        if type(loader) in self._tuned_classes and self._name == "train":
            self._tuned = [loader]
        self._clocks[self._name].begin_wait()
        return True

    def pass_begun(self, batches: Any) -> None:
        self._clocks[self._name].end_wait()
        self._passes[batches] = (self._name, True)

    def begin_fetch(self, batches: Any) -> bool:
        if (known := self._passes.get(batches)) is None:
            return False
        if known[0] != self._name or id(batches) in self._in_step:  # Else another loader's part of it, as with `zip`.
            self._end_step()
        self._in_step.add(id(batches))
        self._name, self._starts_epoch = known
        if self._starts_epoch:
            self._passes[batches] = (self._name, False)
            self._passes_begun += self._name == "train"  # An iterator that is never used is no pass.
        if self._open_step is None and self._recording.save_is_due():
            self._save("running")
        self._clocks[self._name].begin_fetch()
        return True

    def fetched(self, batch: Any) -> None:
        self._clocks[self._name].end_wait()
        samples, starts_epoch = self._open_step or (0, False)
        self._open_step = (samples + batch_size(batch), starts_epoch or self._starts_epoch)
        if self._starts_epoch and not self._has_trained:
            self._note_startup()

    def give_up(self) -> None:
        """The pass is over, or the user's code has raised."""
        self._clocks[self._name].end_wait()
        self._clocks[self._name].abandon_step()
        self._open_step = None
        self._in_step.clear()

    def discard(self) -> None:
        self._hook.remove()
        self._recording.stop()
        for clock in self._clocks.values():
            clock.close()

    def conclude(self, status: str) -> None:
        """A step that is still open has no known end, and is left out."""
        self._recording.stop()
        if not self._under_way:
            self._note_startup()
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
        trains = self._has_trained or ("train" in self._clocks and self._record.stats["train"].steps > _A_LOOK)
        return self._names.setdefault(key, "val" if in_order and trains else "train")

    def _begin_loop(self, name: str) -> None:
        stats = self._record.stats[name] = LoopStats()
        self._clocks[name] = step_clock(stats, self._cuda)
        self._watched[name] = Watched(self._clocks[name], stats.wait_matters)

    def _note_training(self, *arguments: Any) -> None:
        """Passes that were over before an optimiser first stepped, as for a mean and deviation, were start-up."""
        if self._has_trained or torch.compiler.is_compiling():
            return
        self._has_trained = True
        if self._name == "train" and self._open_step and self._passes_begun > len(self._in_step):
            self._begin_loop("train")
            self._record.evidence.of("train").tally = Tally()
            self._record.startup, self._open_step = self._latest_startup, None
        if process.watch is not None and not lightning.hub_types():  # No Trainer, whose start-up this would be.
            process.watch.stop()
            process.watch = None

    def _end_step(self) -> None:
        self._in_step.clear()
        if self._open_step is not None:
            note, self._open_step = self._open_step, None
            self._clocks[self._name].end_step(note)

    def _note_startup(self) -> None:
        if (watch := process.watch) is not None:
            self._latest_startup, watch.loading_is_script = watch.result(), True
        if not self._under_way:
            self._under_way, self._record.startup = True, self._latest_startup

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
