"""Starting and ending the processes of one pass. Each of them sees the dataset as the first did."""

import contextlib
import dataclasses
import multiprocessing
import pickle
import socket
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lightning_dataperf.loader.executors import handover, template
from lightning_dataperf.loader.executors.base import NoWorkers
from lightning_dataperf.loader.executors.dataset_copy import WorkerSetup
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.arena import Arena, SlotFile
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child
from lightning_dataperf.process.descriptors import OpenFiles
from lightning_dataperf.util import garbage
from lightning_dataperf.util.log import describe

_START_FACTOR = 2.5  # The fork itself, then the child's set-up and the pages that both sides copy.
_FORK_ADVICE = '. Forked ones do not: call `multiprocessing.set_start_method("fork")`'


@dataclasses.dataclass(eq=False)
class ChildProcess:
    """The main process's handle on one worker or probe. `Launcher.poll` brings it up to date."""

    channel: channel.Channel
    pid: int | None = None
    exit_code: int | None = None


class Launcher(Protocol):
    """It takes its snapshot of the dataset at its first `start`."""

    forks: bool
    start_s: float
    """Roughly what one start costs the run."""

    def start(self, target: template.Target, worker_id: int) -> ChildProcess:
        """Raises `NoWorkers` if it cannot."""

    def poll(self) -> None: ...

    def kill(self, process: ChildProcess) -> None: ...

    def close(self) -> None:
        """Waits for all its processes to end."""


def start_context(users_context: Any) -> Any:
    return users_context or multiprocessing.get_context(child.start_method())


def make_launcher(users_context: Any, setup: WorkerSetup, arena: Arena | None) -> Launcher:
    """For the start method of the user's loader. Probes have no `arena`."""
    if multiprocessing.current_process().daemon:
        raise NoWorkers("this is a daemonic process, which may have no children")
    context = start_context(users_context)
    return _Forking(setup, arena) if context.get_start_method() == "fork" else _Spawning(context, setup, arena)


@labels.stage("start")
class _Forking:
    """Forks a template, and has that fork each process."""

    forks, start_s = True, 0.03

    def __init__(self, setup: WorkerSetup, arena: Arena | None) -> None:
        self._setup, self._mapping = setup, arena and arena.mapping
        self._template: Any = None
        self._running: dict[int, ChildProcess] = {}
        self._started = 0

    def start(self, target: template.Target, worker_id: int) -> ChildProcess:
        try:
            with child.ctrl_c_held():
                if self._template is None:
                    self._fork_template()
                ours, theirs = channel.pair()
                self._started += 1
                self._running[self._started] = process = ChildProcess(ours)
                with contextlib.closing(theirs):
                    self._command(template.Start(self._started, target, worker_id), theirs.fileno())
        except OSError as error:
            raise NoWorkers(f"a worker could not start ({describe(error)})") from error
        return process

    def poll(self) -> None:
        if self._template is None:
            return
        for news in self._news.receive():
            process = self._running[news.number] if news.exit_code is None else self._running.pop(news.number)
            process.pid, process.exit_code = news.pid, news.exit_code
        if self._news.closed:  # The template was killed, and its workers end with it. The next `start` forks another.
            lost, ended = list(self._running.values()), self._template
            self.close()
            for process in lost:
                process.exit_code = ended.exitcode

    def kill(self, process: ChildProcess) -> None:
        for number in [number for number, each in self._running.items() if each is process]:
            self._command(template.Kill(number))

    def close(self) -> None:
        with child.ctrl_c_held():
            ended, self._template = self._template, None
            while self._running:
                self._running.popitem()[1].channel.close()
            if ended is not None:
                self._news.close()
                self._commands.close()
                ended.join(3 * template.GRACE_S)
                ended.kill()
                ended.join()

    def _fork_template(self) -> None:
        child.blas_libraries()
        files, began = OpenFiles(), time.thread_time()
        self._commands, commands = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._news, news = channel.pair()
        arguments = (commands, news, self._setup, self._mapping, files, child.Parent.here())
        fork = multiprocessing.get_context("fork")
        process = fork.Process(None, template.run_template, "dataperf-template", arguments, daemon=True)
        with commands, contextlib.closing(news), garbage.paused(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks")  # We watch for those.
            process.start()
        self._template, self.start_s = process, _START_FACTOR * (time.thread_time() - began)

    def _command(self, command: template.Start | template.Kill, *descriptors: int) -> None:
        with contextlib.suppress(ConnectionError):  # `poll` will find that the template has ended.
            socket.send_fds(self._commands, [pickle.dumps(command)], descriptors)


@labels.stage("start")
class _Spawning:
    """Starts each process afresh, from one pickle."""

    forks, start_s = False, 3.0

    def __init__(self, context: Any, setup: WorkerSetup, arena: Arena | None) -> None:
        self._context, self._method = context, f"`{context.get_start_method()}`"
        script = getattr(sys.modules["__main__"], "__file__", None)
        if script and script.endswith(".py") and not _guards_its_main(Path(script)):
            raise NoWorkers(f'{self._method} workers would run the script again: add `if __name__ == "__main__":`')
        self._pickled = handover.PickledFile(setup, shares_tensors=setup.users_workers > 0 and arena is not None)
        self._slots = handover.Inherited(arena.mapping.descriptor) if arena and arena.mapping else None
        self._running: dict[ChildProcess, Any] = {}

    def start(self, target: template.Target, worker_id: int) -> ChildProcess:
        arrive = partial(_arrive, self._pickled, self._slots, child.Parent.here())
        try:
            ours, theirs = channel.pair()
            name = f"dataperf-{worker_id}"
            process = self._context.Process(None, target, name, (theirs, arrive, worker_id), daemon=True)
            with child.ctrl_c_held(), contextlib.closing(theirs), contextlib.ExitStack() as on_failure:
                on_failure.callback(ours.close)
                process.start()
                on_failure.pop_all()
                self._running[started := ChildProcess(ours, process.pid)] = process
        except Exception as error:
            advice = _FORK_ADVICE if sys.platform == "linux" else ""
            raise NoWorkers(
                f"{self._method} workers need a dataset that pickles ({describe(error)}){advice}"
            ) from error
        return started

    def poll(self) -> None:
        for handle, process in list(self._running.items()):
            if (exit_code := process.exitcode) is not None:
                handle.exit_code = exit_code
                self._running.pop(handle).close()

    def kill(self, process: ChildProcess) -> None:
        if process in self._running:
            self._running[process].kill()

    def close(self) -> None:
        with child.ctrl_c_held():
            for handle in self._running:
                handle.channel.close()
            template.end_processes(list(self._running.values()))
            self.poll()


def _arrive(pickled: Any, slots: Any, parent: child.Parent) -> tuple[WorkerSetup, SlotFile | None, bool]:
    child.attach(parent)
    setup = handover.load(pickled)
    child.use_one_thread()
    child.keep_large_allocations()
    return setup, slots and SlotFile(slots.detach()), False


def _guards_its_main(script: Path) -> bool:
    return script.name == "__main__.py" or not script.is_file() or b"__main__" in script.read_bytes()
