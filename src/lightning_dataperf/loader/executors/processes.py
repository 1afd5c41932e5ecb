"""The executor with worker processes: who loads which batch, and what happens when a worker is lost."""

import dataclasses
import itertools
import logging
import math
import signal
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_dataperf.loader.executors.base import NoWorkers, Result, Task, WorkerError, WorkerFacts, WorkersHang
from lightning_dataperf.loader.executors.dataset_copy import WorkerSetup
from lightning_dataperf.loader.executors.failure import Failure
from lightning_dataperf.loader.executors.launchers import ChildProcess, make_launcher
from lightning_dataperf.loader.executors.messages import Ready, Reply, Request, Unsupported
from lightning_dataperf.loader.executors.worker import run_worker
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import LARGE_BYTES, Arena, Slot
from lightning_dataperf.loader.transport.packing import Packed, pack, unpack
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child

POLL_S = 0.05
_DEATHS_BEFORE_ERROR = 3
_EXIT_PATIENCE_S = 5.0


class InitFailed(Exception):
    """`worker_init_fn` raised this exception's cause, in a worker that the user's own loader would have started."""


@dataclasses.dataclass(eq=False)
class LocalWorker:
    """The main process's record of one worker."""

    id: int
    process: ChildProcess
    ready: bool = False
    requests: deque[tuple[Task, Slot | None, bool]] = dataclasses.field(default_factory=deque)
    """Each with its slot, and whether that is new memory."""
    hang_detector: child.HangDetector | None = None


@labels.stage("receive")
class ProcessExecutor:
    """Keeps the wanted number of workers running. Each task goes to the one with the least to do."""

    def __init__(
        self,
        context: Any,
        setup: WorkerSetup,
        shared_bytes: int,
        cores: float,
        facts: WorkerFacts,
        tell: Callable[[str, int], None],
    ) -> None:
        """`context` is the `multiprocessing_context` of the user's loader. No process starts before `resize`."""
        self._setup, self._facts, self._tell = setup, facts, tell
        self._arena = Arena(shared_bytes)
        self._arena.expect(facts.batch_bytes)
        try:
            self._launcher = make_launcher(context, setup, self._arena)
        except BaseException:
            self._arena.close()
            raise
        self.forks = self._launcher.forks
        # A worker that does not fork spends seconds of a core on imports, so only so many start at a time.
        self._max_starting = math.inf if self.forks else max(math.ceil(cores), setup.users_workers)
        self._starts_at_once = self.forks and setup.worker_init_fn is None
        self._workers: list[LocalWorker] = []
        self._waiting: deque[Task] = deque()
        self._states: dict[str, str] | None = None if setup.worker_init_fn else {}
        self._wanted = self._failed_starts = self._trim_in = 0
        self._delivered = False
        self._load_s, self._absence_s, self._left_at = math.inf, 0.0, time.monotonic()

    @property
    def ready_workers(self) -> int:
        return sum(worker.ready or self._starts_at_once for worker in self._workers)

    def submit(self, task: Task) -> None:
        self._waiting.append(task)

    def poll(self, timeout_s: float) -> None:
        self._absence_s = max(time.monotonic() - self._left_at, 0.98 * self._absence_s)
        if timeout_s:
            self._dispatch()
        self._collect(min(timeout_s, POLL_S))
        self._adjust_workers()
        self._dispatch()
        self._left_at = time.monotonic()

    def resize(self, setting: Setting) -> None:
        if setting.workers < self._wanted:  # Give memory back once what was loaded ahead has been used up.
            self._trim_in = 4 * self._wanted
        if setting.workers != self._wanted:
            self._wanted = setting.workers
            self._adjust_workers()

    def worker_states(self) -> dict[str, str]:
        while self._states is None:
            self.poll(POLL_S)
        return self._states

    def close(self) -> None:
        with child.ctrl_c_held():
            for worker in self._workers:
                # A pure reader leaves nothing half done, and one that is still importing has done nothing yet.
                if (worker.requests and not self._setup.users_workers) or not (worker.ready or self.forks):
                    self._launcher.kill(worker.process)
            self._workers, self._facts.pids = [], []
            self._launcher.close()
            self._arena.close()

    @property
    def _allowed(self) -> int:
        """Workers with an id below this take tasks. Any others leave once they have finished theirs."""
        return min(self._wanted, self._facts.ceiling[0]) if self._facts.ceiling else self._wanted

    @property
    def _requests_per_worker(self) -> float:
        """Enough to stay busy until we are back. More would queue behind a slow batch."""
        return max(2, self._absence_s / self._load_s + 1)

    def _channels(self) -> list[channel.Channel]:
        """Those on which a message ends a wait."""
        return [each.process.channel for each in self._workers]

    def _adjust_workers(self) -> None:
        for worker in [worker for worker in self._workers if worker.id >= self._allowed and not worker.requests]:
            self._workers.remove(worker)
            worker.process.channel.close()
            self._facts.pids = []
        while len(self._workers) < self._allowed and len(self._workers) - self.ready_workers < self._max_starting:
            taken = {worker.id for worker in self._workers}
            worker_id = next(number for number in itertools.count() if number not in taken)
            try:
                self._workers.append(LocalWorker(worker_id, self._launcher.start(run_worker, worker_id)))
            except NoWorkers as error:
                self._limit(worker_id, str(error))
            self._facts.start_s = self._launcher.start_s
        if len(self._facts.pids) != len(self._workers):
            self._launcher.poll()
            self._facts.pids = [worker.process.pid for worker in self._workers if worker.process.pid]

    def _limit(self, workers: int, reason: str) -> None:
        if not workers:
            raise NoWorkers(reason)
        self._facts.ceiling = min(self._facts.ceiling or (workers, reason), (workers, reason))

    def _dispatch(self) -> None:
        allowed, most = self._allowed, self._requests_per_worker
        usable = [each for each in self._workers if each.id < allowed and (each.ready or self._starts_at_once)]
        if self.forks and len(usable) < allowed and not self._delivered:
            most = 1  # Leave the next task for a worker that is about to be ready.
        while self._waiting and usable:
            worker = min(usable, key=lambda worker: len(worker.requests))
            if len(worker.requests) >= most:
                return
            if not (task := self._waiting.popleft()).cancelled:
                fresh_slots, slot = self._arena.fresh_slots, self._arena.take(worker.id)
                worker.requests.append((task, slot, fresh_slots != self._arena.fresh_slots))
                worker.process.channel.send(Request(pack(task.indices), task.seed, slot))

    def _collect(self, timeout_s: float) -> None:
        readable = channel.wait([each for each in self._channels() if not each.closed], timeout_s)
        silent = timeout_s >= POLL_S and not readable
        if silent:
            self._launcher.poll()
        for worker in list(self._workers):
            ours = worker.process.channel
            for message in ours.receive() if ours.fileno() in readable else ():
                self._on_message(worker, message)
            # A dead worker's own children may be holding its channel open.
            if worker in self._workers and (ours.closed or (silent and worker.process.exit_code is not None)):
                self._on_death(worker)
            elif silent and self._hangs(worker):
                if not self._delivered:
                    self._remove(worker, kill=True)
                    raise WorkersHang(child.HANG_REASON)
                self._launcher.kill(worker.process)

    def _on_message(self, worker: LocalWorker, message: Ready | Reply | Failure | Unsupported) -> None:
        if isinstance(message, Reply):
            self._on_reply(worker, message)
        elif isinstance(message, Ready):
            worker.ready = True
            if worker.id == 0 and self._states is None:
                self._states = message.states
        else:
            self._remove(worker, kill=False)
            if isinstance(message, Unsupported):
                raise NoWorkers(message.reason)
            if worker.id < self._setup.users_workers:
                raise InitFailed from message.exception()
            self._limit(worker.id, f"`worker_init_fn` failed in worker {worker.id} ({message.summary})")

    def _on_reply(self, worker: LocalWorker, reply: Reply) -> None:
        task, slot, is_new = worker.requests.popleft()
        arena, failure, users_workers = self._arena, reply.failure, self._setup.users_workers
        delivery = Delivery(arena, slot, worker.id, reply.batch)
        arena.expect(reply.needed_bytes)
        self._facts.batch_bytes, self._delivered, self._failed_starts = arena.batch_bytes, True, 0
        wall_s = max(reply.cost.wall_s, 1e-5)
        self._load_s = wall_s if math.isinf(self._load_s) else self._load_s + (wall_s - self._load_s) / 8
        self._trim_in -= 1
        if self._trim_in == 0:
            arena.trim()
        if isinstance(failure, Unsupported):
            raise NoWorkers(failure.reason)
        if task.cancelled:
            delivery.discard()
        elif failure and worker.id >= users_workers and self._setup.needs_a_worker:
            self._limit(users_workers, f"worker {worker.id} raised {failure.summary}")  # A table with a row for each?
            self._waiting.appendleft(task)
        else:
            error, is_new = failure.exception() if failure else None, is_new and reply.needed_bytes >= LARGE_BYTES
            task.result = Result(
                delivery.open, error, reply.cost, reply.drew_from, reply.effects, is_new, delivery.discard
            )
            if delivery.slot is None and not failure:
                _ = task.result.batch  # After a step the caches are cold, and the second batch opens far faster.

    def _hangs(self, worker: LocalWorker) -> bool:
        if worker.process.pid is None or (worker.ready and not worker.requests):
            return False
        worker.hang_detector = worker.hang_detector or child.HangDetector(worker.process.pid)
        return worker.hang_detector.hangs()

    def _on_death(self, worker: LocalWorker) -> None:
        task = worker.requests[0][0] if worker.requests and worker.ready else None
        self._remove(worker, kill=False)
        cause = _cause(worker.process.exit_code)
        if not worker.ready:
            self._failed_starts += 1
            if self._failed_starts >= _DEATHS_BEFORE_ERROR * self._wanted or not self.forks:
                self._limit(worker.id, f"workers die as they start ({cause})")
            return
        if task is not None and not task.cancelled:
            task.deaths += 1
            if task.deaths >= _DEATHS_BEFORE_ERROR:
                raise WorkerError(
                    f"{task.deaths} workers in a row died ({cause}) while loading batch {task.seed.batch_index}, "
                    f"indices {str(task.indices)[:200]}. Look for a sample that crashes its decoder, or for a lack of "
                    "memory; `max_workers=0` loads it in the main process."
                )
        self._tell(f"worker {worker.process.pid} died ({cause}); loading its batches again", logging.WARNING)

    def _remove(self, worker: LocalWorker, kill: bool) -> None:
        """Put its tasks back in line. Their slots are free only once it is surely gone."""
        self._workers.remove(worker)
        self._facts.pids = []
        if kill:
            self._launcher.kill(worker.process)
        deadline = time.monotonic() + _EXIT_PATIENCE_S
        while worker.process.exit_code is None and time.monotonic() < deadline:
            time.sleep(0.001)
            self._launcher.poll()
        worker.process.channel.close()
        for task, slot, _ in reversed(worker.requests):
            self._waiting.appendleft(task)
            if slot is not None and worker.process.exit_code is not None:
                self._arena.give_back(slot, worker.id)


class Delivery:
    """A batch as a worker sent it. Its slot is the batch's for as long as any view of it lives."""

    def __init__(self, arena: Arena, slot: Slot | None, worker_id: int, packed: Packed | None) -> None:
        self._arena, self.slot, self._worker_id, self._packed = arena, slot, worker_id, packed
        if packed is None or not packed.uses_slot:
            self.discard()

    def open(self) -> Any:
        assert self._packed is not None
        slot, self.slot, copy = self.slot, None, not self._arena.can_lend
        return unpack(self._packed, slot and self._arena.lend(slot, self._worker_id), copy)

    def discard(self) -> None:
        if self.slot is not None:
            self._arena.give_back(self.slot, self._worker_id)
            self.slot = None


def _cause(exit_code: int | None) -> str:
    if exit_code is not None and -exit_code in signal.valid_signals():
        return f"signal {-exit_code}, {signal.strsignal(-exit_code)}"
    return f"exit code {exit_code}"
