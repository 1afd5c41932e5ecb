"""Keeping glibc from handing memory back after each sample, and faulting it in again for the next."""

import contextlib
import ctypes

import numpy as np
from torch.utils.data import get_worker_info

from lightning_dataperf.process import child

_HITS_TO_SETTLE = 16
_LARGEST_THRESHOLD_BYTES = 31 << 20
_KEPT_WHILE_FILLING_BYTES, _KEPT_BY_GLIBC_BYTES = 256 << 20, 64 << 20


class Heap:
    def __init__(self) -> None:
        self._keeping, self._hits = False, 0

    def note_huge_miss(self) -> None:
        """This pays for the write."""
        if not self._keeping:
            if get_worker_info() is None:
                child.keep_some_allocations(_KEPT_WHILE_FILLING_BYTES)
            else:
                child.keep_large_allocations()
        self._keeping, self._hits = True, 0

    def note_hit(self) -> None:
        self._hits += 1
        if self._hits == 1:
            # glibc keeps blocks up to the largest size that it has seen freed. A decode would have shown it one.
            np.empty(_LARGEST_THRESHOLD_BYTES, np.uint8)
        elif self._hits == _HITS_TO_SETTLE and self._keeping:
            self._keeping = False
            if get_worker_info() is None:
                child.keep_some_allocations(_KEPT_BY_GLIBC_BYTES)
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)
