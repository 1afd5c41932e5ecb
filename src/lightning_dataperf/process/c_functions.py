"""Wrapping a function that is written in C, for every reference to it.

Replacing `cv2.imread` would miss `from cv2 import imread`, `loader=cv2.imread` and a default argument. So we change the
function object itself. It holds a pointer to its C code, and a `self` to pass as the first argument. We point the code
at `PyObject_Call`, which takes the same `(self, args, kwargs)`, and make `self` our wrapper.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from lightning_dataperf.compat.lightning import Wrapper
from lightning_dataperf.process.patches import Patches

_TAKES_ARGS_AND_KWARGS = 0x1 | 0x2  # METH_VARARGS | METH_KEYWORDS


class _MethodDef(ctypes.Structure):
    """CPython's `PyMethodDef`, which is part of its stable ABI."""

    _fields_ = (("name", ctypes.c_void_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_void_p))


class _Target(ModuleType):
    """A wrapped function's `self`. With a module there, the function still prints and pickles by its name."""

    def __init__(self, wrapper: Wrapper, original: Any) -> None:
        super().__init__(__name__)
        self.wrapper, self.original = wrapper, original

    # A property, so that a call adds no Python frame of this module to a stack or a traceback.
    __call__ = property(lambda self: functools.partial(self.wrapper, self.original))


def owner_of(function: Any) -> Any:
    """A method's or function's `__self__`, as it is without our patch."""
    owner = function.__self__
    return owner.original.__self__ if isinstance(owner, _Target) else owner


def wrap_builtin(patches: Patches, function: Any, wrapper: Wrapper) -> None:
    """`wrapper` gets a copy of the original function, then its arguments. The function keeps its name and identity."""
    if sys.implementation.name != "cpython" or type(function) is not BuiltinFunctionType:
        raise TypeError(f"{function!r} is not a C function of CPython")
    pointers = (ctypes.c_size_t * 2).from_address(id(function) + object.__basicsize__)
    stock_definition, stock_self = pointers[:]
    if _api("PyCFunction_GetFlags", ctypes.c_int, ctypes.py_object)(function) != _TAKES_ARGS_AND_KWARGS or (
        stock_self != _api("PyCFunction_GetSelf", ctypes.c_size_t, ctypes.py_object)(function)
    ):
        raise TypeError(f"{function!r} is not laid out as we expect")
    copy = _api("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)(stock_definition, stock_self, None)
    definition = _MethodDef.from_buffer_copy(_MethodDef.from_address(stock_definition))
    definition.code = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p).value
    target = _Target(wrapper, copy)
    for kept in (definition, target):  # Never freed: another thread may be inside a call as the patch is removed.
        _api("Py_IncRef", None, ctypes.py_object)(kept)

    def restore(_alive: object = function) -> None:
        pointers[:] = [stock_definition, stock_self]

    pointers[:] = [ctypes.addressof(definition), id(target)]  # One statement, so no thread sees half of it.
    patches.on_remove(restore)


def _api(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A prototype of our own, since the attributes of `ctypes.pythonapi` are shared with other libraries."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))
