"""Changes to the dataset, by the user or by loading, and where they allow the next batch to be loaded."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.introspect.watch import Change, made_by_a_library
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.placement import needs_a_worker
from lightning_dataperf.loader.planned import PlannedSampler

_MAX_QUIET_NEEDED = 1024
_CHANGES_BEFORE_TELLING = 3


class EditTracker:
    """Holds us to what the user's loader would have done with this dataset.

    With `num_workers=0` the user's loader reads the original, so a worker's copy may stand in only while neither the
    user nor loading changes it. With workers it reads copies taken as the epoch began, so the main process may stand
    in only if loading leaves no trace there.
    """

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._had_workers, self._persistent = loader.num_workers > 0, loader.persistent_workers
        self._seeds_itself = isinstance(loader.sampler, PlannedSampler)
        self.needs_a_worker = needs_a_worker(loader, fetcher.scan)
        self.frozen = False
        """The dataset changed under the user's workers, which would not see that before the next epoch."""
        self.workers_differ = False
        """A worker has set something up in its copy, such as a file that may since have been replaced."""
        self.lazy_generator: str | None = None
        """Where a library made a generator on first use, which the batches since then have drawn from unseeded."""
        self._worker_has_loaded = self._main_has_loaded = False
        self._changes, self._last_changed = 0, ""
        self._quiet, self._quiet_needed = 0, 0
        """Batches since the last change, and how many must pass before workers load again."""
        self._scan_is_current = True
        self._expects_change = False
        """The main process is loading a batch again because it changed a worker's copy."""

    @property
    def main_may_load(self) -> bool:
        return not self._had_workers or (self._worker_has_loaded and not self.needs_a_worker and not self.frozen)

    @property
    def workers_may_load(self) -> bool:
        return self._had_workers or self._quiet >= self._quiet_needed

    @property
    def obstacle(self) -> str | None:
        """Why workers may not load, unless it is a one-off change that will soon have passed."""
        if not self.workers_may_load and self._changes >= _CHANGES_BEFORE_TELLING:
            return f"`{self._last_changed}` keeps changing during the epoch, and workers would each have their own copy"
        return None

    @property
    def keeps_workers(self) -> bool:
        """From one pass to the next, if we see no change."""
        return self._persistent or (self._fetcher.scan.complete and not self.workers_differ)

    def begin_pass(self, have_workers: bool) -> bool:
        """Whether the workers' copies may be out of date."""
        if not have_workers:
            self._fetcher.scan.watch.forget_contents()
        changed = bool(self._all_changes()) or self.frozen
        self.frozen = False
        if changed or not self._scan_is_current:
            self._rescan()
        return changed or not self.keeps_workers

    def before_batch(self, have_workers: bool) -> bool:
        """Whether the user has changed the dataset, so that batches loaded ahead are wrong."""
        if not have_workers:  # With no copy to keep current, one look serves for the user's changes and for loading's.
            self._original_changed()
        if self.frozen or not have_workers:
            return False
        changes = self._fetcher.scan.watch.changes(libraries=True)
        if changes and self._had_workers:
            self.frozen = True
        elif changes:
            self._pause_workers(changes[0])
        return bool(changes) and not self.frozen

    def before_first_worker(self) -> bool:
        """Whether workers may still start. A library object may have opened a connection since we last looked."""
        self._fetcher.scan.watch.forget_contents()
        changes = self._all_changes()
        if not self._had_workers and (own := [change for change in changes if change.own]):
            self._pause_workers(own[0])
            return False
        if changes or not self._scan_is_current:
            self._rescan()
        self._fetcher.scan.watch.read_contents()
        self.workers_differ = False
        return self.workers_may_load

    def after_main_loaded(self, have_workers: bool) -> bool:
        """Whether the dataset changed, so that workers hold an old copy."""
        self._main_has_loaded = True
        if not have_workers:
            return False
        self._fetcher.scan.watch.accept_library_changes()
        return self._original_changed()

    def after_worker_loaded(self, changes: Sequence[Change], first_of_worker: bool) -> Change | None:
        """The change that makes this batch unusable, if loading made one."""
        self.workers_differ |= bool(changes)
        # With no workers of the user's, the original should hold the file, and so open it first.
        may_open = self._had_workers or self._main_has_loaded
        lasting = next((change for change in changes if not (change.opened and may_open)), None)
        if self._had_workers:
            self._worker_has_loaded = True
            self.needs_a_worker |= bool(changes)
            return None if first_of_worker else lasting  # Set-up on first use is the same in every worker.
        if lasting:
            self._pause_workers(lasting)
            self._expects_change = True
        else:
            self._quiet += 1
        return lasting

    def _all_changes(self) -> list[Change]:
        changes = self._fetcher.scan.watch.changes(libraries=True, thorough=True)
        lazy = made_by_a_library(changes)
        if lazy and self._main_has_loaded and not (self._had_workers or self._seeds_itself):
            # Seeding it from now on would make the data depend on when we happened to look.
            self.lazy_generator, self._fetcher.seeds_new_generators = lazy, False
        return changes

    def _original_changed(self) -> bool:
        changes = self._fetcher.scan.watch.changes(libraries=False)
        expected, self._expects_change = self._expects_change, False
        if not changes:
            self._quiet += not expected
            return False
        self.needs_a_worker = self._had_workers
        if expected:
            self._rescan()
        else:
            self._pause_workers(changes[0])
        return True

    def _pause_workers(self, change: Change) -> None:
        """Stay in the main process for a while, twice as long each time that changes come close together."""
        if self._quiet > max(32, 8 * self._quiet_needed):
            self._changes = 0
        self._changes, self._last_changed = self._changes + 1, change.label
        self._quiet, self._quiet_needed = 0, min(1 << min(self._changes - 1, 16), _MAX_QUIET_NEEDED)
        self._scan_is_current = False
        if self._changes.bit_count() == 1:  # The change may have brought a generator or a handle.
            self._rescan()

    def _rescan(self) -> None:
        self._fetcher.rescan()
        self._scan_is_current = True
