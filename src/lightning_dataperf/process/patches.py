"""Reversible patches of functions in the user's process. `docs/patches.md` lists them all."""

import copyreg
import operator
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from itertools import repeat
from types import MethodType, ModuleType
from typing import Any

from lightning_dataperf.compat.lightning import Wrapper

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock as this one forks.
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Patches:
    """The patches that one owner has made. Several owners may wrap one function, and remove theirs in any order.

    Example::

        with Patches() as patches:  # Or call `patches.remove()` later.
            patches.wrap(DataLoader, "__iter__", lambda inner, loader: inner(loader))
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def wrap(self, target: Any, name: str, wrapper: Wrapper, outermost: bool = False) -> None:
        """`target` is an object, a class or a module. `wrapper` gets the original function, then its arguments."""
        with _lock:
            chain = vars(target).get(name)
            if not isinstance(chain, _WrapperChain):
                chain = _WrapperChain.install(target, name)
            chain.layers.append((outermost, wrapper))
            chain.rebuild()
        self.on_remove(partial(chain.remove, (outermost, wrapper)))

    def wrap_in_modules(self, path: str, wrapper: Wrapper) -> None:
        """Wraps a C function in every loaded module that holds it, under any name. `path` is as in "cv2:imread".

        A reference that is held anywhere else goes on calling the original.
        """
        function, owner = pkgutil.resolve_name(path), pkgutil.resolve_name(re.sub(r"[.:]\w+$", "", path))
        stand_in = _ModulesFunction(wrapper, function)
        update_wrapper(stand_in, function, updated=())
        stand_in.path = path
        # Pickle names a function by a module that holds it, and none will hold the original now.
        before = copyreg.dispatch_table.get(kind := type(function))
        otherwise: Any = before or kind.__reduce__
        copyreg.pickle(kind, lambda each: stand_in.__reduce__() if each is function else otherwise(each))
        _replace_in_modules(owner, function, stand_in)

        def restore() -> None:
            _replace_in_modules(owner, stand_in, function)
            stand_in.__setstate__((function, (), {}, vars(stand_in)))  # type: ignore[attr-defined]
            if before is None:
                copyreg.dispatch_table.pop(kind, None)
            else:
                copyreg.pickle(kind, before)

        self.on_remove(restore)

    def on_remove(self, undo: Callable[[], object]) -> None:
        """For a change that is not a wrapper, such as a hook."""
        self._undo.append(undo)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


def unpatched(function: Any) -> Any:
    """What lies beneath our own wrappers."""
    return function.__wrapped__ if type(function) in (_WrapperChain, _ModulesFunction) else function


def _replace_in_modules(owner: ModuleType, old: Any, new: Any) -> None:
    for module in (owner, *sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = ModuleType.__getattribute__(module, "__dict__")  # A lazy module would load if it were asked.
            if any(map(operator.is_, names.values(), repeat(old))):
                names.update({name: new for name, value in list(names.items()) if value is old})


class _ModulesFunction(partial[Any]):
    """Stands in for a function in all modules. Once that has ended, one that is still held only passes calls on."""

    path: str
    __wrapped__: Any

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self  # Like a C function, it is no method in a class. From Python 3.14 on, a `partial` would be.

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.path,)


class _WrapperChain(partial[Any]):
    """Stands in for a patched function. It is a `partial`, so that calling it adds no Python frame to each step."""

    target: Any
    name: str
    __wrapped__: Any
    inherited: bool
    layers: list[tuple[bool, Wrapper]]

    @classmethod
    def install(cls, target: Any, name: str) -> "_WrapperChain":
        chain = cls(original := getattr(target, name))
        update_wrapper(chain, original, updated=())
        chain.target, chain.name, chain.layers, chain.inherited = target, name, [], name not in vars(target)
        setattr(target, name, chain)
        return chain

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return MethodType(self, instance) if instance is not None and isinstance(self.target, type) else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A copy of a running trainer gets the plain method: this is looked up before the copy has attributes.
        return self.name if isinstance(self.target, ModuleType) else (getattr, (self.target, self.name))

    def rebuild(self) -> None:
        """In place, since Lightning keeps references to some of the methods that we wrap."""
        call = partial(self.__wrapped__)
        for _, wrapper in sorted(self.layers, key=lambda layer: layer[0]):
            call = partial(wrapper, call)
        self.__setstate__((call.func, call.args, call.keywords, vars(self)))  # type: ignore[attr-defined]

    def remove(self, layer: tuple[bool, Wrapper]) -> None:
        """If someone else has wrapped the chain since, it stays in place and only passes calls on."""
        with _lock:
            self.layers.remove(layer)
            self.rebuild()
            if not self.layers and vars(self.target).get(self.name) is self:
                if self.inherited:
                    delattr(self.target, self.name)
                else:
                    setattr(self.target, self.name, self.__wrapped__)
