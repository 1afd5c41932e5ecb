"""What loading one batch cost, measured in the process that loads it."""

import time
from typing import NamedTuple

from lightning_dataperf.measure import labels

BRIEF_S = 0.001
QUICK_LOAD_S = 0.003
"""A batch that loads this quickly takes about as long to hand over."""


class LoadCost(NamedTuple):
    """The wall time of a load, split into computing, blocked and waiting for a core."""

    cpu_s: float = 0.0
    blocked_s: float = 0.0
    """Asleep on storage, the network or a lock. More workers than cores help with this part alone."""
    queued_s: float = 0.0
    """Ready to run, with no core free."""

    @property
    def wall_s(self) -> float:
        return self.cpu_s + self.blocked_s + self.queued_s

    @property
    def own_s(self) -> float:
        """What it would take on a free core."""
        return self.cpu_s + self.blocked_s


@labels.stage("other")
class LoadTimer:
    """Measures the `LoadCost` of this thread from construction until `cost`."""

    def __init__(self, brief: bool = False) -> None:
        """`brief` skips the time in the run queue, since reading that would slow down a very short load."""
        self._brief = brief
        self._began = (time.perf_counter(), time.process_time(), 0.0 if brief else _run_queue_s())

    def cost(self) -> LoadCost:
        queued_s = 0.0 if self._brief else _run_queue_s() - self._began[2]
        cpu_s = time.process_time() - self._began[1]
        wall_s = time.perf_counter() - self._began[0]
        queued_s = min(queued_s, wall_s)
        cpu_s = min(cpu_s, wall_s - queued_s)  # The process's clock also counts other threads.
        return LoadCost(cpu_s, wall_s - queued_s - cpu_s, queued_s)


def _run_queue_s() -> float:
    """Linux only. Elsewhere this time looks like blocking, and the tuner's trials correct for it."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
