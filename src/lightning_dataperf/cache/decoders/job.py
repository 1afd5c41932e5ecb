"""What a process and its workers share while they use the decode cache."""

import os
import time
from pathlib import Path
from typing import Any, Literal, get_args

from lightning_dataperf.cache.storage.counts import Origin, SharedMemory

Count = Literal["hits", "misses", "saved_ns", "fill_ns", "used_bytes"]
Flag = Literal["running", "full", "out_of_room", "no_space", "failed"]
_ROWS = 4096
_COUNTS = {name: number * _ROWS for number, name in enumerate(get_args(Count))}
_FLAGS = {name: len(_COUNTS) * _ROWS + number for number, name in enumerate(get_args(Flag))}
_CELL_BYTES = 8 * (len(_COUNTS) * _ROWS + len(_FLAGS))
_PICTURES = 1 << 22
CLOCK_BITS = 20
"""An entry's time of last use is kept to 2 ** 20 ns, about a millisecond."""


def clock_ns() -> int:
    return time.time_ns() >> CLOCK_BITS << CLOCK_BITS


class Job:
    """One `DecodeCache`'s settings, counts and flags. Each process ID has a row of counts, so they need no lock."""

    def __init__(
        self, root: Path, max_bytes: int | None, started_ns: int | None = None, origin: Origin | None = None
    ) -> None:
        self.root, self.max_bytes = root, max_bytes
        self.started_ns = started_ns or clock_ns()
        self._memory = SharedMemory(_CELL_BYTES + _PICTURES, origin)
        self._cells = self._memory.view[:_CELL_BYTES].cast("q")
        self.resized = self._memory.view[_CELL_BYTES:]
        """A byte for each picture, by its key: how much its resized copies have taken in this job."""
        if origin is not None and self._memory.is_new:
            self.set("running", True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.root, self.max_bytes, self.started_ns, self._memory.origin)

    def add(self, name: Count, amount: int) -> None:
        self._cells[_COUNTS[name] + os.getpid() % _ROWS] += amount

    def total(self, name: Count) -> int:
        return sum(self._cells[_COUNTS[name] : _COUNTS[name] + _ROWS])

    def is_set(self, name: Flag) -> bool:
        return bool(self._cells[_FLAGS[name]])

    def set(self, name: Flag, value: bool) -> None:
        self._cells[_FLAGS[name]] = value
