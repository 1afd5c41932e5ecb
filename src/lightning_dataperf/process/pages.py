"""Which of this process's pages it has written to, from Linux's page map."""

import mmap
import os

import numpy as np

_EXCLUSIVE, _FILE_BACKED = 0x01, 0x20  # Bits 56 and 61 of a page's record.


def count_written(*spans: tuple[int, int]) -> int:
    """Of the whole pages in each `(address, size)`, those that are shared with neither a file nor a fork.

    Raises `OSError` where there is no page map.
    """
    records = b""
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        for address, size in spans:
            first, end = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
            records += os.pread(file.fileno(), 8 * max(end - first, 0), 8 * first)
    return int(np.count_nonzero(np.frombuffer(records, np.uint8)[7::8] & (_EXCLUSIVE | _FILE_BACKED) == _EXCLUSIVE))
