"""Numbered locks among the threads and processes of a machine. The kernel frees those of a process that dies."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator

_MIN_SLEEP_S, _MAX_SLEEP_S = 0.00005, 0.005
_held: dict[tuple[int, int, int], object] = {}


@contextlib.contextmanager
def lock(descriptor: int, number: int, timeout_s: float) -> Iterator[bool]:
    """Yields whether we have it. The wait is bounded, since its holder may be a job that is suspended."""
    if sys.platform == "win32":  # It has no such locks, so each process does the work itself.
        yield True
        return
    import fcntl

    # The kernel's locks belong to a process, so `_held` excludes its other threads.
    key, token = (os.getpid(), os.fstat(descriptor).st_ino, number), object()
    deadline, sleep_s, locked = time.monotonic() + timeout_s, _MIN_SLEEP_S, False
    try:
        while not (locked := _held.setdefault(key, token) is token and _try_lock(descriptor, number)):
            if time.monotonic() >= deadline:
                break
            time.sleep(sleep_s)
            sleep_s = min(2 * sleep_s, _MAX_SLEEP_S)
        yield locked
    finally:
        if _held.get(key) is token:
            with contextlib.suppress(OSError):
                fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, number)
            del _held[key]


def _try_lock(descriptor: int, number: int) -> bool:
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
    except OSError as error:  # On a file system with no locks, waiting would bring none.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
