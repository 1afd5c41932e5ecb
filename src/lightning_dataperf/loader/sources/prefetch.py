"""The batches that are loaded ahead: asked for in order, finished in any order, and taken in order."""

import math
import time

from lightning_dataperf.loader.executors.base import Executor, Result, Task, WorkerError
from lightning_dataperf.loader.executors.processes import POLL_S
from lightning_dataperf.loader.sources.indices import UNKNOWN, IndexStream, same_indices
from lightning_dataperf.loader.sources.seeding import PassSeeding
from lightning_dataperf.loader.tuning.model import BULK_PREFETCH, Setting
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.load_cost import QUICK_LOAD_S

_FORECAST_POLL_S = 0.002


@labels.stage("receive")
class Prefetcher:
    """Keeps an executor busy with the batches that come next."""

    def __init__(self, executor: Executor, indices: IndexStream, seeding: PassSeeding, timeout_s: float) -> None:
        """`timeout_s` is the user's, or 0."""
        self.executor, self._indices, self._seeding, self._timeout_s = executor, indices, seeding, timeout_s
        self._tasks: dict[int, Task] = {}
        """For consecutive batches."""

    def take(self, indices: object, setting: Setting, horizon: float, patience_s: float = math.inf) -> Result | None:
        """The current batch, or `None` if it has not come within `patience_s`. None is asked for from `horizon` on."""
        current, depth, began = self._indices.batch_index, setting.depth, time.monotonic()
        if (task := self._tasks.get(current)) is None or not same_indices(task.indices, indices):
            self.cancel()
            task = self._submit(current, indices)
        # Batches that load this quickly are cheaper to ask for and to receive several at a time.
        quick = task.result is not None and task.result.cost.wall_s < QUICK_LOAD_S and setting.prefetch >= BULK_PREFETCH
        timeout_s = None if quick and len(self._tasks) > depth // 2 else 0.0
        while timeout_s is not None:
            filled = self._fill(
                current + len(self._tasks), min(current + depth + 1, horizon if current < horizon else math.inf)
            )
            self.executor.poll(timeout_s)
            waited_s = time.monotonic() - began
            if task.result is not None or waited_s > patience_s:
                break
            if 0 < self._timeout_s < waited_s:
                raise WorkerError(f"DataLoader timed out after {self._timeout_s} seconds")
            timeout_s = POLL_S if filled or not self._indices.is_forecasting else _FORECAST_POLL_S
        return self._tasks.pop(current).result

    def peek(self) -> Result | None:
        self.executor.poll(0.0)
        task = self._tasks.get(self._indices.batch_index + 1)
        return task.result if task else None

    def cancel(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    def _fill(self, first: int, end: float) -> bool:
        for batch_index in range(first, int(end)):
            if (indices := self._indices.peek(batch_index)) is UNKNOWN:
                return False
            self._submit(batch_index, indices)
        return True

    def _submit(self, batch_index: int, indices: object) -> Task:
        task = self._tasks[batch_index] = Task(indices, self._seeding.ahead(batch_index))
        self.executor.submit(task)
        return task
