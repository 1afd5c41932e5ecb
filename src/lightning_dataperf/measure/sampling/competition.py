"""How much of this process's share of the cores other programs use, and which programs those are."""

import contextlib
import time

import psutil

from lightning_dataperf.measure.records import Competition
from lightning_dataperf.process import affinity

_SHORTEST_S = 0.5
"""The kernel counts in hundredths of a second, which is too coarse for a shorter run."""
_NOTICEABLE_CORES, _LISTED = 0.25, 3


class CompetitionMeter:
    """The busy time of the cores that we may use, less that of this process and all its descendants."""

    def __init__(self, cores: float) -> None:
        self._cores, self._allowed = cores, sorted(affinity.own())
        self._began, self._before_s = time.monotonic(), self._others_s(_family())

    def read(self) -> Competition:
        family, elapsed_s = _family(), time.monotonic() - self._began
        others_s = self._others_s(family)
        if elapsed_s < _SHORTEST_S or others_s is None or self._before_s is None:
            return Competition()
        left = len(self._allowed) - (others_s - self._before_s) / elapsed_s
        if (taken := min(self._cores - left, self._cores)) < _NOTICEABLE_CORES:
            return Competition()
        ours = {process.pid for process in family}
        running = (each for each in psutil.process_iter() if each.pid not in ours)
        return Competition(taken, list(filter(None, map(self._name_if_running, running)))[:_LISTED])

    def _others_s(self, family: list[psutil.Process]) -> float | None:
        ours_s = 0.0
        for process in family:
            with contextlib.suppress(psutil.Error):
                ours_s += sum(process.cpu_times()[:4])  # The last two are of its children that have ended.
        try:
            cores = psutil.cpu_times(percpu=True)
            return (
                float(sum(cores[core].user + cores[core].nice + cores[core].system for core in self._allowed)) - ours_s
            )
        except (OSError, IndexError, AttributeError):
            return None

    def _name_if_running(self, process: psutil.Process) -> str | None:
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS does not tell a process's core.
            runs = process.status() == psutil.STATUS_RUNNING and process.cpu_num() in self._allowed
            if runs and process.memory_info().rss:  # The kernel's own threads have no memory.
                return f"{process.name()} (pid {process.pid})"
        return None


def _family() -> list[psutil.Process]:
    try:
        own = psutil.Process()
        return [own, *own.children(recursive=True)]
    except psutil.Error:
        return []
