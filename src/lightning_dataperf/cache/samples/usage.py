"""Telling counters and logs, which a fingerprint leaves out, from settings, which it must never miss.

A value is left out only if no code that loading can reach reads its name. That is not enough where code that we do not
see gets the value's owner, as in `resize(image, self.config)`. There, loading must itself increment that value.
"""

import collections
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightning_dataperf.cache.samples import name_uses
from lightning_dataperf.introspect import bytecode, kinds

_COMPUTES_NAMES = frozenset({"vars", "__dict__", "globals", "eval", "asdict", "astuple"})
_LOOKS_UP_BY_NAME = _COMPUTES_NAMES | {"attrgetter", "methodcaller", "__getattribute__", "__getstate__", "locals"}


class CountersAndLogs(NamedTuple):
    """Which attributes and variables are mere counters and logs."""

    names: frozenset[str] = frozenset()
    """Written, and never read as a sample loads."""
    shared: frozenset[str] = frozenset()
    """Incremented anywhere, and never read as a sample loads. This is for `multiprocessing` values."""
    appended: frozenset[str] = frozenset()
    places: frozenset[tuple[int, str]] = frozenset()
    """The `id` of the owner, and the name, of each attribute that loading increments or appends to."""
    datasets_in_view: bool = False
    """Every read of a dataset's attributes is known: no code uses a computed name, or passes `self` on."""

    def has(self, owner: Any, name: str, value: Any, is_root: bool) -> bool:
        """`owner` is `None` for a global or a closure's variable, which only our own code can read."""
        if name not in self.names or (name in self.appended and not _is_log(value)):
            return False
        is_dataset = is_root or issubclass(owner if isinstance(owner, type) else type(owner), Dataset)
        return owner is None or (id(owner), name) in self.places or (is_dataset and self.datasets_in_view)


class NameUsage:
    """What a dataset's code does with names, gathered as its fingerprint is taken."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.called_bare: set[str] = set()
        self._library_reads: set[str] = set()
        self._functions: set[types.FunctionType] = set()
        self._held_as: dict[types.FunctionType, set[str]] = {}
        self._instances: dict[type, dict[int, Any]] = {}

    def add_library_method(self, code: types.CodeType) -> None:
        self._library_reads |= name_uses.uses(code).read
        self.read |= name_uses.uses(code).read

    def add_reference(self, function: types.FunctionType, label: str) -> None:
        """`label` is the name of a method, global or closure variable, or else a path such as `Photos.transform`."""
        self._held_as.setdefault(function, set()).add(label)

    def add_function(self, function: types.FunctionType) -> None:
        self._functions.add(function)
        self.read |= name_uses.uses(function.__code__).read
        self.called_bare |= name_uses.uses(function.__code__).called_bare

    def add_instance(self, instance: Any) -> None:
        self._instances.setdefault(type(instance), {})[id(instance)] = instance

    def left_out(self) -> CountersAndLogs:
        uses = {function: name_uses.uses(function.__code__) for function in self._functions}
        written = _union(used.written for used in uses.values())
        counted = _union(used.counted for used in uses.values())
        names = _union(used.counted for function, used in uses.items() if function.__code__.co_name == "__getitem__")
        names = (names - {"value"}) | (set() if self.read & _COMPUTES_NAMES else written - self.read)
        may_load = [uses[function] for function in self._reachable(self._library_reads)]
        in_view = not any(used.passes_self or used.computes_name or used.read & _LOOKS_UP_BY_NAME for used in may_load)
        read = self._library_reads | _union(used.read for used in may_load) if in_view else self.read
        return CountersAndLogs(
            frozenset(names - read),
            frozenset(counted - read),
            frozenset(_union(used.appended for used in uses.values())),
            frozenset(place for function in self._reachable(set()) for place in self._counted_by(function)),
            in_view,
        )

    def _reachable(self, names: set[str]) -> set[types.FunctionType]:
        """The functions that special methods, held callables and these names lead to."""
        found: set[types.FunctionType] = set()
        while more := [
            function
            for function in self._functions - found
            if any(
                each in names or each.startswith("__") or not each.isidentifier() for each in self._held_as[function]
            )
        ]:
            found.update(more)
            codes = [function.__code__ for function in more]
            names = names | _union(bytecode.names(code).all | name_uses.uses(code).read for code in codes)
        return found

    def _counted_by(self, function: types.FunctionType) -> Iterator[tuple[int, str]]:
        for variable, *steps, name in name_uses.uses(function.__code__).counted_paths:
            for owner in self._values_of(variable, function):
                for step in steps:
                    owner = inspect.getattr_static(owner, step, None)
                yield id(owner), name
                yield id(type(owner)), name  # `self.calls += 1` may start from the class's value.

    def _values_of(self, variable: str, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        if variable in code.co_freevars and function.__closure__:
            return [kinds.cell_contents(function.__closure__[code.co_freevars.index(variable)])]
        if variable not in (*code.co_varnames, *code.co_cellvars):
            return [function.__globals__.get(variable)]
        if variable != "self":
            return []
        return [
            instance
            for kind, instances in self._instances.items()
            if any(vars(base).get(function.__name__) is function for base in kind.__mro__)
            for instance in instances.values()
        ]


def _is_log(value: Any) -> bool:
    """Any other object's `append` or `extend` may return something that depends on its state."""
    return type(value) in (list, collections.deque, type(None)) or type(value).__module__.startswith("multiprocessing.")


def _union(sets: Iterable[frozenset[str]]) -> set[str]:
    return set().union(*sets)
