"""What a process and its workers share about their kernels."""

from typing import Any

from lightning_dataperf.cache.storage.counts import Origin, SharedMemory
from lightning_dataperf.compat.kernel_table import TABLE
from lightning_dataperf.measure.records import KernelStats


class Status:
    """Two flags for each row of the table. They are only ever set, so they need no lock."""

    def __init__(self, origin: Origin | None = None) -> None:
        self._memory = SharedMemory(2 * len(TABLE) + 1, origin)
        view = self._memory.view
        self.ran, self.off, self.ended = view[: len(TABLE)], view[len(TABLE) : -1], view[-1:]

    def __reduce__(self) -> tuple[Any, ...]:
        return Status, (self._memory.origin,)

    def stats(self) -> KernelStats:
        ran, off = (
            [row.name for row, flag in zip(TABLE, flags, strict=True) if flag] for flags in (self.ran, self.off)
        )
        return KernelStats(ran, off)
