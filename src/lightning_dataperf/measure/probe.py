"""What loading one batch cost, measured in the process that loads it."""

import os
import time
from typing import NamedTuple

from lightning_dataperf.measure import labels

BRIEF_S = 0.001


class LoadCost(NamedTuple):
    cpu_s: float = 0.0
    blocked_s: float = 0.0
    """Asleep on storage, the network or a lock. More workers than cores help with this part alone."""
    queued_s: float = 0.0
    """Ready to run, with no core free."""

    @property
    def wall_s(self) -> float:
        return self.cpu_s + self.blocked_s + self.queued_s


@labels.stage("other")
class Probe:
    def __init__(self, brief: bool = False) -> None:
        """For a `brief` load we skip the run queue, which takes a good part of such a load's time to read."""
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
    """Only Linux tells. Elsewhere this time looks like blocking, and the tuner's trials correct for it."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return 0.0
    try:
        return int(os.read(descriptor, 128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
    finally:
        os.close(descriptor)
