"""The executor that loads in the training process."""

import contextlib
from collections import deque
from collections.abc import Mapping
from typing import Any

from lightning_dataperf.loader.executors.base import Result, Task, WorkerFacts
from lightning_dataperf.loader.fetch import Fetcher, OnSample
from lightning_dataperf.loader.transport.arena import Arena, LazyWriter
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.process.child import one_thread_here
from lightning_dataperf.util import generators


class InlineExecutor:
    """Loads one task at each `poll`, and puts back each generator that it seeded."""

    ready_workers = 0

    def __init__(self, fetcher: Fetcher, named: Mapping[str, Any], shared_bytes: int, facts: WorkerFacts) -> None:
        self._fetcher, self._facts, self._arena = fetcher, facts, Arena(shared_bytes)
        self._named = {} if fetcher.only_indexes else named
        self._waiting: deque[Task] = deque()

    def submit(self, task: Task) -> None:
        self._waiting.append(task)

    def poll(self, timeout_s: float) -> None:
        if self._waiting and not (task := self._waiting.popleft()).cancelled:
            task.result = self.load(task)

    def load(self, task: Task, one_thread: bool = False, on_sample: OnSample | None = None) -> Result:
        named = self._named if task.seed.watches_draws else {}
        writer, fresh_slots = LazyWriter(self._arena), self._arena.fresh_slots
        saved = generators.save([named[name] for name in task.seed.keys if name in named])
        try:
            if saved:
                task.seed.apply(named, keep_initial_seed=not self._fetcher.with_workers)
            before = generators.fingerprints(named)
            with one_thread_here() if one_thread else contextlib.nullcontext():
                result = _result(*self._fetcher.load(task.indices, writer.allocate, on_sample))
            result.drew_from = generators.drawn_from(named, before)
        finally:
            generators.restore_all(saved)
        self._arena.expect(writer.needed_bytes)
        self._facts.batch_bytes = max(self._facts.batch_bytes, writer.needed_bytes)
        result.into_new_memory = fresh_slots != self._arena.fresh_slots
        return result

    def resize(self, setting: Setting) -> None:
        """It has none. While others load, it needs no memory for batches."""
        if setting.workers:
            self._arena.trim()

    def worker_states(self) -> dict[str, str]:
        return {}

    def close(self) -> None:
        self._arena.close()


def _result(batch: Any, error: Exception | None, cost: LoadCost) -> Result:
    """No variable of the caller's may hold `error`, whose traceback holds that caller."""
    return Result(lambda: batch, error, cost)
