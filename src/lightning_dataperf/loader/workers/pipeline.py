"""Batches in flight: who loads which, in what order they come out, and what happens when a worker is lost."""

import logging
import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.loader.feed import UNKNOWN
from lightning_dataperf.loader.stream import Stream
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import Arena, Slot
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.loader.tuning.model import BULK_PREFETCH, QUICK_LOAD_S, Setting
from lightning_dataperf.loader.workers.crew import CannotStart, Crew, Worker
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.loader.workers.messages import Cancel, Order, Ready, Reply, Unfit
from lightning_dataperf.measure import labels
from lightning_dataperf.util.log import duration

NEW_WORKER_PATIENCE_S = 5.0
PATIENCE_S = 30.0
START_PATIENCE_S = 120.0
_DEATHS_BEFORE_ERROR = 3
_ORDERS_PER_WORKER = 2  # One in hand and one waiting. More would queue behind a slow batch while others idle.
_POLL_S = 0.05


class WorkerError(RuntimeError):
    """A failure that the user's own loader would have had too."""


@dataclass(eq=False)
class Task:
    position: int
    indices: Any
    worker: Worker | None = None
    slot: Slot | None = None
    reply: Reply | None = None
    opened: tuple[Any] | None = None
    deaths: int = 0
    dropped: bool = False


@labels.stage("receive")
class Pipeline:
    def __init__(self, loader: DataLoader[Any], crew: Crew, arena: Arena, tell: Callable[[str, int], None]) -> None:
        self._loader, self.crew, self._arena, self._tell = loader, crew, arena, tell
        self._tasks: dict[int, Task] = {}
        self._slowest_s, self._recent_s = 0.0, QUICK_LOAD_S
        self._failed_starts = 0
        self._suspect: tuple[Worker, float] | None = None
        self.inspect = True
        self.ceiling: tuple[int, str] | None = None
        """The most workers that can run, and why no more."""
        self.start_failure: Failure | None = None
        """What the user's `worker_init_fn` raised in a worker that their own loader would have started."""

    @property
    def idle(self) -> bool:
        return not self._tasks and self.crew.empty

    def staffed(self, workers: int) -> bool:
        return len(self.crew.workers) == workers and all(member.ready for member in self.crew.workers)

    def take(self, stream: Stream, indices: Any, setting: Setting, wait_for_start_s: float | None) -> Task | None:
        """The finished task for the feed's current batch, or `None` if the caller should load it.

        `wait_for_start_s` is how long to wait while no worker is ready; `None` if the caller cannot load.
        """
        position, began = stream.feed.position, time.monotonic()
        task = self._tasks.setdefault(position, Task(position, indices))
        in_bulk = self._recent_s < QUICK_LOAD_S and setting.prefetch >= BULK_PREFETCH
        if in_bulk and task.reply is not None and len(self._tasks) > setting.workers * setting.prefetch // 2:
            return self._tasks.pop(position)
        timeout_s = 0.0
        while True:
            self._collect(timeout_s)
            wanted = setting.workers if self.ceiling is None else min(setting.workers, self.ceiling[0])
            starting = self._staff(wanted, stream.key(position))
            self._dispatch(stream, wanted * setting.prefetch, setting.prefetch if in_bulk else _ORDERS_PER_WORKER)
            if task.reply is not None:
                if in_bulk:
                    self._open_small_batches()
                return self._tasks.pop(position)
            waited_s = time.monotonic() - began
            if task.worker is None and not any(member.ready for member in self.crew.staying):
                if not wanted or self.start_failure or (wait_for_start_s is not None and waited_s >= wait_for_start_s):
                    del self._tasks[position]
                    return None
            elif task.worker is not None and self._overdue(task.worker, wait_for_start_s is not None):
                self._drop(self._tasks.pop(position))
                return None
            if 0 < self._loader.timeout < waited_s:
                raise WorkerError(f"DataLoader timed out after {self._loader.timeout} seconds")
            timeout_s = 0.0 if starting else 0.002 if stream.feed.scouting or task.worker is None else _POLL_S

    def open(self, task: Task) -> Any:
        """The task's batch. Its slot stays the batch's for as long as any view of it lives."""
        assert task.reply is not None and task.reply.batch is not None and task.worker is not None
        if not task.opened:
            if not task.reply.batch.places:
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
            (member, silent_since), self._suspect = self._suspect, None
            self._collect(0.0)
            silent_s = time.monotonic() - silent_since
            if member in self.crew.workers and member.heard_at == silent_since and silent_s > 4 * wall_s:
                self._abandon(member, silent_s)
        self._slowest_s = max(self._slowest_s, wall_s)

    def cancel(self) -> None:
        """Forget every batch that was loaded ahead."""
        while self._tasks:
            self._drop(self._tasks.popitem()[1])
        for member in self.crew.workers:
            if member.tasks:
                member.channel.send(Cancel())

    def stop_workers(self) -> None:
        self.cancel()
        for member in list(self.crew.workers):
            self.crew.dismiss(member)

    def close(self) -> None:
        self.stop_workers()
        self.crew.reap(self._gone, block=True)

    def limit(self, workers: int, reason: str) -> None:
        if self.ceiling is None or workers < self.ceiling[0]:
            self.ceiling = (workers, reason)

    def _open_small_batches(self) -> None:
        """After a step the caches are cold, and the second batch opens several times faster than the first."""
        for task in self._tasks.values():
            if task.reply is not None and task.reply.batch is not None and not task.reply.batch.places:
                self.open(task)

    def _staff(self, wanted: int, key: bytes) -> bool:
        """Move toward `wanted` workers, one start at a time so that no step waits long. True if more must start."""
        self.crew.reap(self._gone)
        for rank, member in enumerate(sorted(self.crew.workers, key=lambda member: member.id)):
            member.retiring = rank >= wanted
            if member.retiring and not member.tasks:
                self.crew.dismiss(member)
            elif not member.ready and member.id >= self._loader.num_workers:
                silent_s = time.monotonic() - member.heard_at
                if silent_s > START_PATIENCE_S:
                    self._abandon(member, silent_s)
        if len(self.crew.workers) < wanted and not self.start_failure:
            try:
                self.crew.start_one(wanted, key, self.inspect)
            except CannotStart as error:
                self.limit(len(self.crew.workers), str(error))
            return True
        return False

    def _dispatch(self, stream: Stream, depth: int, orders_per_worker: int) -> None:
        available = [member for member in self.crew.workers if member.ready and not member.retiring]
        first = stream.feed.position
        for position in range(first, first + depth + 1):
            task = self._tasks.get(position)
            if task is not None and task.worker is not None:
                continue
            member = min(available, key=lambda member: len(member.tasks), default=None)
            if member is None or len(member.tasks) >= orders_per_worker:
                return
            if member.tasks and len(available) < len(self.crew.staying) and self.crew.forks and not member.proven:
                return  # Leave it for a worker that is about to be ready.
            if task is None:
                indices = UNKNOWN if first < stream.horizon <= position else stream.feed.peek(position)
                if indices is UNKNOWN:
                    return
                task = self._tasks[position] = Task(position, indices)
            task.worker, task.slot = member, self._arena.take(member.id)
            if not member.tasks:
                member.heard_at = time.monotonic()
            member.tasks.append(task)
            member.channel.send(Order(pack(task.indices), stream.key(position), task.slot))

    def _collect(self, timeout_s: float) -> None:
        if not self.crew.workers:
            return
        readable = channel.wait([member.channel for member in self.crew.workers], timeout_s)
        for member in list(self.crew.workers):
            if member.channel.fileno() in readable:
                for message in member.channel.receive():
                    self._hear(member, message)
                if member.channel.closed and member in self.crew.workers:
                    self._died(member)
            elif timeout_s >= _POLL_S and not readable and not member.process.is_alive():
                self._died(member)  # Its own children may be holding its channel open.

    def _hear(self, member: Worker, message: Any) -> None:
        member.heard_at = time.monotonic()
        if isinstance(message, Ready):
            member.ready, member.set_up = True, message.changed
        elif isinstance(message, Reply):
            task = member.tasks.popleft()
            task.reply = message
            if message.batch is not None:
                member.proven, self._failed_starts = True, 0
            self._arena.expect(message.needed_bytes)
            self._slowest_s = max(self._slowest_s, message.cost.wall_s)
            self._recent_s += (message.cost.wall_s - self._recent_s) / 8
            if task.dropped:
                self.release(task)
        else:
            self.crew.dismiss(member)
            if isinstance(message, Unfit):
                self.limit(0, f"a worker could not take over the dataset ({message.reason})")
            elif member.id < self._loader.num_workers:
                self.start_failure = message
            else:
                self.limit(member.id, f"`worker_init_fn` failed in worker {member.id} ({message.summary})")

    def _overdue(self, member: Worker, main_may_load: bool) -> bool:
        """Whether the caller should load this worker's batch, to learn if the worker hangs."""
        patience_s = PATIENCE_S if member.proven or not self.crew.forks else NEW_WORKER_PATIENCE_S
        silent_s = time.monotonic() - member.heard_at
        if silent_s < max(patience_s, 10 * self._slowest_s):
            return False
        if main_may_load:
            self._suspect = (member, member.heard_at)
            return True
        if not member.proven and any(other.proven for other in self.crew.workers):
            self._abandon(member, silent_s)
        return False

    def _abandon(self, member: Worker, silent_s: float) -> None:
        self._replace(member)
        reason = f"a worker hung for {duration(silent_s)}, perhaps on a lock that was held as it started"
        if member.proven:
            self._tell(f"{reason}; replacing it", logging.WARNING)
            return
        for other in [other for other in self.crew.workers if not other.proven and other.tasks]:
            self._replace(other)
        self.limit(sum(other.proven for other in self.crew.workers), reason)

    def _died(self, member: Worker) -> None:
        member.process.join(1.0)
        cause, pid = _cause(member.process.exitcode), member.process.pid
        task = member.tasks[0] if member.tasks and not member.tasks[0].dropped else None
        self._replace(member)
        if not member.ready:
            self._failed_starts += 1
            if self._failed_starts >= _DEATHS_BEFORE_ERROR or not self.crew.forks:
                self.limit(len(self.crew.workers), f"workers die as they start ({cause})")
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

    def _replace(self, member: Worker) -> None:
        """Kill a worker and put its batches back in line. Their slots stay with it until it is surely gone."""
        self.crew.dismiss(member, kill=True)
        lost, member.tasks = member.tasks, deque(replace(task) for task in member.tasks)
        for task in lost:
            task.worker, task.slot = None, None

    def _drop(self, task: Task) -> None:
        task.dropped = True
        if task.reply is not None:
            self.release(task)

    def _gone(self, member: Worker) -> None:
        while member.tasks:
            self.release(member.tasks.pop())


def _cause(exit_code: int | None) -> str:
    if exit_code is not None and -exit_code in signal.valid_signals():
        return f"signal {-exit_code}, {signal.strsignal(-exit_code)}"
    return f"exit code {exit_code}"
