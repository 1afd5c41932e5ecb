"""What a function refers to, read from its bytecode."""

import dis
import functools
import types
from typing import NamedTuple


class Names(NamedTuple):
    globals: tuple[str, ...]
    all: frozenset[str]
    """Globals and attributes; `x=` if it assigns to an attribute `x`; and `__import__` if it imports anything."""
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def names(code: types.CodeType) -> Names:
    """Of this code and the functions inside it."""
    steps = list(dis.get_instructions(code))
    used = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    found = {*code.co_names, *(f"{step.argval}=" for step in steps if step.opname == "STORE_ATTR")}
    if imports:
        found.add("__import__")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names(constant)
            used += inner.globals
            found |= inner.all
            imports += inner.imports
    return Names(tuple(dict.fromkeys(used)), frozenset(found), tuple(imports))


class Uses(NamedTuple):
    read: frozenset[str]
    written: frozenset[str]
    """Assigned to, counted up or appended to. A name that is never also read can have no bearing on a result."""
    counted: frozenset[str]
    """The written names that are counted up, other than on a local object."""
    called_bare: frozenset[str]
    """Called with no arguments."""


_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_FILLERS = ("COPY", "SWAP", "DUP_TOP", "ROT_", "PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP")


@functools.lru_cache(maxsize=4096)
def uses(code: types.CodeType) -> Uses:
    """Of the attributes, globals and closure variables in this code and the functions inside it."""
    steps = [step for step in dis.get_instructions(code) if not step.opname.startswith(_FILLERS)]
    read, written, counted, bare = set(), set(), set(), set()
    for number, step in enumerate(steps):
        following = steps[number + 1 : number + 6]
        if step.opname in _LOADS and _counts(following):
            written.add(step.argval)
            owner = steps[number - 1]
            if step.opname != "LOAD_ATTR" or "FAST" not in owner.opname or owner.argval == "self":
                counted.add(step.argval)
        elif step.opname in _STORES or (step.opname in _LOADS and _appends(following)):
            written.add(step.argval)
        elif step.opname in _LOADS or (step.opname == "LOAD_CONST" and type(step.argval) is str):
            read.add(step.argval)
        if step.opname in _LOADS and following and following[0].opname.startswith("CALL") and not following[0].arg:
            bare.add(step.argval)
    for inner in (uses(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        read, written, bare = read | inner.read, written | inner.written, bare | inner.called_bare
    return Uses(frozenset(read), frozenset(written), frozenset(counted), frozenset(bare))


def _appends(following: list[dis.Instruction]) -> bool:
    return (
        bool(following)
        and following[0].opname in _LOADS[:2]
        and following[0].argval in ("append", "extend", "get_lock")
    )


def _counts(following: list[dis.Instruction]) -> bool:
    """Whether what was just loaded goes into `x += 1`, `x.value += 1` or `x[i] += 1`."""
    if following and following[0].opname == "LOAD_ATTR" and following[0].argval == "value":
        following = following[1:]
    elif len(following) > 1 and (following[1].opname == "BINARY_SUBSCR" or following[1].argrepr == "[]"):
        following = following[2:]
    if len(following) < 2 or following[0].opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return False
    return following[1].opname == "INPLACE_ADD" or following[1].argrepr == "+="
