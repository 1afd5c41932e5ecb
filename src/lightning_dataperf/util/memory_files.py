"""Files that have no name and live in memory."""

import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Callable

_CLOSE_ON_EXEC = 1


def supported() -> bool:
    return _memfd_create() is not None


def create(name: str) -> int:
    """Its descriptor. Off Linux it is a deleted file on disk."""
    if (function := _memfd_create()) is None:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    if (descriptor := function(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


@functools.cache
def _memfd_create() -> Callable[[bytes, int], int] | None:
    """From libc, since the Pythons of conda and uv are built against one so old that `os` lacks it."""
    return getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if sys.platform == "linux" else None
