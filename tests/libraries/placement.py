"""Tells where a tuned loader's batches were loaded, from public behaviour alone."""

import enum
import statistics

from tests.libraries.runs import FORCED_WORKERS, Run


class Placement(enum.Enum):
    ELASTIC = "elastic"
    """The tuner chooses the worker count."""
    FIXED = "fixed"
    """The user's workers load, and their batches come through our transport."""
    MAIN_PROCESS = "main process"


def observed(tuned: Run, stock: Run) -> Placement | None:
    """The placement that the run settled on, or `None` if its stock workers were left as they were."""
    workers = _settled_workers(tuned)
    if tuned.decided_workers == FORCED_WORKERS <= max(_second_half(tuned.children)):  # They start anew in each epoch.
        return Placement.ELASTIC
    if tuned.decided_workers == 0 or workers == 0:  # Workers that it has given up may not have ended yet.
        return Placement.MAIN_PROCESS
    if workers == _settled_workers(stock) and all(stock.torch_shared) and not any(_second_half(tuned.torch_shared)):
        return Placement.FIXED
    return None


def _settled_workers(run):
    return statistics.median_low(_second_half(run.children))  # Short-lived children do not count.


def _second_half(values):
    return values[len(values) // 2 :]
