"""Which step of a transform pipeline a stack is in, and whether that step is random.

It reads the objects' classes and `__dict__`s alone, so none of the user's code runs.
"""

import functools
import math
import re
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from lightning_dataperf.measure.sampling.frames import variable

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
    """It is resizing a Pillow picture in a way that the decode cache does not keep."""


def step_in(live: list[FrameType]) -> Step | None:
    """`live` has the dataset's frames, innermost first."""
    called = _called(live)
    containers = [number for number, each in enumerate(called) if _is_container(each)]
    if not containers:
        alone = next((each for each in called if str(type(each).__module__).startswith(_LIBRARIES)), None)
        if alone is None:
            return None
        return Step(type(alone).__name__, _is_random(alone), not _is_random(alone), _enlarges(live))
    if containers[-1] + 1 == len(called):  # The container's own code.
        return None
    inner = called[containers[-1] + 1 :]
    step = next((each for each in inner if type(each) is not FunctionType), inner[0])  # A function may only pass it on.
    random = any(map(_is_random, inner)) or any(_chooses(called[number]) for number in containers)
    earlier = [each for number in containers for each in _steps_before(called[number], called[number + 1])]
    name = step.__name__ if type(step) is FunctionType else type(step).__name__
    not_kept = name == "Resize" and (bool(earlier) or _enlarges(live))
    return Step(name, random, not (random or any(map(_is_random, earlier))), not_kept)


def draws(code: CodeType) -> bool:
    """Whether a function names a source of random numbers."""
    return any(map(_RANDOM_CALL.fullmatch, code.co_names))


def _called(live: list[FrameType]) -> list[object]:
    """The objects that are being called, outermost first, and any plain function that is a container's step."""
    called: dict[int, object] = {}
    functions: dict[int, object] = {}
    for frame in reversed(live):
        code = frame.f_code
        if (one := functions.get(id(code))) is None and code.co_name in ("__call__", "forward") and code.co_argcount:
            one = variable(frame, code.co_varnames[0])
        if one is not None and id(one) not in called:
            called[id(one)] = one
            steps = _steps(one) if _is_container(one) else ()
            functions = {id(each.__code__): each for each in steps if type(each) is FunctionType}
    return list(called.values())


def _enlarges(live: list[FrameType]) -> bool:
    for frame in live:
        if frame.f_code.co_name == "resize" and frame.f_globals.get("__name__") == "PIL.Image":
            sizes = (_attributes(variable(frame, "self")).get("_size"), variable(frame, "size"))
            if all(type(size) is tuple and [*map(type, size)] == [int, int] for size in sizes):
                return bool(math.prod(sizes[0]) <= math.prod(sizes[1]))  # type: ignore[arg-type]
    return False


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _steps(container: object) -> list[object]:
    attributes = _attributes(container)
    steps = attributes.get("transforms")
    return list(steps if isinstance(steps, (list, tuple)) else attributes.get("_modules", {}).values())


def _steps_before(container: object, step: object) -> list[object]:
    steps = _steps(container)
    return steps[: next((number for number, each in enumerate(steps) if each is step), len(steps))]


def _is_random(step: object, depth: int = 0) -> bool:
    if _is_container(step):
        return _chooses(step) or (depth < _MAX_NESTING and any(_is_random(each, depth + 1) for each in _steps(step)))
    if type(step) is functools.partial:
        return depth < _MAX_NESTING and _is_random(step.func, depth + 1)
    if type(step) is FunctionType:
        return _function_draws(step)
    kind: type = type(step)
    wrapped = (each for each in _attributes(step).values() if type(each) in (FunctionType, functools.partial))
    return _has_random_code(kind) or _is_sometimes_skipped(step) or any(map(_is_random, wrapped))  # As in `Lambda`.


def _function_draws(function: FunctionType) -> bool:
    """Outside the libraries, the global functions that it calls count too."""
    names = () if str(function.__module__).startswith(_LIBRARIES) else function.__code__.co_names
    helpers = (each for each in map(function.__globals__.get, names) if type(each) is FunctionType)
    return draws(function.__code__) or any(draws(each.__code__) for each in helpers)


def _chooses(container: object) -> bool:
    return bool(_RANDOM_CONTAINER.search(type(container).__name__)) or _is_sometimes_skipped(container)


def _is_sometimes_skipped(step: object) -> bool:
    return isinstance(chance := _attributes(step).get("p"), float) and 0 < chance < 1


def _is_container(step: object) -> bool:
    return any(_CONTAINER.search(base.__name__) for base in type(step).__mro__)


@functools.lru_cache(maxsize=256)
def _has_random_code(kind: type) -> bool:
    """Inherited methods do not count: a library's base class holds the generator for all its transforms."""
    methods = (getattr(each, "__func__", each) for name, each in vars(kind).items() if name != "__init__")
    own = (each for each in methods if type(each) is FunctionType)
    return any("Rand" in base.__name__ for base in kind.__mro__) or any(map(_function_draws, own))
