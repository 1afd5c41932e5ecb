"""The states of named random generators, and a log of those that a pass drew from."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from lightning_dataperf.loader.resume import encoding
from lightning_dataperf.util import generators

_T = TypeVar("_T")

GLOBAL = generators.NAMED
MAX_LOGGED = 64

Named = Mapping[str, Any]
Snapshot = dict[str, tuple[Any, Any]]
"""Each generator, and the state that it had."""


def snapshot(named: Named) -> Snapshot:
    return dict(zip(named, generators.save(list(named.values())), strict=True))


def restore(states: Snapshot) -> None:
    generators.restore_all(list(states.values()))


@contextlib.contextmanager
def borrowed(named: Named, states: Snapshot) -> Iterator[None]:
    """Inside it the generators have `states`. Afterwards they are as they were."""
    kept = snapshot(named)
    restore(states)
    try:
        yield
    finally:
        restore(kept)


def encoded(states: Snapshot, named: Named) -> dict[str, str]:
    """Leaves out any generator that has since been replaced by another of its name."""
    return {name: encoding.encode(state) for name, (each, state) in states.items() if named.get(name) is each}


def decoded(texts: Mapping[str, str], named: Named) -> Snapshot:
    return {name: (named[name], encoding.decode(text)) for name, text in texts.items() if name in named}


class DrawLog:
    """What a replay needs so that each step of a pass draws as it did, although the loop drew in between.

    A generator's state before a step is logged only if the step drew from it, and the loop had moved it since the pass
    last did. Most passes therefore log nothing.
    """

    def __init__(self, named: Named) -> None:
        self.named, self.entries = named, dict[int, Snapshot]()
        self.complete = True
        """False once entries have been dropped. The first and the latest are kept."""
        self.last_draw: int | None = None
        """The position of the latest step that drew."""
        self._left = snapshot(named)

    def around(self, position: int, step: Callable[[], _T]) -> _T:
        before = snapshot(self.named)
        try:
            return step()
        finally:
            if drew := generators.moved_since(list(before.values())):
                self._log(position, {name: pair for name, pair in before.items() if any(pair[0] is g for g in drew)})

    def replayed(self) -> None:
        """The generators are where the steps so far have left them."""
        self._left = snapshot(self.named)

    def _log(self, position: int, before: Snapshot) -> None:
        self.last_draw = position
        moved = {name: pair for name, pair in before.items() if not generators.same(pair[1], self._left[name][1])}
        self._left |= snapshot({name: self.named[name] for name in before})
        if moved:
            self.entries[position] = moved
        if len(self.entries) > MAX_LOGGED:
            self.complete = False
            del self.entries[list(self.entries)[1]]
