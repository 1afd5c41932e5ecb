"""What a job does when its cache is full or fails: it says so once, and goes on without storing."""

import contextlib
import errno
import logging
import time

from lightning_dataperf.cache.storage.counts import SharedCounts
from lightning_dataperf.cache.storage.entry import PendingEntry
from lightning_dataperf.cache.storage.store import Key, Store
from lightning_dataperf.util.log import say, size, warn_fallback

_RETRY_AFTER_FAULT_S = 30.0
_NO_SPACE = (errno.EDQUOT, errno.ENOSPC)


class StoreGuard:
    """Every write of one process goes through here. `name` is the cache's, in messages."""

    def __init__(self, name: str, counts: SharedCounts, max_bytes: int | None) -> None:
        self._name, self._counts, self._max_bytes, self._retry_at = name, counts, max_bytes, 0.0

    def may_write(self) -> bool:
        """After a full disk no worker writes again, so the space that we gave back stays free."""
        return not self._counts.is_set("no_space") and time.monotonic() >= self._retry_at

    def put(self, store: Store[Key], key: Key, pending: PendingEntry) -> bool:
        """Whether it is stored. This raises nothing."""
        try:
            if not (stored := store.put(key, pending, self._max_bytes)) and self._counts.first_time("full"):
                limit = "the free space, which it leaves half of" if self._max_bytes is None else "`max_bytes`"
                message = (
                    f"{self._name} is full at {store.describe_entries()} ({size(store.size().bytes)}), by {limit}."
                )
                say(f"{message} The rest loads as before.", level=logging.WARNING)
            return stored
        except Exception as error:
            self._retry_at = time.monotonic() + _RETRY_AFTER_FAULT_S
            if isinstance(error, OSError) and error.errno in _NO_SPACE and self._counts.first_time("no_space"):
                with contextlib.suppress(OSError):
                    store.give_space_back(error)
            if not isinstance(error, TimeoutError):  # Another process is listing a large cache, or is suspended.
                self.fail(error)
            return False

    def fail(self, error: Exception, consequence: str | None = None) -> None:
        if self._counts.first_time("fault"):
            warn_fallback(consequence or f"{self._name} failed, so what it lacks loads as before", error)
