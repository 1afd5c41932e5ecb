"""Noticing that a call warns, whatever the user's filters then do with the warning."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from lightning_dataperf.process.patches import Patches


@contextlib.contextmanager
def watch() -> Iterator[list[object]]:
    """Yields a list that gains the categories of this thread's warnings, which still take their usual course.

    `catch_warnings` would swallow other threads' warnings, and make Python repeat those that it shows only once.
    """
    watcher, filters = _Watcher(), warnings.filters
    rule = ("ignore", None, watcher, None, 0)
    filters.insert(0, rule)  # type: ignore[attr-defined]
    try:
        with Patches() as patches:
            patches.wrap(warnings, "warn", watcher.warn)
            yield watcher.seen
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(rule)  # type: ignore[attr-defined]


class _Watcher:
    """Sees warnings from C code as a filter's category. Repeats skip the filters, so it wraps `warn` too."""

    def __init__(self) -> None:
        self._thread, self.seen = threading.get_ident(), list[object]()

    def __subclasscheck__(self, category: object) -> bool:
        """An `ImportWarning` is about Python's import hooks, which lhotse consults at every load, and not the data."""
        if threading.get_ident() == self._thread and category is not ImportWarning:
            self.seen.append(category)
        return False

    def warn(
        self, inner: Callable[..., None], message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kw: Any
    ) -> None:
        self.__subclasscheck__(category)
        # One more level for this frame, unless it takes the place of a caller that is skipped by its prefix.
        inner(message, category, max(stacklevel, 1) + (not kw.get("skip_file_prefixes")), *args, **kw)


def writes_by_this_thread() -> bytes:
    """libjpeg and libpng print their warnings straight to stderr. Linux counts each thread's writes; elsewhere b''."""
    try:
        descriptor = os.open("/proc/thread-self/io", os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 512).partition(b"syscw:")[2].partition(b"\n")[0]
    finally:
        os.close(descriptor)
