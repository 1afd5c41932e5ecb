"""Which step of a dataset's transform pipelines a stack is in.

A stack gives only code, and transforms share much of theirs. So we list the steps that the dataset can reach, each with
the code of its class and of the calls that lead to it, and take the one that best explains the stack.
"""

import functools
import inspect
from collections import deque
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from lightning_dataperf.measure.sampling import transforms
from lightning_dataperf.measure.sampling.source import Frame
from lightning_dataperf.measure.sampling.transforms import Step
from lightning_dataperf.util import walk

_CALLS = ("__call__", "forward")
_MAX_NAMES = 2


class _Route(NamedTuple):
    """How a call gets to an object."""

    calls: tuple[frozenset[CodeType], ...] = ()
    """The entry points of each container and step on the way, outermost first."""
    random: bool = False
    """Whether a container on the way chooses among its steps."""
    after_random: bool = False
    late: bool = False
    """Whether another step runs before."""


class Pipelines:
    """The transform steps that a dataset holds, or that the functions of a stack name as globals."""

    def __init__(self, dataset: object) -> None:
        self._steps: list[tuple[Step, _Route, frozenset[CodeType]]] = []
        self._seen: set[int] = set()
        self._add(dataset)

    def step_in(self, stack: list[Frame]) -> Step | None:
        """`stack` has the dataset's frames, outermost first."""
        for frame in stack:
            if frame.is_users:
                for value in walk.named_globals(frame.code, frame.scope):
                    self._add(value)
        codes = [frame.code for frame in stack]
        matches: dict[tuple[int, ...], list[Step]] = {}
        for step, route, own in self._steps:
            if (start := _end_of(route, codes)) is not None:
                matches.setdefault((len(route.calls), *(code in own for code in codes[start:])), []).append(step)
        return _one_of(matches[max(matches)]) if matches else _by_class_alone(stack)

    def _add(self, root: object) -> None:
        waiting, budget = deque([(root, _Route())]), walk.MAX_OBJECTS
        while waiting and (budget := budget - 1):
            value, route = waiting.popleft()
            if id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if transforms.is_container(value):
                waiting.extendleft(self._add_container(value, route))
            elif not route.calls and transforms.is_a_library(type(value).__module__) and callable(value):
                waiting.extend(self._add_step(value, route))
            else:
                waiting.extend((member, route) for member in walk.members(value))

    def _add_container(self, container: object, route: _Route) -> list[tuple[object, _Route]]:
        """Returns what is still to be looked into."""
        random = route.random or transforms.chooses(container)
        route, beneath = route._replace(calls=(*route.calls, _entries(container)), random=random), []
        for step in transforms.steps_of(container):
            beneath += [(step, route)] if transforms.is_container(step) else self._add_step(step, route)
            route = route._replace(after_random=route.after_random or transforms.is_random(step), late=True)
        return beneath

    def _add_step(self, step: Any, route: _Route) -> list[tuple[object, _Route]]:
        """A step may hold a pipeline of its own, or name one."""
        self._seen.add(id(step))
        function = step.func if type(step) is functools.partial else step
        name = function.__name__ if type(function) in (FunctionType, MethodType) else type(function).__name__
        random, members = route.random or transforms.is_random(step), walk.members(step)
        kind: type = type(step)
        own = _methods(kind).union(each.__code__ for each in members if type(each) is FunctionType)
        route = route._replace(calls=(*route.calls, _entries(function)))
        found = Step(name, random, not (random or route.after_random), name == "Resize" and route.late)
        self._steps.append((found, route, own))
        return [(member, route) for member in members]


def _end_of(route: _Route, codes: list[CodeType]) -> int | None:
    """Where in the stack the route's last call is. `None` unless the stack has all of its calls, in order."""
    positions, position = iter(range(len(codes))), None
    for entries in route.calls:
        if (position := next((each for each in positions if codes[each] in entries), None)) is None:
            break
    return position


def _one_of(steps: list[Step]) -> Step | None:
    """Steps that run the same code cannot be told apart. They count as cacheable only if all of them are."""
    names, random, cacheable, late = zip(*steps, strict=True)
    if len(distinct := dict.fromkeys(names)) > _MAX_NAMES:
        return None
    return Step(" or ".join(distinct), any(random), all(cacheable), any(late))


def _by_class_alone(stack: list[Frame]) -> Step | None:
    """For a library's transform that is made as the sample loads. In a container, what ran before it is unknown."""
    kind, contained = None, False
    for frame in (each for each in stack if transforms.is_a_library(each.module)):
        classes = (each for each in list(frame.scope.values()) if issubclass(type(each), type))
        owners = [each for each in classes if frame.code in _methods(each)]
        if (owner := min(owners, key=lambda each: len(each.__mro__), default=None)) is None:
            continue
        if transforms.is_container_class(owner):
            kind, contained = None, True
        elif kind in owner.__mro__ or (kind is None and frame.function in _CALLS):
            kind = owner
    if kind is None:
        return None
    random = transforms.has_random_code(kind)
    return Step(kind.__name__, random, not (random or contained))


def _entries(step: Any) -> frozenset[CodeType]:
    """The functions that a call of `step` starts in."""
    if type(step) in (FunctionType, MethodType):
        return _codes([step])
    found = [inspect.getattr_static(type(step), name, None) for name in _CALLS]
    return _codes([each for each in found if getattr(each, "__module__", None) != "torch.nn.modules.module"])


@functools.lru_cache(maxsize=1024)
def _methods(kind: type) -> frozenset[CodeType]:
    return _codes([each for base in kind.__mro__ for each in list(vars(base).values())])


def _codes(functions: list[Any]) -> frozenset[CodeType]:
    """Beneath their decorators, whose wrappers many functions share."""
    plain = (each.__func__ if type(each) in (MethodType, staticmethod, classmethod) else each for each in functions)
    beneath = (inspect.unwrap(each) for each in plain if type(each) is FunctionType)
    return frozenset(each.__code__ for each in beneath if type(each) is FunctionType)
