"""Where the dataset may be read right now: in workers, in the main process, or both."""

from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.compat import lightning
from lightning_dataperf.introspect.watch import Change
from lightning_dataperf.loader.reader import Reader
from lightning_dataperf.loader.safety.eligibility import dataset_obstacle

_MAX_QUIET_NEEDED = 1024
_CHANGES_BEFORE_TELLING = 3


def needs_a_worker(loader: DataLoader[Any], reader: Reader) -> bool:
    """Whether the user's code may count on running in a worker, as it always has."""
    initialises = loader.worker_init_fn is not None and not lightning.seeds_only(loader.worker_init_fn)
    return loader.num_workers > 0 and (initialises or "get_worker_info" in reader.survey.names)


class Guard:
    """Holds us to what the user's loader would have done with this dataset.

    With `num_workers=0` the user's loader reads the one true dataset, so a worker's copy stands in only while neither
    the user nor the loading changes it. With workers it reads copies taken as the epoch began, so the main process
    stands in only if loading leaves no trace there.
    """

    def __init__(self, loader: DataLoader[Any], reader: Reader) -> None:
        self._reader = reader
        self._had_workers = loader.num_workers > 0
        self._persistent = loader.persistent_workers
        self.needs_a_worker = needs_a_worker(loader, reader)
        self._seen_clean_batch = False
        self._changes = 0
        self._quiet, self._quiet_needed = 0, 0
        self._surveyed, self._repeating = True, False
        self.frozen = False
        """The dataset changed under the user's workers, which would not see that before the next epoch."""
        self.workers_differ = False
        """A worker has set something up in its copy, such as a file that may since have been replaced."""
        self._restless, self._main_has_loaded = "", False

    @property
    def main_may_load(self) -> bool:
        return not self._had_workers or (self._seen_clean_batch and not self.needs_a_worker and not self.frozen)

    @property
    def workers_may_load(self) -> bool:
        return self._had_workers or (self._quiet >= self._quiet_needed and not self.obstacle)

    @property
    def obstacle(self) -> str | None:
        """Why workers may not load, unless it is a one-off change that will soon have passed."""
        if self._quiet < self._quiet_needed and self._changes >= _CHANGES_BEFORE_TELLING:
            return f"`{self._restless}` keeps changing during the epoch, and workers would each have their own copy"
        return dataset_obstacle(self._reader.survey, self._had_workers)

    @property
    def keeps_workers(self) -> bool:
        """From one pass to the next, if we see no change."""
        return self._persistent or (self._reader.survey.complete and not self.workers_differ)

    def begin_pass(self, have_workers: bool) -> bool:
        """Whether the workers' copies may be out of date."""
        survey = self._reader.survey
        if not have_workers:
            survey.watch.forget_contents()
        changed = bool(survey.watch.changes(libraries=True, thorough=True)) or self.frozen
        self.frozen = False
        if changed or not self._surveyed:
            self._resurvey()
        return changed or not self.keeps_workers

    def before_batch(self, have_workers: bool) -> bool:
        """Whether the user has changed the dataset, so that batches loaded ahead are wrong."""
        if not have_workers:  # With no copy to keep current, one look serves for the user's changes and for loading's.
            self._look_at_original()
        if self.frozen or not have_workers:
            return False
        changes = self._reader.survey.watch.changes(libraries=True)
        if changes and self._had_workers:
            self.frozen = True
        elif changes:
            self._unsettle(changes[0])
        return bool(changes) and not self.frozen

    def before_first_worker(self) -> bool:
        """Whether workers may still start. A library object may have opened a connection since we last looked."""
        self._reader.survey.watch.forget_contents()
        changes = self._reader.survey.watch.changes(libraries=True, thorough=True)
        if not self._had_workers and (own := [change for change in changes if change.own]):
            self._unsettle(own[0])
            return False
        if changes or not self._surveyed:
            self._resurvey()
        self._reader.survey.watch.read_contents()
        self.workers_differ = False
        return self.workers_may_load

    def after_main_loaded(self, have_workers: bool) -> bool:
        """Whether the dataset changed, so that workers hold an old copy."""
        self._main_has_loaded = True
        if not have_workers:
            return False
        self._reader.survey.watch.accept_library_changes()
        return self._look_at_original()

    def _look_at_original(self) -> bool:
        changes = self._reader.survey.watch.changes(libraries=False)
        repeating, self._repeating = self._repeating, False
        if not changes:
            self._quiet += not repeating
            return False
        self.needs_a_worker = self._had_workers
        if repeating:  # The change that a worker has just reported, made again where it counts.
            self._resurvey()
        else:
            self._unsettle(changes[0])
        return True

    def after_worker_loaded(self, changes: tuple[Change, ...], first_of_worker: bool) -> Change | None:
        """The change that makes this batch unusable, if loading made one."""
        self.workers_differ |= bool(changes)
        # With no workers of the user's, the original should hold the file, and so open it first.
        may_open = self._had_workers or self._main_has_loaded
        real = next((change for change in changes if not (change.opened and may_open)), None)
        if self._had_workers:
            self._seen_clean_batch = True
            self.needs_a_worker |= bool(changes)
            return None if first_of_worker else real  # Set-up on first use is the same in every worker.
        if real:
            self._unsettle(real)
            self._repeating = True
        else:
            self._quiet += 1
        return real

    def _unsettle(self, change: Change) -> None:
        """Stay in the main process for a while, twice as long each time that changes come close together."""
        if self._quiet > max(32, 8 * self._quiet_needed):
            self._changes = 0
        self._changes += 1
        self._quiet, self._quiet_needed = 0, min(1 << min(self._changes - 1, 16), _MAX_QUIET_NEEDED)
        self._surveyed = False
        if self._changes & (self._changes - 1) == 0:  # The change may have brought a generator or a handle.
            self._resurvey()
        self._restless = change.label

    def _resurvey(self) -> None:
        self._reader.resurvey()
        self._surveyed = True
