"""Memory that is used again for the next large entry, since faulting in fresh pages takes longer than filling them."""

import functools
import math
import os
import sys
import weakref
from collections import deque

import numpy as np

_MAX_IDLE_BYTES = 256 << 20
"""Of buffers that do not fit the entry at hand."""


class Buffers:
    """Lends arrays. Each one's memory comes back once the last view of it has gone."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque()
        self._lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def lend(self, size: int, most: float = math.inf) -> np.ndarray | None:
        """`None` if `most` are lent already."""
        if len(self._lent) >= most:
            return None
        block = self._block(size)
        loan = self._lent[id(block)] = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(loan, self._idle.appendleft, block).atexit = False
        return loan

    def clear(self) -> None:
        self._idle.clear()

    def _block(self, size: int) -> np.ndarray:
        """Each step on the deque is atomic, so threads and the garbage collector need no lock."""
        unfit_bytes = 0
        for _ in range(len(self._idle)):
            try:
                block = self._idle.popleft()
            except IndexError:
                break
            if size <= len(block) <= 2 * size:
                return block
            if (unfit_bytes := unfit_bytes + len(block)) <= _MAX_IDLE_BYTES:
                self._idle.append(block)
        return np.empty(size + size // 8, np.uint8)  # The next entry may be a little larger.


def keep_freed_memory_in_worker() -> None:
    """For the decoders' and transforms' own arrays. It cannot be undone, so the training process is left as it is."""
    data = sys.modules.get("torch.utils.data")  # The decode cache may run before the script has imported torch.
    if hasattr(data, "get_worker_info") and data.get_worker_info() is not None:  # type: ignore[union-attr]
        _keep_freed_memory(os.getpid())


@functools.cache
def _keep_freed_memory(pid: int) -> None:
    from lightning_dataperf.process import child

    child.keep_large_allocations()
