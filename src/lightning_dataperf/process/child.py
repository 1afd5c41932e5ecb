"""Setting up a child process, and telling from outside whether one hangs."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import threadpoolctl
import torch

HANG_S = 3.0
HANG_REASON = "a worker hung at its first batch, on a lock or a thread pool that does not survive a fork"
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_FUTEX_PRIVATE = 128
_KEEP_BYTES = 1 << 30
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_FUTEX_SYSCALL = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}.get(platform.machine())


class Parent(NamedTuple):
    """What a child must know of the process that starts it."""

    pid: int
    from_main_thread: bool
    collects: bool
    """Its garbage collector was on, before `garbage.paused` around the fork."""

    @classmethod
    def here(cls) -> "Parent":
        return cls(os.getpid(), threading.current_thread() is threading.main_thread(), gc.isenabled())


def attach(parent: Parent) -> None:
    """The first call in every child of ours: it leaves signals to its parent, and ends with it."""
    spare_inherited_objects(parent.collects)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):  # These reach the whole process group.
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    _die_with(parent)


def spare_inherited_objects(collects: bool) -> None:
    """Collecting one of the parent's CUDA events crashes a child, and any collection copies the parent's pages.

    So the parent forks inside `garbage.paused`, and the collector comes on again only here.
    """
    gc.freeze()
    if collects:
        gc.enable()


def may_fork(context: Any) -> bool:
    """For a helper process of a loader with this `multiprocessing_context`.

    Not if the user has chosen another start method. From Python 3.14 on, `forkserver` is Linux's default and no choice.
    """
    if context is not None:
        return bool(context.get_start_method() == "fork")
    default = multiprocessing.get_all_start_methods()[0] if sys.platform == "linux" else "fork"
    return start_method() in ("fork", default)


def start_method() -> str:
    """Unlike `get_start_method()`, this leaves the script free to set it later."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def _die_with(parent: Parent) -> None:
    """Even when the parent is killed outright, and even while this process is stuck in the dataset."""
    direct_child = os.getppid() == parent.pid
    # The kernel's signal needs no GIL, but it fires as soon as the thread that started us ends.
    if sys.platform == "linux" and direct_child and parent.from_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() == parent.pid:
            return

    def watch() -> None:
        starter = multiprocessing.parent_process()
        if direct_child:
            while os.getppid() == parent.pid:
                time.sleep(0.5)
        elif starter is not None and starter.pid == parent.pid:  # Started by a fork server.
            multiprocessing.connection.wait([starter.sentinel])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def keep_large_allocations() -> None:
    """glibc hands large blocks back after every sample, and faulting them in again is half of a photograph's decode."""
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _KEEP_BYTES)


def set_up_stock_worker(users: Callable[[int], None] | None, collects: bool, worker_id: int) -> None:
    """Around the user's `worker_init_fn`. Nothing here may change a result, so the thread counts stay as they are."""
    spare_inherited_objects(collects)
    keep_large_allocations()
    if users is not None:
        users(worker_id)


def use_one_thread() -> None:
    """Workers are the parallelism. A full thread pool in each of them only competes with the others."""
    torch.set_num_threads(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))  # For libraries that are yet to load.
    for library in blas_libraries():
        library.set_num_threads(1)


@contextlib.contextmanager
def one_thread_here() -> Iterator[None]:
    """For a while, the main process rounds as a worker does."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for library in blas_libraries():
            restore.callback(library.set_num_threads, library.num_threads)
            library.set_num_threads(1)
        yield


def blas_libraries() -> list[threadpoolctl.LibController]:
    """The search takes 10 ms. Call this before a fork, and the children inherit its result."""
    return _find_blas_libraries(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _find_blas_libraries(imported_modules: int) -> list[threadpoolctl.LibController]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


@contextlib.contextmanager
def ctrl_c_held() -> Iterator[None]:
    """An interrupt while a process is started or ended would leave one that nobody knows of."""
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


class HangDetector:
    """Tells a child that waits on a lock for ever, as one that needs its parent's threads does, from a slow one."""

    def __init__(self, pid: int) -> None:
        self._pid, self._switches, self._since = pid, -1, time.monotonic()

    def hangs(self) -> bool:
        """Whether its main thread has not run for `HANG_S`, and nothing could wake it. Linux only.

        That thread waits, with no timeout, on a lock that no other process can release. No thread sleeps or does I/O.
        """
        try:
            process = psutil.Process(self._pid)
            switches = sum(process.num_ctx_switches())
            if switches != self._switches or process.status() != psutil.STATUS_SLEEPING:
                self._switches, self._since = switches, time.monotonic()
            if time.monotonic() - self._since < HANG_S:
                return False
            calls = {path.read_text().split()[0] for path in Path(f"/proc/{self._pid}/task").glob("*/syscall")}
            _, _, operation, _, timeout, *_ = Path(f"/proc/{self._pid}/syscall").read_text().split()
        except (psutil.Error, OSError, ValueError):
            return False
        return calls == {_FUTEX_SYSCALL} and bool(int(operation, 16) & _FUTEX_PRIVATE) and not int(timeout, 16)
