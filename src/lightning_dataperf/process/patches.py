"""Wrapping a method on one object, in a way that several callbacks can add and remove in any order."""

from functools import partial
from typing import Any

from lightning_dataperf.compat.lightning import Wrapper


class _Chain(partial[Any]):
    """A `partial`, so that calling it adds no Python frame to each step."""

    target: Any
    name: str
    __wrapped__: Any
    shadowed: bool
    layers: list[tuple[bool, Wrapper]]

    @classmethod
    def install(cls, target: Any, name: str) -> "_Chain":
        chain = cls(getattr(target, name))
        chain.target, chain.name, chain.layers = target, name, []
        chain.__wrapped__, chain.shadowed = getattr(target, name), name in vars(target)
        setattr(target, name, chain)
        return chain

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a running trainer gets the plain method: this is looked up before the copy has attributes.
        return getattr, (self.target, self.name)

    def rebuild(self) -> None:
        """In place, since Lightning keeps references to some of the methods that we wrap."""
        call = partial(self.__wrapped__)
        for _, wrapper in sorted(self.layers, key=lambda layer: layer[0]):
            call = partial(wrapper, call)
        self.__setstate__((call.func, call.args, call.keywords, vars(self)))  # type: ignore[attr-defined]
        if not self.layers and vars(self.target).get(self.name) is self:
            if self.shadowed:
                setattr(self.target, self.name, self.__wrapped__)
            else:
                delattr(self.target, self.name)


class Patches:
    """The wrappers that one owner has added."""

    def __init__(self) -> None:
        self._added: list[tuple[_Chain, tuple[bool, Wrapper]]] = []

    def wrap(self, target: Any, name: str, wrapper: Wrapper, outermost: bool = False) -> None:
        chain = vars(target).get(name)
        if not isinstance(chain, _Chain):
            chain = _Chain.install(target, name)
        chain.layers.append((outermost, wrapper))
        chain.rebuild()
        self._added.append((chain, (outermost, wrapper)))

    def remove(self) -> None:
        while self._added:
            chain, layer = self._added.pop()
            chain.layers.remove(layer)
            chain.rebuild()
