"""Keeping glibc from returning memory to the kernel after each sample, and faulting it in again for the next."""

import contextlib
import ctypes
import sys

import numpy as np

HUGE_BYTES = 8 << 20
_HITS_WHEN_FILLED = 16
_BLOCK_BYTES, _KEPT_BLOCKS = 30 << 20, 8


class HeapReserve:
    """While huge samples are being cached, keeps freed memory for the next decode, which offsets the write's cost.

    In the training process it calls no `mallopt`, which cannot be undone. glibc only trims the top of its heap, so an
    untouched block that lies 240 MB up keeps all that is freed below it, until we let go of that block.
    """

    def __init__(self) -> None:
        self._filling, self._hits = False, 0
        self._top_block: np.ndarray | None = None

    def note_huge_miss(self) -> None:
        data = sys.modules.get("torch.utils.data")  # The decode cache may run before the script has imported torch.
        if not self._filling and data is not None and data.get_worker_info() is not None:
            from lightning_dataperf.process import child

            child.keep_large_allocations()
        elif not self._filling:
            with contextlib.suppress(MemoryError):
                _use_the_heap_for_large_blocks()
                blocks = [np.empty(_BLOCK_BYTES, np.uint8) for _ in range(_KEPT_BLOCKS + 1)]
                self._top_block = max(blocks, key=lambda block: block.ctypes.data)
        self._filling, self._hits = True, 0

    def note_hit(self) -> None:
        self._hits += 1
        if self._hits == 1:
            _use_the_heap_for_large_blocks()
        elif self._hits == _HITS_WHEN_FILLED and self._filling:
            self._filling, self._top_block = False, None
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)


def _use_the_heap_for_large_blocks() -> None:
    """glibc does so up to the largest size that it has seen freed, and at most 32 MB. Any decode has this effect."""
    np.empty(31 << 20, np.uint8)
