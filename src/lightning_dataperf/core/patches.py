"""Wrapping a method on one object, in a way that several callbacks can add and remove in any order."""

from collections.abc import Callable
from functools import partial
from typing import Any

Wrapper = Callable[..., Any]
"""Called with the wrapped function, then that function's arguments."""


class _Chain:
    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name
        self.original = self.__wrapped__ = getattr(target, name)
        self.shadowed = name in vars(target)
        self.layers: list[tuple[bool, Wrapper]] = []
        self.call = self.original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a running trainer gets the plain method: this is looked up before the copy has attributes.
        return getattr, (self.target, self.name)

    def rebuild(self) -> None:
        self.call = self.original
        for _, wrapper in sorted(self.layers, key=lambda layer: layer[0]):
            self.call = partial(wrapper, self.call)
        if not self.layers and vars(self.target).get(self.name) is self:
            if self.shadowed:
                setattr(self.target, self.name, self.original)
            else:
                delattr(self.target, self.name)


class Patches:
    """The wrappers that one owner has added."""

    def __init__(self) -> None:
        self._added: list[tuple[_Chain, tuple[bool, Wrapper]]] = []

    def wrap(self, target: Any, name: str, wrapper: Wrapper, outermost: bool = False) -> None:
        chain = vars(target).get(name)
        if not isinstance(chain, _Chain):
            chain = _Chain(target, name)
            setattr(target, name, chain)
        chain.layers.append((outermost, wrapper))
        chain.rebuild()
        self._added.append((chain, (outermost, wrapper)))

    def remove(self) -> None:
        while self._added:
            chain, layer = self._added.pop()
            chain.layers.remove(layer)
            chain.rebuild()
