"""Writing huge samples on a spare core, since filling the page cache takes half as long as decoding a photograph."""

import mmap
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np
from torch.utils.data import get_worker_info

from lightning_dataperf.cache.storage import entry, mapping
from lightning_dataperf.cache.storage.entry import Entry, PendingEntry
from lightning_dataperf.process import host
from lightning_dataperf.util import memory_files

_MAX_COPIES = 3
_IDLE_EXIT_S, _POLL_S = 0.5, 0.02


class _SampleCopy:
    """Memory that holds one sample until it is written, and for as long as the reader has its private view."""

    def __init__(self, size: int) -> None:
        self.descriptor = memory_files.create("dataperf-sample")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)
        self.buffer = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        self.writing = True
        self.view: Callable[[], object] = lambda: None


class _BackgroundWriter:
    """One thread for each process, which runs only while there are samples to write."""

    _running: bool

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):  # A child may have inherited a view, so no copy is used again.
            os.register_at_fork(after_in_child=self._reset, after_in_parent=lambda: self._copies.clear())

    def write(self, pending: PendingEntry, put: Callable[[PendingEntry], None]) -> Entry | None:
        """Copies the entry, and queues `put(copy)`. Returns a view of the copy, or `None` if the caller must write."""
        if not self._has_spare_core() or (copy := self._free_copy(pending.size)) is None:
            return None
        copied = pending.copied_to(copy.buffer)
        data = mapping.private_view(copy.descriptor, pending.size)
        copy.view = weakref.ref(data if data.base is None else data.base)
        with self._lock:
            if not self._running:
                threading.Thread(target=self._run, name="dataperf-cache-writer").start()
                self._running = True
            self._jobs.put((copy, lambda: put(copied)))
        return entry.parse(data)

    def drain(self) -> None:
        self._jobs.join()

    def _reset(self) -> None:
        self._lock, self._cores = threading.Lock(), 0.0
        self._running = False
        self._jobs: queue.Queue[tuple[_SampleCopy, Callable[[], None]]] = queue.Queue()
        self._copies: list[_SampleCopy] = []

    def _has_spare_core(self) -> bool:
        self._cores = self._cores or host.Host().cores()
        return memory_files.supported() and getattr(get_worker_info(), "num_workers", 1) + 1 <= self._cores

    def _free_copy(self, size: int) -> _SampleCopy | None:
        with self._lock:
            if self._jobs.unfinished_tasks >= _MAX_COPIES:  # The disk cannot keep up, so the caller writes.
                return None
            free = [copy for copy in self._copies if not copy.writing and copy.view() is None]
            if (found := next((copy for copy in free if len(copy.buffer) >= size), None)) is None:
                if free:
                    self._copies.remove(free[0])
                if len(self._copies) >= _MAX_COPIES:
                    return None
                self._copies.append(found := _SampleCopy(size))
            found.writing = True
            return found

    def _run(self) -> None:
        """Not a daemon, so a process finishes its writes before it exits. It frees the copies once it is idle."""
        idle_since = time.monotonic()
        while True:
            try:
                copy, put = self._jobs.get(timeout=_POLL_S)
            except queue.Empty:
                with self._lock:
                    over = time.monotonic() - idle_since > _IDLE_EXIT_S or not threading.main_thread().is_alive()
                    if over and self._jobs.empty():
                        self._running, self._copies = False, []
                        return
                continue
            try:
                put()
            finally:
                copy.writing, idle_since = False, time.monotonic()
                self._jobs.task_done()


writer = _BackgroundWriter()
