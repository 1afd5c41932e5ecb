"""Whether a caller throws away what a method returns."""

import dis
import functools
from types import CodeType, FrameType

_CALLS = ("CALL", "CALL_METHOD")


def ignores_result(caller: FrameType, method: str) -> bool:
    """True only if `caller` is in a statement of the form `something.method()`."""
    return caller.f_lasti in _statements(caller.f_code, method)


@functools.lru_cache(maxsize=1024)
def _statements(code: CodeType, method: str) -> frozenset[int]:
    """The offsets from each such statement's attribute up to the instruction that drops the result."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "EXTENDED_ARG")]
    return frozenset(
        offset
        for load, call, drop in zip(steps, steps[1:], steps[2:], strict=False)
        if load.opname in ("LOAD_METHOD", "LOAD_ATTR") and load.argval == method
        if call.opname in _CALLS and call.arg == 0 and not call.is_jump_target and drop.opname == "POP_TOP"
        for offset in range(load.offset + 1, drop.offset)
    )
