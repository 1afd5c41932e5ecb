"""Starting and stopping worker processes."""

import contextlib
import dataclasses
import functools
import math
import multiprocessing
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.planned import PlannedSampler
from lightning_dataperf.loader.seeding import BatchSeed
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import Arena
from lightning_dataperf.loader.workers.handover import Inherited, PickledFile
from lightning_dataperf.loader.workers.worker import LoadingCode, WorkerConfig
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child
from lightning_dataperf.util import garbage
from lightning_dataperf.util.log import describe

_START_FACTOR = 2.5  # The fork itself, then the child's set-up and the pages that both sides copy.
_GRACE_S = 3.0  # To finish the sample in hand: a kill could leave the user's file half written or their lock held.
_FORK_ADVICE = '. Forked ones do not: call `multiprocessing.set_start_method("fork")`'


class CannotStart(Exception):
    """The argument says why."""


@dataclasses.dataclass(eq=False)
class Worker:
    """The main process's record of one worker."""

    id: int
    process: Any
    channel: channel.Channel
    heard_at: float = dataclasses.field(default_factory=time.monotonic)
    tasks: deque[Any] = dataclasses.field(default_factory=deque)
    ready: bool = False
    set_up: bool = False
    """Its `worker_init_fn` changed its copy of the dataset."""
    delivered: bool = False
    """It has sent at least one batch."""
    retiring: bool = False

    @functools.cached_property
    def hang_detector(self) -> child.HangDetector:
        return child.HangDetector(self.process.pid)


@labels.stage("start")
class WorkerPool:
    """Processes that each have a copy of the dataset, made by the start method of the user's loader."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, arena: Arena | None = None, cores: float = 1) -> None:
        self._max_starting = max(math.ceil(cores), loader.num_workers)
        self._loader, self._fetcher, self._arena = loader, fetcher, arena
        self._context: Any = loader.multiprocessing_context or multiprocessing.get_context(child.start_method())
        self.forks = self._context.get_start_method() == "fork"
        self.start_s = 0.03 if self.forks else 3.0
        """Roughly what one start costs the run."""
        self.workers: list[Worker] = []
        self._leaving: list[tuple[Worker, float]] = []
        self._pickled: PickledFile | None = None
        """The dataset of the workers that are starting, for any that join them."""

    @property
    def staying(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.retiring]

    @property
    def can_start_now(self) -> bool:
        """A worker that does not fork spends seconds of a core on imports, so only so many start at a time."""
        return self.forks or sum(not worker.ready for worker in self.workers) < self._max_starting

    def start(self, target: Callable[..., None], worker_id: int | None, worker_count: int, seed: BatchSeed) -> Worker:
        if multiprocessing.current_process().daemon:
            raise CannotStart("this is a daemonic process, which may have no children")
        planned = isinstance(self._loader.sampler, PlannedSampler)
        config = WorkerConfig(worker_id, worker_count, seed, planned)
        try:
            (self._inherit_dataset if self.forks else self._send_dataset)(config)
            ours, theirs = channel.pair()
        except OSError as error:
            raise CannotStart(f"a worker could not start ({describe(error)})") from error
        arguments, name = (theirs, config, child.Parent.here()), f"dataperf-{worker_id or 0}"
        process = self._context.Process(target=target, args=arguments, daemon=True, name=name)
        try:
            with _ctrl_c_held(), garbage.paused(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks")  # We watch for those.
                began = time.thread_time()
                process.start()
                self.workers.append(Worker(worker_id or 0, process, ours))
                self.start_s = _START_FACTOR * (time.thread_time() - began) if self.forks else self.start_s
        except Exception as error:
            ours.close()
            what = "a worker could not start" if self.forks else f"{self._method} workers need a dataset that pickles"
            advice = _FORK_ADVICE if not self.forks and sys.platform == "linux" else ""
            raise CannotStart(f"{what} ({describe(error)}){advice}") from error
        finally:
            theirs.close()
        return self.workers[-1]

    def dismiss(self, worker: Worker, kill: bool = False) -> None:
        """It ends when it sees its channel close. `reap` collects it."""
        with _ctrl_c_held():
            self.workers.remove(worker)
            self._pickled = None  # The dataset may have changed.
            worker.channel.close()
            if kill or (not worker.ready and not self.forks):
                worker.process.kill()
            self._leaving.append((worker, time.monotonic() + _GRACE_S))

    def reap(self, on_gone: Callable[[Worker], None] = lambda worker: None, block: bool = False) -> None:
        if self._pickled is not None and all(worker.ready for worker in self.workers):
            self._pickled = None
        for worker, deadline in list(self._leaving):
            worker.process.join(max(deadline - time.monotonic(), 0) if block else 0)
            if worker.process.exitcode is None and time.monotonic() >= deadline:
                worker.process.kill()
                worker.process.join(_GRACE_S if block else 0)
            if worker.process.exitcode is not None:
                with _ctrl_c_held():
                    self._leaving.remove((worker, deadline))
                    worker.process.close()
                    on_gone(worker)

    @property
    def empty(self) -> bool:
        return not self.workers and not self._leaving

    @property
    def _method(self) -> str:
        return f"`{self._context.get_start_method()}`"

    def _inherit_dataset(self, config: WorkerConfig) -> None:
        child.blas_libraries()
        config.code = LoadingCode(self._fetcher, self._loader.worker_init_fn, {})
        config.mapping = self._arena.mapping if self._arena else None

    def _send_dataset(self, config: WorkerConfig) -> None:
        script = getattr(sys.modules["__main__"], "__file__", None)
        if script and script.endswith(".py") and not _guards_its_main(Path(script)):
            raise CannotStart(f'{self._method} workers would run the script again: add `if __name__ == "__main__":`')
        # With no workers of its own, the script has never had to give the same results when a worker imports it.
        settings = {} if self._loader.num_workers else self._fetcher.scan.settings
        if self._pickled is None or not self._pickled.reusable:
            shares_tensors = self._loader.num_workers > 0 and self._arena is not None  # The check's have no arena.
            self._pickled = PickledFile(
                LoadingCode(self._fetcher, self._loader.worker_init_fn, settings), shares_tensors
            )
        config.code_file = self._pickled
        config.arena_file = Inherited(self._arena.descriptor) if self._arena and self._arena.mapping else None


@contextlib.contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """An interrupt while a worker is forked, or moved between our lists, would leave one that nobody knows of."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def _guards_its_main(script: Path) -> bool:
    return script.name == "__main__.py" or not script.is_file() or b"__main__" in script.read_bytes()
