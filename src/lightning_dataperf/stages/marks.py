"""Marking each stage's calls for the profiler. Hooks would not do: they switch off torch's fused transformer layers."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lightning_dataperf.stages import events, selection
from lightning_dataperf.stages.attribution import STAGE
from lightning_dataperf.stages.selection import Stages

Call = Callable[..., Any]


class StageMarks:
    """Wraps the stages' modules, so that each call shows as a named range in the profile."""

    def __init__(self, stages: Stages, compiler: Callable[[Call], Call] | None = None) -> None:
        """With a `compiler`, each stage runs as that compiles it."""
        self._on_output: Callable[[str, Any], None] | None = None
        self._open = threading.local()
        self._wrappers: list[tuple[nn.Module, str, Call]] = []
        self._installed = False
        own = {module: stage for stage, modules in stages.items() for module in modules}
        # A stage may be iterated over, or entered by another method. Then its children are marked in its name.
        inner = {child: stage for module, stage in own.items() for _, child in selection.children(module)}
        for module, stage in (inner | own).items():
            if selection.is_compiled(module):
                names = ["_call_impl" if vars(module).get("_compiled_call_impl") is None else "_compiled_call_impl"]
            else:
                names = ["_call_impl", "forward"] if module in own and not compiler else ["_call_impl"]
            for name in names:
                call = getattr(module, name) if name in vars(module) else _method(module, name)
                if compiler and not selection.is_compiled(module):
                    call = _compiled(call, compiler)
                self._wrappers.append((module, name, self._marked(stage, call, module in own)))

    @contextlib.contextmanager
    def installed(self, on_output: Callable[[str, Any], None] | None = None) -> Iterator[None]:
        """Sets the wrappers only while the model runs, so that no copy or checkpoint of it gets them."""
        if self._installed:
            yield
            return
        before = [vars(module).get(name) for module, name, _ in self._wrappers]
        for module, name, wrapper in self._wrappers:
            vars(module)[name] = wrapper
        self._installed, self._on_output = True, on_output
        try:
            yield
        finally:
            self._installed, self._on_output = False, None
            for (module, name, wrapper), shadowed in zip(self._wrappers, before, strict=True):
                if vars(module).get(name) is wrapper:
                    del vars(module)[name]
                    vars(module).update({} if shadowed is None else {name: shadowed})

    def _marked(self, stage: str, call: Call, is_the_stage: bool) -> Call:
        def marked(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(*args, **kwargs)
            outer = getattr(self._open, "stage", None)
            if outer == stage or (outer is not None and not is_the_stage):
                return call(*args, **kwargs)
            self._open.stage = stage
            try:
                with events.mark(STAGE + stage):
                    output = call(*args, **kwargs)
            finally:
                self._open.stage = outer
            if self._on_output is not None:
                self._on_output(stage, output)
            return output

        marked.__wrapped__ = call  # type: ignore[attr-defined]  # Some models read their parts' signatures.
        return marked


def _method(module: nn.Module, name: str) -> Call:
    """`getattr` will not do, since a compiled module forwards it to the module inside."""
    return types.MethodType(getattr(type(module), name), module)


def _compiled(call: Call, compiler: Callable[[Call], Call]) -> Call:
    def stage(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    stage.__code__ = stage.__code__.replace()  # Torch compiles one code object only a few times.
    return compiler(stage)
