"""Listing another thread's live frames. Only their code, position and globals may be read, never `f_locals`.

Python 3.11 makes frame objects on demand, and may collect garbage as it does. A collection can let the other thread
run on, and Python then deadlocks or reads a frame that has gone. So each read turns the collector off.
"""

import gc
import itertools
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

_MAX_DEPTH = 400
_BACK = operator.attrgetter("f_back")


def of(thread: int) -> list[FrameType]:
    """Innermost first."""
    frames = [frame] if (frame := _without_gc(sys._current_frames).get(thread)) else []
    # The list is extended from its own items, so that the whole walk is one call into C.
    outer = itertools.takewhile(bool, map(_BACK, itertools.islice(frames, _MAX_DEPTH - 1)))
    _without_gc(partial(frames.extend, outer))
    return frames


def _without_gc(call: Callable[[], Any]) -> Any:
    """`call` must be written in C. Then no other thread runs, or sees the collector off, in between."""
    if sys.version_info[:2] != (3, 11):
        return call()
    results: list[Any] = []
    steps = itertools.chain((gc.isenabled, gc.disable, call), itertools.compress([gc.enable], results))
    try:
        results.extend(map(operator.call, steps))
    except BaseException:
        if results[:1] == [True]:
            gc.enable()
        raise
    return results.pop(2)  # Taken out, since it may hold this very frame: that cycle would keep the user's alive.
