"""Which step of a transform pipeline a stack is in, and whether that step is random.

It reads the objects' classes and `__dict__`s alone, so none of the user's code runs.
"""

import functools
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


def step_in(live: list[FrameType]) -> Step | None:
    """`live` has the dataset's frames, innermost first."""
    called = [variable(frame, "self") for frame in reversed(live) if frame.f_code.co_name in ("__call__", "forward")]
    called = list({id(each): each for each in called if each is not None}.values())
    containers = [number for number, each in enumerate(called) if _is_container(each)]
    if not containers:
        alone = next((each for each in called if str(type(each).__module__).startswith(_LIBRARIES)), None)
        return None if alone is None else Step(type(alone).__name__, _is_random(alone), not _is_random(alone))
    if containers[-1] + 1 == len(called):  # A plain function, or the container's own code.
        return None
    step = called[containers[-1] + 1]
    random = _is_random(step) or any(_chooses(called[number]) for number in containers)
    earlier = (each for number in containers for each in _steps_before(called[number], called[number + 1]))
    return Step(type(step).__name__, random, not (random or any(map(_is_random, earlier))))


def draws(code: CodeType) -> bool:
    """Whether a function names a source of random numbers."""
    return any(map(_RANDOM_CALL.fullmatch, code.co_names))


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
    if type(step) is FunctionType:
        return draws(step.__code__)
    kind: type = type(step)
    return _has_random_code(kind) or _is_sometimes_skipped(step)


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
    own = (each.__code__ for each in methods if type(each) is FunctionType)
    return any("Rand" in base.__name__ for base in kind.__mro__) or any(map(draws, own))
