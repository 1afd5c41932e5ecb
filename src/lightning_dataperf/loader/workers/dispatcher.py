"""Batches in flight: who loads which, in what order they come out, and what happens when a worker is lost."""

import itertools
import logging
import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.loader.epoch import Epoch
from lightning_dataperf.loader.indices import UNKNOWN
from lightning_dataperf.loader.seeding import BatchSeed
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import Arena, Slot
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.loader.tuning.model import BULK_PREFETCH, QUICK_LOAD_S, Setting
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.loader.workers.messages import Cancel, Ready, Reply, Request, Unsupported
from lightning_dataperf.loader.workers.pool import CannotStart, Worker, WorkerPool
from lightning_dataperf.loader.workers.worker import run_worker
from lightning_dataperf.measure import labels
from lightning_dataperf.util.log import duration

NEW_WORKER_PATIENCE_S = 5.0
PATIENCE_S = 30.0
START_PATIENCE_S = 120.0
_DEATHS_BEFORE_ERROR = 3
_REQUESTS_PER_WORKER = 2  # One in hand and one waiting. More would queue behind a slow batch while others idle.
POLL_S = 0.05


class WorkerError(RuntimeError):
    """A failure that the user's own loader would have had too."""


@dataclass(eq=False)
class Task:
    """One batch, from the request for it until it is delivered or dropped."""

    position: int
    indices: Any
    worker: Worker | None = None
    slot: Slot | None = None
    reply: Reply | None = None
    opened: tuple[Any] | None = None
    deaths: int = 0
    dropped: bool = False


@labels.stage("receive")
class Dispatcher:
    """Keeps the wanted number of workers running, and each of them busy with the batches that come next."""

    def __init__(
        self,
        loader: DataLoader[Any],
        pool: WorkerPool,
        arena: Arena,
        tell: Callable[[str, int], None],
        recheck_due: Callable[[], bool],
    ) -> None:
        self._loader, self.pool, self._arena, self._tell, self._recheck_due = loader, pool, arena, tell, recheck_due
        self._tasks: dict[int, Task] = {}
        self._slowest_s, self._recent_s = 0.0, QUICK_LOAD_S
        self._failed_starts = 0
        self._suspect: tuple[Worker, float] | None = None
        self.hung = False
        """The first workers hang, as the user's own would."""
        self.ceiling: tuple[int, str] | None = None
        """The most workers that can run, and why no more."""
        self.start_failure: Failure | None = None
        """What the user's `worker_init_fn` raised in a worker that their own loader would have started."""

    @property
    def idle(self) -> bool:
        return not self._tasks and self.pool.empty

    def all_ready(self, workers: int) -> bool:
        return len(self.pool.workers) == workers and all(worker.ready for worker in self.pool.workers)

    def take(self, epoch: Epoch, indices: Any, setting: Setting, wait_for_start_s: float | None) -> Task | None:
        """The finished task for the epoch's current batch, or `None` if the caller should load it.

        `wait_for_start_s` is how long to wait while no worker is ready; `None` if the caller cannot load.
        """
        position, began = epoch.indices.position, time.monotonic()
        task = self._tasks.setdefault(position, Task(position, indices))
        in_bulk = self._recent_s < QUICK_LOAD_S and setting.prefetch >= BULK_PREFETCH
        if in_bulk and task.reply is not None and len(self._tasks) > setting.workers * setting.prefetch // 2:
            return self._tasks.pop(position)
        timeout_s = 0.0
        while True:
            self._collect(timeout_s)
            wanted = setting.workers if self.ceiling is None else min(setting.workers, self.ceiling[0])
            starting = self._resize(wanted, epoch.seed(position))
            self._dispatch(epoch, wanted * setting.prefetch, setting.prefetch if in_bulk else _REQUESTS_PER_WORKER)
            if task.reply is not None:
                if in_bulk:
                    self._open_small_batches()
                return self._tasks.pop(position)
            waited_s = time.monotonic() - began
            if task.worker is None and not any(worker.ready for worker in self.pool.staying):
                if not wanted or self.start_failure or (wait_for_start_s is not None and waited_s >= wait_for_start_s):
                    del self._tasks[position]
                    return None
            elif task.worker is not None and self._overdue(task.worker, wait_for_start_s is not None):
                self._drop(self._tasks.pop(position))
                return None
            if 0 < self._loader.timeout < waited_s:
                raise WorkerError(f"DataLoader timed out after {self._loader.timeout} seconds")
            timeout_s = 0.0 if starting else 0.002 if epoch.indices.forecasting or task.worker is None else POLL_S

    def open(self, task: Task) -> Any:
        """The task's batch. Its slot stays the batch's for as long as any view of it lives."""
        assert task.reply is not None and task.reply.batch is not None and task.worker is not None
        if not task.opened:
            if not task.reply.batch.uses_slot:
                self.release(task)
            slot, task.slot, copy = task.slot, None, not self._arena.can_lend
            task.opened = (unpack(task.reply.batch, slot and self._arena.lend(slot, task.worker.id), copy),)
        return task.opened[0]

    def finished(self, position: int) -> Task | None:
        self._collect(0.0)
        task = self._tasks.get(position)
        return task if task is not None and task.reply is not None else None

    def release(self, task: Task) -> None:
        if task.slot is not None and task.worker is not None:
            self._arena.give_back(task.slot, task.worker.id)
            task.slot = None

    def main_loaded(self, wall_s: float) -> None:
        """The caller has loaded a batch. If a silent worker had it, we now know which of the two is slow."""
        if self._suspect is not None:
            (worker, silent_since), self._suspect = self._suspect, None
            self._collect(0.0)
            silent_s = time.monotonic() - silent_since
            if worker in self.pool.workers and worker.heard_at == silent_since and silent_s > 4 * wall_s:
                self._abandon(worker, silent_s)
        self._slowest_s = max(self._slowest_s, wall_s)

    def cancel(self) -> None:
        """Forget every batch that was loaded ahead."""
        while self._tasks:
            self._drop(self._tasks.popitem()[1])
        for worker in self.pool.workers:
            if worker.tasks:
                worker.channel.send(Cancel())

    def stop_workers(self) -> None:
        self.cancel()
        for worker in list(self.pool.workers):
            self.pool.dismiss(worker)

    def close(self) -> None:
        self.stop_workers()
        self.pool.reap(self._gone, block=True)

    def limit(self, workers: int, reason: str) -> None:
        if self.ceiling is None or workers < self.ceiling[0]:
            self.ceiling = (workers, reason)

    def _open_small_batches(self) -> None:
        """After a step the caches are cold, and the second batch opens several times faster than the first."""
        for task in self._tasks.values():
            if task.reply is not None and task.reply.batch is not None and not task.reply.batch.uses_slot:
                self.open(task)

    def _resize(self, wanted: int, seed: BatchSeed) -> bool:
        """Move toward `wanted` workers, one start at a time so that no step waits long. True if more must start."""
        self.pool.reap(self._gone)
        for rank, worker in enumerate(sorted(self.pool.workers, key=lambda worker: worker.id)):
            worker.retiring = rank >= wanted
            if worker.retiring and not worker.tasks:
                self.pool.dismiss(worker)
            elif not worker.ready and worker.id >= self._loader.num_workers:
                silent_s = time.monotonic() - worker.heard_at
                if silent_s > START_PATIENCE_S:
                    self._abandon(worker, silent_s)
        if len(self.pool.workers) < wanted and not self.start_failure and self.pool.can_start_now:
            taken = {worker.id for worker in self.pool.workers}
            number = next(number for number in itertools.count() if number not in taken)
            try:
                self.pool.start(run_worker, number, max(wanted, number + 1), BatchSeed((seed.key, number)))
            except CannotStart as error:
                self.limit(len(self.pool.workers), str(error))
            return True
        return False

    def _dispatch(self, epoch: Epoch, depth: int, requests_per_worker: int) -> None:
        available = [worker for worker in self.pool.workers if worker.ready and not worker.retiring]
        first = epoch.indices.position
        for position in range(first, first + depth + 1):
            task = self._tasks.get(position)
            if task is not None and task.worker is not None:
                continue
            worker = min(available, key=lambda worker: len(worker.tasks), default=None)
            if worker is None or len(worker.tasks) >= requests_per_worker:
                return
            if worker.tasks and len(available) < len(self.pool.staying) and self.pool.forks and not worker.delivered:
                return  # Leave it for a worker that is about to be ready.
            if task is None:
                indices = UNKNOWN if first < epoch.horizon <= position else epoch.indices.peek(position)
                if indices is UNKNOWN:
                    return
                task = self._tasks[position] = Task(position, indices)
            task.worker, task.slot = worker, self._arena.take(worker.id)
            if not worker.tasks:
                worker.heard_at = time.monotonic()
            worker.tasks.append(task)
            worker.channel.send(Request(pack(task.indices), epoch.seed(position), task.slot, self._recheck_due()))

    def _collect(self, timeout_s: float) -> None:
        if not self.pool.workers:
            return
        readable = channel.wait([worker.channel for worker in self.pool.workers], timeout_s)
        for worker in list(self.pool.workers):
            if worker.channel.fileno() in readable:
                for message in worker.channel.receive():
                    self._on_message(worker, message)
                if worker.channel.closed and worker in self.pool.workers:
                    self._died(worker)
            elif timeout_s >= POLL_S and not readable and not worker.process.is_alive():
                self._died(worker)  # Its own children may be holding its channel open.

    def _on_message(self, worker: Worker, message: Any) -> None:
        worker.heard_at = time.monotonic()
        if isinstance(message, Ready):
            worker.ready, worker.set_up = True, message.changed
        elif isinstance(message, Reply):
            task = worker.tasks.popleft()
            task.reply = message
            if message.batch is not None:
                worker.delivered, self._failed_starts = True, 0
            self._arena.expect(message.needed_bytes)
            self._slowest_s = max(self._slowest_s, message.cost.wall_s)
            self._recent_s += (message.cost.wall_s - self._recent_s) / 8
            if task.dropped:
                self.release(task)
        else:
            self.pool.dismiss(worker)
            if isinstance(message, Unsupported):
                self.limit(0, f"a worker could not take over the dataset ({message.reason})")
            elif worker.id < self._loader.num_workers:
                self.start_failure = message
            else:
                self.limit(worker.id, f"`worker_init_fn` failed in worker {worker.id} ({message.summary})")

    def _overdue(self, worker: Worker, main_may_load: bool) -> bool:
        """Whether the caller should load this worker's batch, to learn if the worker hangs."""
        if not main_may_load and not any(other.delivered for other in self.pool.workers):
            self.hung = worker.hang_detector.hangs()
            return self.hung
        patience_s = PATIENCE_S if worker.delivered or not self.pool.forks else NEW_WORKER_PATIENCE_S
        silent_s = time.monotonic() - worker.heard_at
        if silent_s < max(patience_s, 10 * self._slowest_s):
            return False
        if main_may_load:
            self._suspect = (worker, worker.heard_at)
            return True
        if not worker.delivered:
            self._abandon(worker, silent_s)
        return False

    def _abandon(self, worker: Worker, silent_s: float) -> None:
        self._replace(worker)
        reason = f"a worker hung for {duration(silent_s)}, perhaps on a lock that was held as it started"
        if worker.delivered:
            self._tell(f"{reason}; replacing it", logging.WARNING)
            return
        for other in [other for other in self.pool.workers if not other.delivered and other.tasks]:
            self._replace(other)
        self.limit(sum(other.delivered for other in self.pool.workers), reason)

    def _died(self, worker: Worker) -> None:
        worker.process.join(1.0)
        cause, pid = _cause(worker.process.exitcode), worker.process.pid
        task = worker.tasks[0] if worker.tasks and not worker.tasks[0].dropped else None
        self._replace(worker)
        if not worker.ready:
            self._failed_starts += 1
            if self._failed_starts >= _DEATHS_BEFORE_ERROR or not self.pool.forks:
                self.limit(len(self.pool.workers), f"workers die as they start ({cause})")
            return
        if task is not None:
            task.deaths += 1
            if task.deaths >= _DEATHS_BEFORE_ERROR:
                raise WorkerError(
                    f"{task.deaths} workers in a row died ({cause}) while loading batch {task.position}, indices "
                    f"{str(task.indices)[:200]}. Look for a sample that crashes its decoder, or for a lack of memory; "
                    "`max_workers=0` loads it in the main process."
                )
        self._tell(f"worker {pid} died ({cause}); loading its batches again", logging.WARNING)

    def _replace(self, worker: Worker) -> None:
        """Kill a worker and put its batches back in line. Their slots stay with it until it is surely gone."""
        self.pool.dismiss(worker, kill=True)
        lost, worker.tasks = worker.tasks, deque(replace(task) for task in worker.tasks)
        for task in lost:
            task.worker, task.slot = None, None

    def _drop(self, task: Task) -> None:
        task.dropped = True
        if task.reply is not None:
            self.release(task)

    def _gone(self, worker: Worker) -> None:
        while worker.tasks:
            self.release(worker.tasks.pop())


def _cause(exit_code: int | None) -> str:
    if exit_code is not None and -exit_code in signal.valid_signals():
        return f"signal {-exit_code}, {signal.strsignal(-exit_code)}"
    return f"exit code {exit_code}"
