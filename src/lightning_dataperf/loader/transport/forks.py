"""Slots whose batch a forked child may still read.

A fork copies the loop's references to a batch, and not its shared memory. So a slot that is in use at a fork is not
used again until every such child has ended. They hold a pipe open, which shows when that is.
"""

import contextlib
import os
import weakref
from collections.abc import Hashable
from multiprocessing.connection import Pipe
from typing import Any, Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_all: "weakref.WeakSet[LentSlots[Any]]" = weakref.WeakSet()


class LentSlots(Generic[_Key]):
    """The slots that this process has lent to the loop, and those that only its children still have."""

    def __init__(self) -> None:
        self.held: set[_Key] = set()
        """By this process."""
        self.in_forks: dict[_Key, tuple[Any, Any]] = {}
        self._pid = os.getpid()
        _all.add(self)

    def drop(self, slot: _Key) -> bool:
        """The loop has let go of its batch. Returns whether the slot is free. If not, `freed` will give it."""
        self.held.discard(slot)
        if slot in self.in_forks:
            self.in_forks[slot][1].close()
        return slot not in self.in_forks and os.getpid() == self._pid

    def freed(self) -> list[_Key]:
        ended = [slot for slot, (reader, writer) in list(self.in_forks.items()) if writer.closed and reader.poll()]
        for slot in ended:
            del self.in_forks[slot]
        return ended

    def _note_fork(self) -> None:
        for slot in self.held - self.in_forks.keys() if os.getpid() == self._pid else ():
            with contextlib.suppress(OSError):
                self.in_forks[slot] = Pipe(duplex=False)


def _before_fork() -> None:
    for each in list(_all):
        each._note_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
