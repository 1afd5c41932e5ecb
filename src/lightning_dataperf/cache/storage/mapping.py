"""Writable views of a file, which read only the pages that are touched and hold no descriptor."""

import ctypes
import functools
import mmap
import os
from typing import Any

import numpy as np

MAX_MAPPINGS = 4096
_FAILED = ctypes.c_void_p(-1).value


class _Pages:
    """A mapping that ends with the last array on it. Python's own `mmap` would hold a descriptor until then."""

    live: set[int] = set()  # noqa: RUF012

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self._unmap, self._address = functools.partial(_libc().munmap, address, size), address
        self.live.add(address)

    def __del__(self) -> None:
        self.live.discard(self._address)
        self._unmap()


def private_view(descriptor: int, size: int) -> np.ndarray:
    """Past `MAX_MAPPINGS` live views, or if mapping fails, this returns a copy."""
    if len(_Pages.live) < MAX_MAPPINGS:
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
        if address != _FAILED:
            return np.asarray(_Pages(address, size))
    return read(descriptor, 0, size)


def shared_view(descriptor: int, offset: int, size: int) -> np.ndarray | None:
    """`None` if it cannot be mapped, as under a limit on address space."""
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
    return None if address == _FAILED else np.asarray(_Pages(address, size))


def advise(view: np.ndarray, advice: int) -> None:
    """`madvise`, for a view that starts on a page. The kernel may not know the advice, or may ignore it."""
    _libc().madvise(view.__array_interface__["data"][0], view.nbytes, advice)


def read(descriptor: int, offset: int, size: int) -> np.ndarray:
    """Shorter than `size` if the file is."""
    data, done = np.empty(size, np.uint8), 0
    while done < size and (got := os.preadv(descriptor, [data[done:].data], offset + done)):
        done += got
    return data[:done]


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return libc
