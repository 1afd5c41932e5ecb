"""Which names a function reads, assigns to, counts up or appends to, read from its bytecode."""

import dis
import functools
import itertools
import types
from typing import Any, NamedTuple


class Uses(NamedTuple):
    """What a function's code does with the names that it mentions."""

    read: frozenset[str]
    written: frozenset[str]
    """Assigned to, counted up or appended to."""
    counted: frozenset[str]
    """The written names that are counted up, other than on a local object."""
    called_bare: frozenset[str]
    """Called with no arguments."""
    appended: frozenset[str]
    counted_paths: frozenset[tuple[str, ...]]
    """Attributes that are counted up or appended to as a whole, such as `("self", "stats", "loads")`."""
    passes_self: bool
    """Whether `self` goes to other code, which may read any attribute."""
    computes_name: bool
    """Whether it calls `getattr` with a name that is no constant."""


_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_FILLERS = ("COPY", "SWAP", "DUP_TOP", "ROT_", "PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP")
_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
_SIMPLE_DEFAULTS = ("LOAD_", "BUILD_LIST", "BUILD_MAP")
_READ_NO_ATTRIBUTES = ("len", "type", "id", "isinstance", "hasattr", "setattr", "getattr")


@functools.lru_cache(maxsize=4096)
def uses(code: types.CodeType) -> Uses:
    """Of the attributes, globals and closure variables in this code and the functions inside it."""
    steps = [step for step in dis.get_instructions(code) if not step.opname.startswith(_FILLERS)]
    read, written, counted, bare, appended, paths = set(), set(), set(), set(), set(), set()
    passes_self = computes_name = False
    for number, step in enumerate(steps):
        following = steps[number + 1 : number + 6]
        if step.opname in _LOADS and _counts(following):
            written.add(step.argval)
            owner = steps[number - 1]
            if step.opname != "LOAD_ATTR" or "FAST" not in owner.opname or _variable(owner) == "self":
                counted.add(step.argval)
            if not _subscripts(following):
                paths.add(_path(steps, number))
        elif step.opname in _LOADS and _appends(following):
            written.add(step.argval)
            appended.add(step.argval)
            paths.add(_path(steps, number))
        elif step.opname in _STORES:
            written.add(step.argval)
        elif step.opname in _LOADS or (step.opname == "LOAD_CONST" and type(step.argval) is str):
            read.add(step.argval)
        if step.opname in _LOADS and following and following[0].opname.startswith("CALL") and not following[0].arg:
            bare.add(step.argval)
        passes_self |= _passes_self(steps, number)
        computes_name |= _global(step) == "getattr" and not _names_a_constant(steps[number + 1 : number + 9])
    for inner in (uses(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        read, written, bare = read | inner.read, written | inner.written, bare | inner.called_bare
        appended |= inner.appended
        passes_self, computes_name = passes_self or inner.passes_self, computes_name or inner.computes_name
    sets: list[Any] = list(map(frozenset, (read, written, counted, bare, appended, paths - {()})))
    return Uses._make([*sets, passes_self, computes_name])


def _variable(step: dis.Instruction) -> str | None:
    """The variable that this leaves on top of the stack. From Python 3.13 on, one step may load two."""
    if "LOAD_FAST" in step.opname or step.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
        return str(step.argval[-1] if type(step.argval) is tuple else step.argval)
    return None


def _global(step: dis.Instruction) -> str | None:
    return str(step.argval) if step.opname == "LOAD_GLOBAL" else None


def _path(steps: list[dis.Instruction], number: int) -> tuple[str, ...]:
    """The variable and the attributes that lead to this attribute; empty if it is reached in another way."""
    attributes: list[str] = []
    while steps[number].opname == "LOAD_ATTR":
        attributes.insert(0, steps[number].argval)
        number -= 1
    return (variable, *attributes) if attributes and (variable := _variable(steps[number])) else ()


def _passes_self(steps: list[dis.Instruction], number: int) -> bool:
    step = steps[number]
    if step.opname.startswith("LOAD_FAST") and type(step.argval) is tuple and step.argval[0] in ("self", "cls"):
        return True
    if _variable(step) not in ("self", "cls") or steps[number + 1].opname in _ATTRIBUTE_STEPS:
        return False
    return _global(steps[number - 1]) not in _READ_NO_ATTRIBUTES and _global(steps[max(number - 2, 0)]) != "super"


def _names_a_constant(arguments: list[dis.Instruction]) -> bool:
    """Whether a call's arguments are an object and a literal, and at most one simple default."""
    rest = [step.opname for step in itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", arguments[1:])]
    rest = list(itertools.takewhile(lambda opname: not opname.startswith("CALL"), rest))
    return (
        rest[:1] == ["LOAD_CONST"]
        and all(opname.startswith(_SIMPLE_DEFAULTS) for opname in rest[1:2])
        and len(rest) < 3
    )


def _appends(following: list[dis.Instruction]) -> bool:
    return (
        bool(following)
        and following[0].opname in _LOADS[:2]
        and following[0].argval in ("append", "extend", "get_lock")
    )


def _subscripts(following: list[dis.Instruction]) -> bool:
    """Whether what was just loaded is the `x` of `x[i]`. It is not in `counts[x.column]`."""
    if len(following) < 2 or not following[0].opname.startswith("LOAD_") or following[0].opname == "LOAD_ATTR":
        return False
    return following[1].opname == "BINARY_SUBSCR" or following[1].argrepr == "[]"


def _counts(following: list[dis.Instruction]) -> bool:
    """Whether what was just loaded goes into `x += 1`, `x.value += 1` or `x[i] += 1`."""
    if following and following[0].opname == "LOAD_ATTR" and following[0].argval == "value":
        following = following[1:]
    elif _subscripts(following):
        following = following[2:]
    if len(following) < 2 or following[0].opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return False
    return following[1].opname == "INPLACE_ADD" or following[1].argrepr == "+="
