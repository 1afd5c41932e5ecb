"""Diverting the calls of a Python function, by giving the function itself other code for a while.

Replacing a module's attribute instead would miss each reference that was taken earlier. Worse, `pickle` refuses a
function that is no longer its module's attribute, so a dataset that held one could not reach a spawned worker.
Here the function keeps its identity, and whoever has wrapped it, before or since, still calls it.
"""

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from lightning_dataperf.process.patches import Patches

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def copy(function: FunctionType) -> FunctionType:
    """One that goes on doing what `function` does now."""
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in ("__qualname__", "__module__", "__doc__", "__annotations__", "__kwdefaults__"):
        setattr(twin, name, getattr(function, name))
    vars(twin).update(vars(function))
    return twin


def divert(patches: Patches, function: FunctionType, original: FunctionType, handler: Handler) -> None:
    """`handler` gets each call's positional and named arguments. `original` is a `copy` of the function."""
    # `inspect` finds the signature and the source through the first of these, and TorchScript through the second.
    attributes = {"__wrapped__": original, "__prepare_scriptable__": lambda: original}

    def restore() -> None:
        _set_code(function, original.__code__)
        function.__kwdefaults__ = original.__kwdefaults__
        for name in attributes:
            delattr(function, name)

    vars(function).update(attributes)
    function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_dataperf_handler": handler}
    patches.on_remove(restore)
    _set_code(function, diverted.__code__)


def _set_code(function: FunctionType, code: CodeType) -> None:
    function.__code__ = code
    # `torch.compile` remembers each function's parameters here, and would bind the old ones to the new code.
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)


def diverted(*args: Any, _dataperf_handler: Handler, **kwargs: Any) -> Any:
    """The code that a diverted function runs."""
    return _dataperf_handler(args, kwargs)
