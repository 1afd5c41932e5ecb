"""Sending a library function's calls to its kernel, for as long as the kernel gives the library's results."""

import contextlib
import functools
import importlib
import inspect
import logging
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from lightning_dataperf.compat.kernel_table import TABLE, LibraryError
from lightning_dataperf.kernels.status import Status
from lightning_dataperf.measure import labels
from lightning_dataperf.process import diversion
from lightning_dataperf.process.imports import when_imported
from lightning_dataperf.process.patches import Patches, unpatched
from lightning_dataperf.util.log import say, warn_fallback

CHECK_EVERY = 1000
"""Each process compares a kernel's first real call, and then one in this many. That costs about 1% of its time."""
_LOAD_TIMEOUT_S = 120.0
_loading = threading.Lock()
_comparing: set[int] = set()
"""The threads that need the library's own result now, with no kernel beneath it."""
labels.hidden(diversion.diverted)


class Kernels:
    """The replacements in one process. Each is made once the user's code has imported its library."""

    def __init__(self, patches: Patches, status: Status) -> None:
        self._replacements: list[_Replacement] = []
        for module in dict.fromkeys(row.module for row in TABLE):
            fail = functools.partial(warn_fallback, f"no kernel can replace a function of {module}")
            when_imported(patches, module, functools.partial(self._replace, patches, status, module), fail)

    def load(self) -> None:
        """Before a worker starts, so that no worker compiles, and a forked one has nothing left to do."""
        for replacement in self._replacements:
            replacement.load(wait=True)

    def _replace(self, patches: Patches, status: Status, name: str, module: ModuleType) -> None:
        for number, row in enumerate(TABLE):
            if row.module == name:
                function = inspect.unwrap(operator.attrgetter(row.function)(module))
                if getattr(function, "__globals__", None) is vars(module):
                    self._replacements.append(_Replacement(patches, status, number, function))
                else:
                    _turn_off(status, number, f"other code has replaced {name}.{row.function}")


@labels.hidden
class _Replacement:
    """One function of a library, and its kernel."""

    def __init__(self, patches: Patches, status: Status, number: int, function: Any) -> None:
        self._status, self._number, self._off, self._ended = status, number, status.off, status.ended
        self._run: Callable[..., Any] | None = None
        self._calls, self._is_eager = 0, _always
        self._skipped = [(module, operator.attrgetter(name)) for module, name in TABLE[number].skips]
        if TABLE[number].module.startswith("torchvision"):
            from lightning_dataperf.compat.torch import is_plain_eager

            self._is_eager = is_plain_eager
        self._library = diversion.copy(function)
        diversion.divert(patches, function, self._library, self.call)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_eager() or (result := self._try_kernel(args, kwargs)) is None:
            return self._library(*args, **kwargs)
        self._calls += 1
        return self._checked(result, args, kwargs) if (self._calls - 1) % CHECK_EVERY == 0 else result

    def load(self, wait: bool = False) -> None:
        """Compiles the kernel and tests it. Unless it may `wait`, it leaves that to a thread that is at it already."""
        if self._run or self._is_off() or not self._is_eager():
            return
        if _loading.acquire(timeout=_LOAD_TIMEOUT_S if wait else 0):
            try:
                self._load()
            finally:
                _loading.release()

    def _is_off(self) -> bool:
        return bool(self._off[self._number] or self._ended[0] or (_comparing and threading.get_ident() in _comparing))

    def _try_kernel(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._run is None:
            self.load()
        if self._run is None or self._is_off() or not all(_is_the_librarys(*each) for each in self._skipped):
            return None
        try:
            return self._run(*args, **kwargs)
        except LibraryError as carrier:
            error: Exception = carrier.args[0]
        except Exception:
            return None
        raise error

    @labels.stage("dataperf")
    def _load(self) -> None:
        row = TABLE[self._number]
        try:
            importlib.import_module(f"{__package__}.jit")
        except Exception as error:  # Numba does not import, as beside a NumPy that is too new for it.
            self._off[:] = b"\1" * len(TABLE)
            warn_fallback("no kernel can be compiled, so the libraries do all the work", error)
            return
        try:
            from lightning_dataperf.kernels import selftest

            name, _, function = row.kernel.partition(".")
            module = importlib.import_module(f"{__package__}.{name}")
            run = getattr(module, function)
            with _no_kernels():
                passed = selftest.passes(run, self._library, module.examples())
        except Exception as error:
            self._off[self._number] = True
            warn_fallback(f"the {row.name} kernel could not be loaded, so the library does that work", error)
            return
        if passed:
            self._run = run
        else:
            _turn_off(self._status, self._number, "its self-test gave other results than the installed library")

    def _checked(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from lightning_dataperf.kernels import selftest

        agrees = False
        try:
            with _no_kernels():
                expected = self._library(*args, **kwargs)
            with contextlib.suppress(Exception):
                agrees = selftest.same(result, expected)
        finally:
            if agrees:
                self._status.ran[self._number] = True
            else:
                _turn_off(self._status, self._number, "it gave another result than the library, which this call got")
        return expected


def _is_the_librarys(module_name: str, find: Callable[[ModuleType], Any]) -> bool:
    """A wrapper of ours, such as the decode cache's, changes no result."""
    module = sys.modules[module_name]
    return getattr(unpatched(find(module)), "__globals__", None) is vars(module)


def _always() -> bool:
    return True


@contextlib.contextmanager
def _no_kernels() -> Iterator[None]:
    _comparing.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _comparing.discard(thread)


def _turn_off(status: Status, number: int, reason: str) -> None:
    if not status.off[number]:
        status.off[number] = True
        say(f"the {TABLE[number].name} kernel is off in all workers, since {reason}.", level=logging.WARNING)
