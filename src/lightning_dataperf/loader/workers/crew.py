"""Starting and stopping worker processes."""

import contextlib
import dataclasses
import io
import itertools
import multiprocessing
import multiprocessing.reduction
import os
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

from lightning_dataperf.loader import seeding
from lightning_dataperf.loader.reader import Reader
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import Arena
from lightning_dataperf.loader.workers import worker
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child
from lightning_dataperf.util.log import describe

_START_FACTOR = 2.5  # The fork itself, then the child's set-up and the pages that both sides copy.
_GRACE_S = 3.0  # To finish the sample in hand: a kill could leave the user's file half written or their lock held.


class CannotStart(Exception):
    pass


@dataclasses.dataclass(eq=False)
class Worker:
    id: int
    process: Any
    channel: channel.Channel
    heard_at: float = dataclasses.field(default_factory=time.monotonic)
    tasks: deque[Any] = dataclasses.field(default_factory=deque)
    ready: bool = False
    set_up: bool = False
    proven: bool = False
    retiring: bool = False


@labels.stage("start")
class Crew:
    def __init__(self, loader: DataLoader[Any], reader: Reader, arena: Arena) -> None:
        self._loader, self._reader, self._arena = loader, reader, arena
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        self._context: Any = loader.multiprocessing_context or multiprocessing.get_context(method)
        self.forks = self._context.get_start_method() == "fork"
        self.start_s = 0.03 if self.forks else 3.0
        """Roughly what one start costs the run."""
        self.workers: list[Worker] = []
        self._leaving: list[tuple[Worker, float]] = []
        self._blas_libraries: tuple[int, list[str]] = (0, [])

    @property
    def staying(self) -> list[Worker]:
        return [member for member in self.workers if not member.retiring]

    def start_one(self, planned: int, key: bytes, inspect: bool) -> None:
        if multiprocessing.current_process().daemon:
            raise CannotStart("this is a daemonic process, which may have no children")
        taken = {member.id for member in self.workers}
        number = next(number for number in itertools.count() if number not in taken)
        brief = worker.Brief(
            self._reader,
            self._loader.worker_init_fn,
            number,
            max(planned, number + 1),
            seeding.batch_key(key, number),
            inspect,
        )
        parcel = self._inherit(brief) if self.forks else self._parcel(brief)
        try:
            ours, theirs = channel.pair()
        except OSError as error:
            raise CannotStart(f"a worker could not start ({describe(error)})") from error
        arguments = (theirs, parcel, os.getpid(), threading.current_thread() is threading.main_thread())
        process = self._context.Process(target=worker.run, args=arguments, daemon=True, name=f"dataperf-{number}")
        try:
            with _ctrl_c_held(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks")  # We watch for those.
                began = time.thread_time()
                process.start()
                self.workers.append(Worker(number, process, ours))
                self.start_s = _START_FACTOR * (time.thread_time() - began) if self.forks else self.start_s
        except Exception as error:
            ours.close()
            what = "a worker could not start" if self.forks else f"{self._method} workers need a dataset that pickles"
            raise CannotStart(f"{what} ({describe(error)})") from error
        finally:
            theirs.close()
        if isinstance(parcel, _Parcel):
            ours.send(parcel.pickled)

    def dismiss(self, member: Worker, kill: bool = False) -> None:
        """It ends when it sees its channel close. `reap` collects it."""
        self.workers.remove(member)
        member.channel.close()
        if kill or (not member.ready and not self.forks):
            member.process.kill()
        self._leaving.append((member, time.monotonic() + _GRACE_S))

    def reap(self, on_gone: Callable[[Worker], None], block: bool = False) -> None:
        for member, deadline in list(self._leaving):
            member.process.join(max(deadline - time.monotonic(), 0) if block else 0)
            if member.process.exitcode is None and time.monotonic() >= deadline:
                member.process.kill()
                member.process.join(_GRACE_S if block else 0)
            if member.process.exitcode is not None:
                self._leaving.remove((member, deadline))
                member.process.close()
                on_gone(member)

    @property
    def empty(self) -> bool:
        return not self.workers and not self._leaving

    @property
    def _method(self) -> str:
        return f"`{self._context.get_start_method()}`"

    def _inherit(self, brief: worker.Brief) -> worker.Brief:
        if self._blas_libraries[0] != len(sys.modules):
            self._blas_libraries = (len(sys.modules), child.thread_pool_libraries())
        return dataclasses.replace(brief, mapping=self._arena.mapping, blas_libraries=self._blas_libraries[1])

    def _parcel(self, brief: worker.Brief) -> "_Parcel":
        if self._loader.num_workers == 0:  # The script has never had to survive being imported by a worker.
            script = getattr(sys.modules["__main__"], "__file__", None)
            if script and script.endswith(".py") and not _guards_its_main(Path(script)):
                raise CannotStart(
                    f'{self._method} workers would run the script again: add `if __name__ == "__main__":`'
                )
            brief.settings = self._reader.survey.settings
        return _Parcel(brief, self._arena.descriptor if self._arena.mapping else None)


@contextlib.contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """A fork takes long, and an interrupt inside it would leave a worker that nobody knows of."""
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


class _Parcel:
    """A brief that is pickled as the process starts, when locks and descriptors may be, but is sent afterwards.

    As a plain argument, a large dataset would hold up the main process until the child had imported torch.
    """

    def __init__(self, brief: worker.Brief, arena_descriptor: int | None) -> None:
        self._brief, self._arena_descriptor = brief, arena_descriptor
        self.pickled = b""

    def __reduce__(self) -> tuple[Any, ...]:
        if self._arena_descriptor is not None:
            self._brief.arena_file = multiprocessing.reduction.DupFd(self._arena_descriptor)
        file = io.BytesIO()
        multiprocessing.reduction.dump(self._brief, file)
        self.pickled = file.getvalue()
        return type(None), ()
