"""Walking what a dataset holds, without running any of the user's code. It imports no torch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

MAX_OBJECTS = 2000
_MAX_ITEMS = 32
_PLAIN = (str, bytes, int, float, type(None), ModuleType)


def reachable(root: object, parts: Callable[[Any], Iterable[object]]) -> Iterator[Any]:
    """`root`, its parts, their parts and so on: each once, and the nearest first."""
    found, seen = [root], {id(root)}
    for value in found:
        yield value
        new = {id(part): part for part in parts(value) if id(part) not in seen}
        seen.update(new)
        found += new.values()


def members(value: Any) -> list[object]:
    """What an object holds, other than strings, numbers and modules. Of a long list or dict, only the start."""
    kind = type(value)
    found = [] if issubclass(kind, type) else list(attributes(value).values())
    if kind in (list, tuple):
        found += value[:_MAX_ITEMS]
    elif issubclass(kind, dict):
        found += itertools.islice(dict.values(value), _MAX_ITEMS)
    elif kind is FunctionType:
        found += named_globals(value.__code__, value.__globals__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not yet assigned.
                found.append(cell.cell_contents)
    elif kind is functools.partial:
        found += [value.func, value.args, value.keywords]
    elif kind in (MethodType, BuiltinFunctionType):
        found = [value.__self__]
    return [each for each in found if not issubclass(type(each), _PLAIN)]


def named_globals(code: CodeType, scope: dict[str, Any]) -> list[object]:
    """The objects that the code names, other than functions and classes."""
    values = map(scope.get, code.co_names)
    return [each for each in values if not issubclass(type(each), (*_PLAIN, FunctionType, type))]


def attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except Exception:  # It has none, or is a proxy with its own idea of one.
        return {}
