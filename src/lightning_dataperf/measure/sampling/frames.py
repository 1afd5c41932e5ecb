"""Reading another thread's live frames safely.

Python 3.11 makes frame objects on demand, and may collect garbage as it does. A collection can let the other thread
run on, and Python then deadlocks or reads a frame that has gone. So each read turns the collector off.

On 3.11 and 3.12, `f_locals` frees the values of its previous call. Freeing a large tensor lets the other thread run on,
and Python then reads a frame that has gone. So there, variables are read straight from the frame's slots.
"""

import contextlib
import ctypes
import gc
import itertools
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, FrameType
from typing import Any

_MAX_DEPTH = 400
_BACK, _SLOTS = operator.attrgetter("f_back"), operator.attrgetter("running.contents.slots")
_MAX_VARIABLES = 256
_HAS_SAFE_LOCALS = sys.version_info[:2] not in ((3, 11), (3, 12))


class _InterpreterFrame(ctypes.Structure):
    """CPython's `_PyInterpreterFrame`, which has this layout in both 3.11 and 3.12."""

    _fields_ = (
        ("pointers", ctypes.c_void_p * 8),
        ("flags", ctypes.c_int * 2),
        ("slots", ctypes.py_object * _MAX_VARIABLES),
    )


class _FrameObject(ctypes.Structure):
    """The start of CPython's `PyFrameObject`."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("back", ctypes.c_void_p),
        ("running", ctypes.POINTER(_InterpreterFrame)),
    )


def of(thread: int) -> list[FrameType]:
    """Innermost first."""
    frames = [frame] if (frame := _without_gc(sys._current_frames).get(thread)) else []
    # The list is extended from its own items, so that the whole walk is one call into C.
    outer = itertools.takewhile(bool, map(_BACK, itertools.islice(frames, _MAX_DEPTH - 1)))
    _without_gc(partial(frames.extend, outer))
    return frames


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's arguments and its other local variables, as far as they are set."""
    if _HAS_SAFE_LOCALS:
        return dict(frame.f_locals)
    return {name: value for slot, name in enumerate(_names(frame)) for value in _read(frame, slot)}


def variable(frame: FrameType, name: str) -> Any:
    """`None` if it is not set."""
    if _HAS_SAFE_LOCALS:
        return frame.f_locals.get(name)
    names = _names(frame)
    return next(iter(_read(frame, names.index(name))), None) if name in names else None


def _names(frame: FrameType) -> list[str]:
    """In the order of their slots."""
    return list(dict.fromkeys(frame.f_code.co_varnames + frame.f_code.co_cellvars))[:_MAX_VARIABLES]


def _read(frame: FrameType, slot: int) -> tuple[Any, ...]:
    """The slot's value, or nothing. One call into C follows the pointers and takes a reference, under the GIL."""
    reader = map(operator.itemgetter(slot), map(_SLOTS, [_FrameObject.from_address(id(frame))]))
    with contextlib.suppress(ValueError):  # The slot or its cell is empty.
        value = _without_gc(partial(next, reader))
        return (value.cell_contents if type(value) is CellType else value,)
    return ()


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
