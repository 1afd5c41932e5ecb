"""A dataset's fingerprint, kept current while the dataset is in use."""

import contextlib
import hashlib
import math
import os
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lightning_dataperf.cache.samples.fingerprint import Fingerprint, fingerprint
from lightning_dataperf.introspect.watch import Contents, Digest, Watch

_THOROUGH_LOADS = 2
_ALLOWANCE_S = 0.1
_PASS_ALLOWANCE_S, _PASS_SHARE = 0.5, 0.01
"""The time that full checks may take at what look like new passes, as a sampler that repeats indices makes many."""
_MAX_TRACKED_INDICES = 1 << 26
_with_unconfirmed: "weakref.WeakSet[LiveFingerprint]" = weakref.WeakSet()


class LiveFingerprint:
    """Notices when the user changes a dataset's settings, and then gives it a new `digest`.

    Large parts of a dataset are checked as each pass begins, but not at every read, so a change there within a pass can
    be noticed late. A sample that is stored between two full checks is unconfirmed, and is dropped if the second one
    finds a change.
    """

    # MONAI's loader seeds all that it reaches through `__dict__`, and would find the dataset's classes in here.
    __slots__ = (
        *("__weakref__", "_changed_by_loads", "_dataset", "_loaded_since_full_check", "_loading", "_loads", "_pid"),
        *("_trust_key", "_unconfirmed", "_watch", "digest", "drop", "found", "hint_edited", "on_change"),
        *("_hint_values", "_hints_digest", "_new_pass", "_pass", "_pass_due", "_read_in_pass"),
    )

    def __init__(self, dataset: Any, trust_key: bool, aliases: dict[bytes, bytes] | None = None) -> None:
        """`aliases` come from the original, if this dataset is a copy."""
        self.on_change: Callable[[str], None] = lambda label: None
        self.drop: Callable[[list[int]], None] = lambda indices: None
        self._dataset, self._trust_key, self._pid = dataset, trust_key, os.getpid()
        self._changed_by_loads: Counter[str] = Counter()
        self._loading: list[None] = []
        self._unconfirmed: list[int] = []
        self._loads, self._loaded_since_full_check = 0, False
        self._read_in_pass = np.zeros(min(len(dataset), _MAX_TRACKED_INDICES) + 1, np.uint8).data
        self._pass, self._new_pass, self._pass_due, self.hint_edited = 1, False, -math.inf, False
        self._start_watching(fingerprint(dataset))
        self.digest = self.found.digest
        if aliases is not None:
            self.digest = aliases.get(self.digest) or self._digest_after({})

    @property
    def state(self) -> bytes:
        """Changes with `digest`, and when a hint says that samples may have changed."""
        return self.digest + self._hints_digest

    def expect_pass(self) -> None:
        """The next `refresh` checks everything, since scripts edit their datasets between epochs."""
        self._new_pass = True

    def note_read(self, index: int) -> None:
        """An index that comes again begins a pass. That shows through wrappers such as `Subset`, and in workers."""
        index %= len(self._read_in_pass)
        if self._read_in_pass[index] == self._pass:
            self._pass, self._new_pass = self._pass % 255 + 1, True
        self._read_in_pass[index] = self._pass

    def aliases(self) -> dict[bytes, bytes]:
        """For a copy: maps the fingerprint that it will compute, with loading's own changes in it, to our digest."""
        self.refresh(thorough=True)
        return {fingerprint(self._dataset).digest if self._changed_by_loads else self.found.digest: self.digest}

    def refresh(self, thorough: bool = False) -> None:
        """Check for changes that the user has made since the last call."""
        if self._loading:  # Another thread is loading, and its changes are not the user's.
            return
        if self._pid != os.getpid():
            self._pid, self._unconfirmed, self._new_pass, self._pass_due = os.getpid(), [], True, -math.inf
        if not self._new_pass or (now := time.monotonic()) < self._pass_due:
            self._look_for_changes(thorough)
            return
        self._new_pass, began = False, time.thread_time()
        self._look_for_changes(thorough=True)
        self._look_at_hints()
        saved_up = max(self._pass_due, now - _PASS_ALLOWANCE_S / _PASS_SHARE)
        self._pass_due = saved_up + (time.thread_time() - began) / _PASS_SHARE

    def confirm(self) -> None:
        """Check the unconfirmed samples now, before another instance or run can read them."""
        if self._unconfirmed and self._pid == os.getpid():
            self.refresh(thorough=True)

    @contextlib.contextmanager
    def loading(self, index: int, to_compare: bool = False) -> Iterator[None]:
        """What a load changes, such as a handle that it opens, is not a setting."""
        if self._loads < _THOROUGH_LOADS and not self._watch.checked_all:
            self.refresh(thorough=True)
        # Only a part that was checked just before the load can have been changed by nothing else.
        thorough = self._watch.checked_all
        self._loading.append(None)
        try:
            yield
        finally:
            self._loads += 1
            if self._loads == 1 or to_compare:  # It may have called a cached function, or counted itself in one.
                self._hint_values = self._read_hints()
            if thorough:
                changes = self._watch.changes(thorough=True)
            else:
                changes = self._watch.quick_changes()
                self._loaded_since_full_check = True
                self._unconfirmed.append(index)
                _with_unconfirmed.add(self)
            self._changed_by_loads.update({change.label for change in changes})
            self._loading.pop()

    def _look_for_changes(self, thorough: bool) -> None:
        changes = self._watch.changes(thorough=thorough)
        if swapped := any(change.swapped_generator for change in changes):
            changes += self._watch.changes(thorough=True)
        labels = (change.label for change in changes if not change.swapped_generator)
        changed = next((label for label in labels if not self._caused_by_loading(label)), None)
        unconfirmed: list[int] = []
        if self._watch.checked_all or changed:
            unconfirmed, self._unconfirmed, self._loaded_since_full_check = self._unconfirmed, [], False
        if changed is not None:
            before = self.found
            self._start_watching(fingerprint(self._dataset))
            if self.found.digest != before.digest or _replaced(before.opaque, self.found.opaque):
                self.digest, self._loads = self._digest_after(before.opaque), 0
                self.drop(unconfirmed)
                self.on_change(changed)
        elif swapped:  # The digest stays: a new fingerprint would have loading's own changes in it.
            self._start_watching(fingerprint(self._dataset))

    def _caused_by_loading(self, label: str) -> bool:
        """A value that loading changed just once, such as a default that it filled in, is still a setting."""
        unwatched = self._loaded_since_full_check and label in self._watch.slow_labels
        return unwatched and self._changed_by_loads[label] >= 2

    def _digest_after(self, opaque_before: dict[str, Any]) -> bytes:
        """The fingerprint says nothing of an opaque object's state, so a new one gets a digest that nobody shares."""
        if _replaced(opaque_before, self.found.opaque) or (self.found.opaque and not self._trust_key):
            return hashlib.sha256(uuid.uuid4().bytes).digest()
        return self.found.digest

    def _start_watching(self, found: Fingerprint) -> None:
        for cell in found.cells:
            if isinstance(cell, (Contents, Digest)):
                cell.read()
        self.found, self._watch = found, Watch(found.cells, _ALLOWANCE_S)
        self._hint_values = self._read_hints()
        self._hints_digest = _digest_of(self._hint_values)

    def _read_hints(self) -> list[object]:
        return [read() for read in self.found.hints]

    def _look_at_hints(self) -> None:
        before, self._hint_values = self._hint_values, self._read_hints()
        if before != self._hint_values:
            self._hints_digest = _digest_of(self._hint_values)
            self.hint_edited = any(old not in (None, new) for old, new in zip(before, self._hint_values, strict=True))


def confirm_all() -> None:
    for settings in list(_with_unconfirmed):
        settings.confirm()


def _digest_of(hint_values: list[object]) -> bytes:
    return hashlib.sha256(ascii(hint_values).encode()).digest()


def _replaced(before: dict[str, Any], after: dict[str, Any]) -> bool:
    return any(before[label] is not after[label] for label in before.keys() & after.keys())
