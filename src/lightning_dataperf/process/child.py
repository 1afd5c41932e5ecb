"""What a process does to itself before it starts loading. Most of it is for child processes alone."""

import contextlib
import ctypes
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import stat
import sys
import threading
import time
from pathlib import Path

import torch

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NICENESS = 5
_KEEP_BYTES = 1 << 30
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def leave_signals_to_parent() -> None:
    """Ctrl-C and a scheduler's notices reach the whole process group, and it is the parent's job to answer them."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)


def die_with_parent(parent_pid: int, from_main_thread: bool) -> None:
    """Even when the parent is killed outright, and even while this process is stuck in the dataset."""
    direct_child = os.getppid() == parent_pid
    # The kernel's signal needs no GIL, but it fires as soon as the thread that started us ends.
    if sys.platform == "linux" and direct_child and from_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() == parent_pid:
            return

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if direct_child:
            while os.getppid() == parent_pid:
                time.sleep(0.5)
        elif parent is not None and parent.pid == parent_pid:  # Started by a fork server.
            multiprocessing.connection.wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def keep_large_allocations() -> None:
    """glibc hands large blocks back after every sample, and faulting them in again is half of a photograph's decode."""
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _KEEP_BYTES)


def keep_sharing_pages() -> None:
    gc.freeze()  # A collection writes to every object's header, which copies the parent's pages.


def yield_to_parent() -> None:
    """The step comes first. Its threads wait for each other, so a worker that delays one of them delays all."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)


def use_one_thread() -> None:
    """Workers are the parallelism. A full thread pool in each of them only fights the others."""
    torch.set_num_threads(1)
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))  # For libraries that are yet to load.
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)


def thread_pool_libraries() -> list[str]:
    """The BLAS libraries in this process. The parent looks them up once, for all its forked workers."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/maps").read_text().splitlines()
        return sorted({line.split(None, 5)[-1] for line in lines if "openblas" in line or "libmkl_rt" in line})
    return []


def limit_blas(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            if hasattr(library, "MKL_Set_Num_Threads"):
                library.MKL_Set_Num_Threads(1)
            else:  # OpenBLAS's setter would first start a whole new pool in a forked process.
                ctypes.c_int.in_dll(library, "blas_cpu_number").value = 1


def stop_sharing_descriptors(keep: int | None = None) -> None:
    """A forked process shares its parent's file positions and TCP streams. Reopen the one, and let go of the other.

    With `keep`, every other descriptor is pointed at nothing, so that this process cannot write or take anything.
    """
    import fcntl

    folder = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    for descriptor in map(int, os.listdir(folder)):
        with contextlib.suppress(OSError):
            readable_file = stat.S_ISREG(os.fstat(descriptor).st_mode) and (
                fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            )
            if readable_file:
                fresh = os.open(_path_of(descriptor), os.O_RDONLY)
                os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            elif descriptor != keep and (keep is not None or _is_tcp(descriptor)):
                fresh = os.open(os.devnull, os.O_RDWR)
            else:
                continue
            os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(fresh)


def _is_tcp(descriptor: int) -> bool:
    if descriptor <= 2 or not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # With one set, wrapping the descriptor would make the parent's copy non-blocking.
    try:
        with socket.socket(fileno=os.dup(descriptor)) as probe:
            return probe.family in (socket.AF_INET, socket.AF_INET6) and probe.type == socket.SOCK_STREAM
    finally:
        socket.setdefaulttimeout(timeout)


def _path_of(descriptor: int) -> str | bytes:
    if sys.platform == "darwin":
        import fcntl

        return fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    return f"/proc/self/fd/{descriptor}"
