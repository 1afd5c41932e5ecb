"""Whether this process is loading a batch only to compare it. Such a load must be neither counted nor cached."""

import contextlib
from collections.abc import Iterator

active = False


@contextlib.contextmanager
def only_checking() -> Iterator[None]:
    global active
    active = True
    try:
        yield
    finally:
        active = False
