"""Writable views of a file, which read only the pages that are touched and hold no descriptor."""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_dataperf.process.pages import count_written

MAX_MAPPINGS = 4096
_FAILED = ctypes.c_void_p(-1).value
_live: set[int] = set()


def private_view(descriptor: int, size: int, if_overwritten: Callable[[], object]) -> np.ndarray | None:
    """`if_overwritten` may be called as the view ends. `None` past `MAX_MAPPINGS` live views, or if mapping fails."""
    return _view(descriptor, 0, size, mmap.MAP_PRIVATE, if_overwritten) if len(_live) < MAX_MAPPINGS else None


def shared_view(descriptor: int, offset: int, size: int) -> np.ndarray | None:
    """`None` if it cannot be mapped, as under a limit on address space."""
    return _view(descriptor, offset, size, mmap.MAP_SHARED, None)


def is_overwritten(address: int, size: int) -> bool:
    """Whether two or more quarters of a private view were written to, by a page from each. False off Linux."""
    starts = [(address + size * eighths // 8) // mmap.PAGESIZE * mmap.PAGESIZE for eighths in (1, 3, 5, 7)]
    with contextlib.suppress(OSError):
        return count_written(*((start, mmap.PAGESIZE) for start in starts)) >= 2
    return False


def advise(view: np.ndarray, advice: int) -> None:
    """`madvise`, for a view that starts on a page. The kernel may not know the advice, or may ignore it."""
    _libc().madvise(view.__array_interface__["data"][0], view.nbytes, advice)


def read(descriptor: int, offset: int, size: int, into: np.ndarray | None = None) -> np.ndarray:
    """Shorter than `size` if the file is."""
    data, done = np.empty(size, np.uint8) if into is None else into, 0
    while done < size and (got := os.preadv(descriptor, [data[done:].data], offset + done)):
        done += got
    return data[:done]


class _Mapping:
    """Ends with the last array on it. Python's own `mmap` would hold a descriptor until then."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}


def _view(
    descriptor: int, offset: int, size: int, flags: int, if_overwritten: Callable[[], object] | None
) -> np.ndarray | None:
    if (address := _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)) == _FAILED:
        return None
    _live.add(address)
    weakref.finalize(owner := _Mapping(address, size), _unmap, address, size, if_overwritten).atexit = False
    return np.asarray(owner)


def _unmap(address: int, size: int, if_overwritten: Callable[[], object] | None) -> None:
    if if_overwritten is not None and is_overwritten(address, size):
        if_overwritten()
    _live.discard(address)
    _libc().munmap(address, size)


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return libc
