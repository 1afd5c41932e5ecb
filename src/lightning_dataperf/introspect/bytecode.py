"""What a function refers to, read from its bytecode."""

import dis
import functools
import types
from typing import NamedTuple


class Names(NamedTuple):
    """The names that a function's code mentions."""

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
