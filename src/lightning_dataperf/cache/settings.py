"""A dataset's fingerprint, kept current while the dataset is in use."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lightning_dataperf.cache.fingerprint import Fingerprint, fingerprint
from lightning_dataperf.core.inspection.watch import Contents, Watch

_THOROUGH_LOADS = 2


class Settings:
    def __init__(self, dataset: Any, aliases: dict[bytes, bytes] | None = None) -> None:
        """`aliases` come from the original, if this dataset is a copy."""
        self._dataset, self._pid = dataset, os.getpid()
        self._changed_by_loads: Counter[str] = Counter()
        self._loading: list[None] = []
        self._loads = 0
        self._take(fingerprint(dataset))
        self.digest = (aliases or {}).get(self.found.digest, self.found.digest)

    def aliases(self) -> dict[bytes, bytes]:
        """A copy inherits what loading has changed. This tells it that the settings are the same all the same."""
        self.refresh(thorough=True)
        return {fingerprint(self._dataset).digest if self._changed_by_loads else self.found.digest: self.digest}

    def refresh(self, thorough: bool = False) -> str | None:
        """The name of a setting that the user has changed since the last call, if any."""
        if self._loading:  # In another thread, and its changes are not the user's.
            return None
        new_process, self._pid = self._pid != os.getpid(), os.getpid()
        changes = self._watch.changes(libraries=True, thorough=thorough or new_process)
        # What loading changed just once, such as a default that it filled in, is still the user's to set.
        changed = next((change.label for change in changes if self._changed_by_loads[change.label] < 2), None)
        if changed is None:
            return None
        before = self.found.digest
        self._take(fingerprint(self._dataset))
        if self.found.digest == before:
            return None
        self.digest = self.found.digest
        return changed

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """What a load changes, such as a handle that it opens, is not a setting."""
        self._loading.append(None)
        try:
            yield
        finally:
            self._loads += 1
            changes = self._watch.changes(libraries=True, thorough=self._loads <= _THOROUGH_LOADS)
            self._changed_by_loads.update({change.label for change in changes})
            self._loading.pop()

    def _take(self, found: Fingerprint) -> None:
        for cell in found.cells:
            if isinstance(cell, Contents):
                cell.read()
        self.found, self._watch = found, Watch(found.cells)
