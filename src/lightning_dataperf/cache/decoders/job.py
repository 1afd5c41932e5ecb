"""What a process and its workers share while they use the decode cache."""

import time
from pathlib import Path
from typing import Any

from lightning_dataperf.cache.storage.counts import Origin, SharedCounts

_PICTURES, _VERIFIED_ENTRIES = 1 << 22, 1 << 21
CLOCK_BITS = 20
"""An entry's time of last use is kept to 2 ** 20 ns, about a millisecond."""


def clock_ns() -> int:
    return time.time_ns() >> CLOCK_BITS << CLOCK_BITS


class DecodeJob(SharedCounts):
    """One `DecodeCache`'s settings, and two tables by key, which take memory only where they are used."""

    def __init__(
        self, root: Path, max_bytes: int | None, started_ns: int | None = None, origin: Origin | None = None
    ) -> None:
        super().__init__(_PICTURES + 8 * _VERIFIED_ENTRIES, origin)
        self.root, self.max_bytes = root, max_bytes
        self.started_ns = started_ns or clock_ns()
        self.resized = self._table[:_PICTURES]
        """How much of each picture's size its resized copies have taken in this job."""
        self.verified = self._table[_PICTURES:].cast("Q")
        """The signature that an entry's file had when this job found its checksum right."""
        if origin is not None and self._memory.is_new:
            self.set("running")

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodeJob, (self.root, self.max_bytes, self.started_ns, self._memory.origin)
