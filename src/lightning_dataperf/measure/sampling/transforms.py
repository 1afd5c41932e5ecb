"""Which objects are transform pipelines, and which of their steps are random.

It reads the objects' classes and `__dict__`s alone, so none of the user's code runs.
"""

import functools
import re
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

from lightning_dataperf.util.walk import attributes

_LIBRARIES = ("torchvision.transforms", "albumentations", "monai.transforms")
_CONTAINER = re.compile(r"Compose|^Sequential$|^(One|Some)Of$|^Random(Apply|Choice|Order)$")
_RANDOM_CONTAINER = re.compile(r"^(One|Some)Of$|^Random(Apply|Choice|Order)$")
_RANDOM_CALL = re.compile(r"(py_)?random(_generator)?|rand(n|int|perm|range)?(_like)?|uniform_?|normal_|rng")
_MAX_NESTING = 8


class Step(NamedTuple):
    """A transform in a pipeline."""

    name: str
    random: bool
    cacheable: bool
    """Neither it nor an earlier step is random."""
    late_or_enlarging: bool = False
    """It is a resize after another step, which the decode cache does not keep."""


def draws(code: CodeType) -> bool:
    """Whether a function names a source of random numbers."""
    return any(map(_RANDOM_CALL.fullmatch, code.co_names))


def is_a_library(module: object) -> bool:
    return str(module).startswith(_LIBRARIES)


def steps_of(container: object) -> list[object]:
    held = attributes(container)
    steps = held.get("transforms")
    return list(steps if isinstance(steps, (list, tuple)) else held.get("_modules", {}).values())


def is_random(step: object, depth: int = 0) -> bool:
    if is_container(step):
        return chooses(step) or (depth < _MAX_NESTING and any(is_random(each, depth + 1) for each in steps_of(step)))
    if type(step) is functools.partial:
        return depth < _MAX_NESTING and is_random(step.func, depth + 1)
    if type(step) is MethodType:
        return is_random(step.__func__, depth)
    if type(step) is FunctionType:
        return _function_draws(step)
    kind: type = type(step)
    wrapped = (each for each in attributes(step).values() if type(each) in (FunctionType, functools.partial))
    return has_random_code(kind) or _is_sometimes_skipped(step) or any(map(is_random, wrapped))  # As in `Lambda`.


def _function_draws(function: FunctionType) -> bool:
    """Outside the libraries, the global functions and classes that it calls count too."""
    names = () if is_a_library(function.__module__) else function.__code__.co_names
    used = list(map(function.__globals__.get, names))
    methods = [vars(each).get("__call__") for each in used if issubclass(type(each), type)]
    return any(draws(each.__code__) for each in (function, *used, *methods) if type(each) is FunctionType)


def chooses(container: object) -> bool:
    return bool(_RANDOM_CONTAINER.search(type(container).__name__)) or _is_sometimes_skipped(container)


def _is_sometimes_skipped(step: object) -> bool:
    return isinstance(chance := attributes(step).get("p"), float) and 0 < chance < 1


def is_container(step: object) -> bool:
    return is_container_class(type(step))


def is_container_class(kind: type) -> bool:
    return any(_CONTAINER.search(base.__name__) for base in kind.__mro__)


@functools.lru_cache(maxsize=256)
def has_random_code(kind: type) -> bool:
    """Inherited methods do not count: a library's base class holds the generator for all its transforms."""
    methods = (getattr(each, "__func__", each) for name, each in vars(kind).items() if name != "__init__")
    own = (each for each in methods if type(each) is FunctionType)
    return any("Rand" in base.__name__ for base in kind.__mro__) or any(map(_function_draws, own))
