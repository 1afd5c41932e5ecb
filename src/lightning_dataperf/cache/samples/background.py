"""Writing huge samples on a spare core, since filling the page cache takes half as long as decoding a photograph."""

import os
import threading
from collections.abc import Callable

from torch.utils.data import get_worker_info

from lightning_dataperf.cache.storage import buffers, entry
from lightning_dataperf.cache.storage.entry import Entry, PendingEntry
from lightning_dataperf.process import host

HUGE_BYTES = 8 << 20
_THREAD = "dataperf-cache-writer"
_MAX_COPIES = 5
"""Past this, the disk cannot keep up or the program holds its samples, so the caller writes."""


class _BackgroundWriter:
    """Each write has a thread. They are no daemons, so a process finishes its writes before it exits."""

    _cores: float

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def write(self, pending: PendingEntry, put: Callable[[PendingEntry], None]) -> Entry | None:
        """Starts `put` on one copy of the entry, and returns another. `None` if the caller must write."""
        buffers.keep_freed_memory_in_worker()
        self._cores = self._cores or host.Host().cores()
        if getattr(get_worker_info(), "num_workers", 1) + 1 > self._cores:
            return None
        ours, theirs = (self.copies.lend(pending.size, _MAX_COPIES) for _ in range(2))
        if ours is None or theirs is None:
            return None
        thread = threading.Thread(target=put, args=(pending.copied_to(ours),), name=_THREAD, daemon=False)
        theirs[:] = ours
        found = entry.parse(theirs)
        thread.start()
        return found

    def drain(self) -> None:
        for thread in threading.enumerate():
            if thread.name == _THREAD and thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _reset(self) -> None:
        self.copies, self._cores = buffers.Buffers(), 0.0


writer = _BackgroundWriter()
