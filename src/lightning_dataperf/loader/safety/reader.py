"""Whether a loader with no workers may have them: only while it shows itself a pure reader.

The stock loader reads the dataset itself, at the moment when the loop asks for a batch. A worker reads a copy, earlier.
That is the same only if workers give what the main process gives, loading has no other effect, and nothing that loading
reads has changed since the copy was made.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_dataperf.introspect.arrays import array_cells
from lightning_dataperf.introspect.watch import Cell, Watch
from lightning_dataperf.loader.executors.base import Result, Task
from lightning_dataperf.loader.executors.launchers import start_context
from lightning_dataperf.loader.fetch import Fetcher, OnSample
from lightning_dataperf.loader.placement import dataset_obstacle
from lightning_dataperf.loader.safety.check import TIME_LIMIT_S, Check, Reference
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.loader.safety.leaves import LoadDigests
from lightning_dataperf.loader.seeds import LoaderSeeds
from lightning_dataperf.process.side_effects import FileState

_SHARE_OF_LOADING = 0.03
_SAVED_UP_S = 0.05  # So that a pass with few batches, or with long steps, checks everything.


class PureReader:
    """For one pass. `may_use_workers` is the question, and the other methods show it what happens."""

    def __init__(
        self,
        loader: DataLoader[Any],
        fetcher: Fetcher,
        named: dict[str, Any],
        evidence: Evidence,
        seeds: LoaderSeeds,
        warn: Callable[[str], None],
        upcoming: Callable[[], list[Any]],
    ) -> None:
        """`upcoming` gives the indices of batches that are yet to be loaded, and so are in no memo."""
        self._upcoming = upcoming
        self._loader, self._named, self._evidence, self._seeds, self._warn = loader, named, evidence, seeds, warn
        self.fetcher = fetcher
        """With a scan of the dataset as workers would get it."""
        self.objection: str | None = None
        """Why the rest of this pass loads in the main process. One that is for ever is in `evidence`."""
        self._forks = start_context(loader.multiprocessing_context).get_start_method() == "fork"
        self._check: tuple[Check, Reference] | None = None
        self._watch: Watch | None = None
        self._file_checks_s = _SAVED_UP_S
        self._wanted = False

    def may_use_workers(self, wait: bool) -> bool:
        """Ask before each batch for which they are wanted. Unless we `wait`, the answer is no while probes start."""
        self._wanted = True
        if self.objection or self._evidence.obstacle:
            return False
        if self._check is not None and (wait or self._check[0].ready()):
            self._finish_check()
        if self._watch is not None:
            self._look_for_changes(self._watch)
        elif self._is_proven:
            self._refresh()
        return self._is_proven and not (self.objection or self._evidence.obstacle)

    def check_before_loading(self, indices: Any) -> None:
        """A library may have state that we cannot see. If that shows now, the loader can have the stock bytes."""
        evidence = self._evidence
        if self._forks and self.fetcher.scan.library and not (evidence.checked or evidence.obstacle):
            Check(self._loader, self.fetcher, self._named, evidence).run([indices])

    def load_here(self, task: Task, load: Callable[[Task, bool, OnSample | None], Result], first: bool) -> Result:
        """Load in the main process. If the check needs a batch to compare workers with, this is that batch.

        A dataset that draws random numbers is compared at the run's `first` batch. If a worker's single thread rounds
        it differently, the main process goes on with one thread too, and the data does not depend on the tuner.
        """
        rounding_unknown = first and self._forks and torch.get_num_threads() > 1 and not self._seeds.one_thread
        needed = not (self._is_proven or self._check or self.objection or self._evidence.obstacle)
        if not (needed and (self._wanted or rounding_unknown) and self._refresh()):
            result = load(task, self._seeds.one_thread, None)
            if self._watch is not None:
                self._watch.accept_library_changes()
            return result
        digests = LoadDigests(TIME_LIMIT_S)
        result = load(task, self._seeds.one_thread, digests.add_sample)
        changes = self.fetcher.note(self.fetcher.scan.watch.changes(thorough=True))
        # A change that the first batch makes may be set-up, so the next batch decides.
        if changed := next((each.label for each in changes if each.own and not each.opened), None):
            self.objection = None if first else _changed_by_loading(changed)
        elif result.error is None and (self._wanted or result.drew_from) and self._refresh():
            digests.add_batch(result.batch)
            self._check = (
                Check(self._loader, self.fetcher, self._named, self._evidence),
                Reference(task.indices, task.seed, digests),
            )
            may_be_rounding = rounding_unknown and bool(result.drew_from)
            if self._check[0].ready() or may_be_rounding:
                self._finish_check(may_be_rounding)
        return result

    def workers_started(self) -> None:
        scan = self.fetcher.scan
        self._watch = Watch(
            [
                Cell("torch's mode or the working directory", True, _context),
                *scan.cells,
                *array_cells(scan.arrays, self._forks),
            ],
            _SAVED_UP_S,
        )

    def accepts(self, result: Result) -> bool:
        """Whether a worker's batch is what the main process would load now."""
        effects = result.effects
        if self._watch is not None:
            self._watch.earn(_SHARE_OF_LOADING * result.cost.wall_s)
        self._file_checks_s = min(self._file_checks_s + _SHARE_OF_LOADING * result.cost.wall_s, _SAVED_UP_S)
        if effects.forbidden:
            self._evidence.obstacle = f"loading {effects.forbidden}"
        elif changed := effects.changed or effects.made_generator:
            self.objection = _changed_by_loading(changed)
        elif effects.files_read and self._file_checks_s > 0:
            began = time.perf_counter()
            if edited := next((each.path for each in effects.files_read if FileState.of(each.path) != each), None):
                self.objection = f"the file `{edited}` changed during the epoch"
            self._file_checks_s -= time.perf_counter() - began
        return not (self.objection or self._evidence.obstacle)

    def workers_stopping(self) -> None:
        """The last look, for a change whose turn has not come."""
        watch, self._watch = self._watch, None
        if watch is not None and not (watch.checked_all or self.objection):
            self._look_for_changes(watch, thorough=True)

    def close(self) -> None:
        if self._check is not None:
            self._check[0].close()
            self._check = None

    @property
    def _is_proven(self) -> bool:
        return self._evidence.matches_main or self.fetcher.only_indexes

    def _refresh(self) -> bool:
        """Whether the dataset, as it is now, can be given to other processes."""
        self.fetcher = self.fetcher.refreshed()
        self._evidence.obstacle = self._evidence.obstacle or dataset_obstacle(self._loader, self.fetcher.scan)
        return self._evidence.obstacle is None

    def _finish_check(self, may_be_rounding: bool = False) -> None:
        assert self._check is not None
        (check, reference), self._check = self._check, None
        check.run([*self._upcoming(), reference.indices], reference)
        if check.change:
            self.objection = _changed_by_loading(check.change)
        elif check.differs_from_main and may_be_rounding:
            self._seeds.one_thread = True
        elif check.differs_from_main:
            self._evidence.obstacle = (
                f"`{check.differs_from_main}` differs in a worker: it depends on its process, or would round "
                "differently on a worker's single thread. If that does not matter to you, pass `num_workers=1`"
            )

    def _look_for_changes(self, watch: Watch, thorough: bool = False) -> None:
        on_time = watch.checked_all
        if not (changes := watch.quick_changes()):
            changes = watch.slow_changes(thorough=thorough)
            if changes and not on_time:
                self._warn(
                    f"`{changes[0].label}` changed during the epoch, and is too large to check at every batch. The "
                    "last few batches may have its old values. Pass `max_workers=0` if every edit must show at once."
                )
        self.fetcher.note(changes)
        if self.fetcher.change is not None:
            self.objection = f"`{self.fetcher.change.label}` changed during the epoch"


def _context() -> tuple[object, ...]:
    return torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), os.getcwd()


def _changed_by_loading(label: str) -> str:
    return f"loading changes `{label}`, and workers would each have their own copy"
