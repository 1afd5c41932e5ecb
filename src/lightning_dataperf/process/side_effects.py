"""Keeping a child's loads harmless, for when the stock loader would not have made them, or not in that process.

An audit hook stops the writes and deletions that Python makes, before they happen. The kernel's counters show those of
native code afterwards. The hook cannot be removed, so this is never used in the training process.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_dataperf.compat.torch import CUDA_INIT
from lightning_dataperf.process.descriptors import output_streams
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import memory_files

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGING = frozenset({"os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink", "shutil.rmtree"})
_STARTING = frozenset({"subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"})
_NOT_FILES = ("/dev/null", "/dev/std", "/dev/tty", "/dev/fd/", "/dev/urandom", "/proc/", "/sys/")
_KEEP_THEIR_OWN_CACHES = ("lightning_dataperf.cache", "numba")
_FIND_CODE = ("importlib._bootstrap", "_frozen_importlib", "ctypes.util")
_SIGNAL_BYTES = 8  # A write this short wakes a thread, or sizes the shared memory of a tensor.
_LISTING = frozenset({"os.listdir", "os.scandir"})
_stat = os.stat
_LOADER = "lightning_dataperf.loader"


class Forbidden(BaseException):
    """No `Exception`, so that a dataset's `except Exception` lets it pass."""


class FileState(NamedTuple):
    """A file as a load found it."""

    path: str
    version: tuple[int, int, int] | None
    """Its time of change, inode and size, or `None` if it is missing."""

    @classmethod
    def of(cls, path: str) -> "FileState":
        try:
            status = _stat(path)
        except (OSError, ValueError):
            return cls(path, None)
        if status.st_dev == _procfs():  # Reached through a link, such as /etc/mtab. It is new at each look.
            return cls(path, None)
        return cls(path, (status.st_mtime_ns, status.st_ino, status.st_size))


class SideEffectGuard:
    """Enter it around each load. Afterwards it says what that load tried to do, and which files it read."""

    def __init__(self, prints: bool = False) -> None:
        """With `prints`, what a load writes to the standard streams is passed on."""
        self.forbidden: str | None = None
        self.files_read: list[FileState] = []
        self._prints = prints
        self._active = self._starts_programs = self._other_writes = False
        self._finding_code_wrote = False
        """In this load, as `find_library` does through a compiler. So only other loads show what a program writes."""
        # The counters would count the standard streams too, so those go to files whose size we know.
        self._streams = [
            (number, os.dup(number), memory_files.create("dataperf-output")) for number in output_streams()
        ]
        sys.dont_write_bytecode = True
        sys.addaudithook(self._on_event)
        patches = Patches()
        patches.wrap(torch.cuda, CUDA_INIT, self._on_cuda)
        patches.wrap(os, "stat", self._on_stat)
        patches.wrap(os, "pwrite", self._on_pwrite)  # How our caches write to files that were open already.

    def __enter__(self) -> None:
        for number, _, captured in self._streams:
            os.dup2(captured, number)
        self.forbidden, self.files_read, self._starts_programs, self._finding_code_wrote = None, [], False, False
        self._counts, self._began_ns, self._active = _write_counts(), time.time_ns(), True

    def __exit__(self, *exception: object) -> None:
        self._active = False
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        by_this_thread, calls, to_storage = (now - old for now, old in zip(_write_counts(), self._counts, strict=True))
        by_this_thread -= self._release_streams() + _SIGNAL_BYTES * calls
        a_program_wrote = to_storage > 0 and self._starts_programs and not self._finding_code_wrote
        if (by_this_thread > 0 and not self._other_writes) or a_program_wrote:
            self.forbidden = self.forbidden or "writes to a file"
        for path, version in self.files_read:
            if (
                version
                and self._starts_programs
                and os.path.isfile(path)
                and self._began_ns <= version[0] <= time.time_ns()
            ):
                self.forbidden = self.forbidden or f"runs a program that writes `{path}`"

    def _release_streams(self) -> int:
        total = 0
        for number, original, captured in self._streams:
            os.dup2(original, number)
            if size := os.lseek(captured, 0, os.SEEK_CUR):
                with contextlib.suppress(OSError):
                    os.write(number, os.pread(captured, size, 0) if self._prints else b"")
                total += size
                os.lseek(captured, 0, os.SEEK_SET)
        return total

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._active:
            return
        if event in _STARTING or event.startswith("socket."):  # Pipes and TLS count as writes too.
            self._other_writes = True
            self._starts_programs |= event in _STARTING
        elif event in _CHANGING or (event == "open" and arguments[2] & _WRITING):
            self._on_file(arguments[0], "deletes" if event in ("os.remove", "shutil.rmtree") else "writes")
        elif event == "open" or event in _LISTING:
            self._on_file(arguments[0] or ".", None)

    def _on_stat(self, inner: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> Any:
        """As in `os.path.exists`, which has no audit event."""
        if self._active:
            self._on_file(path, None)
        return inner(path, *arguments, **options)

    def _on_file(self, file: Any, change: str | None) -> None:
        if not isinstance(file, (str, bytes, os.PathLike)) or (path := os.fsdecode(file)).startswith(_NOT_FILES):
            return
        if module := _housekeeper(sys._getframe(2)):
            self._other_writes |= change is not None
            self._finding_code_wrote |= change is not None and module.startswith(_FIND_CODE)
        elif change:
            self._stop(f"{change} `{path}`")
        else:
            self.files_read.append(FileState.of(path))

    def _on_pwrite(self, inner: Callable[..., int], *arguments: Any) -> int:
        self._other_writes |= _housekeeper(sys._getframe(1)) is not None
        return inner(*arguments)

    def _on_cuda(self, inner: Callable[[], None]) -> None:
        if self._active:
            self.forbidden = self.forbidden or "uses CUDA"
        inner()

    def _stop(self, what: str) -> None:
        self.forbidden = self.forbidden or what
        raise Forbidden(what)


def _housekeeper(frame: FrameType | None) -> str | None:
    """The module that this frame works for, if that is not the user's loading.

    That is one which looks for a module or a native library. Or it is Numba or a cache of ours, as the nearest caller
    outside the standard library.
    """
    nearest = None
    while frame is not None and not (name := frame.f_globals.get("__name__", "")).startswith(_LOADER):
        if name.startswith(_FIND_CODE):
            return str(name)
        nearest = nearest or (None if name.partition(".")[0] in sys.stdlib_module_names else name)
        frame = frame.f_back
    return nearest if nearest and nearest.startswith(_KEEP_THEIR_OWN_CACHES) else None


@functools.cache
def _procfs() -> int | None:
    return _stat("/proc/self").st_dev if sys.platform == "linux" else None


def _write_counts() -> tuple[int, int, int]:
    """This thread's bytes and calls of `write`, and the bytes that the process and its children sent to storage."""
    try:
        with open("/proc/thread-self/io", "rb", 0) as thread, open("/proc/self/io", "rb", 0) as process:
            own = thread.read(512).split()
            return int(own[3]), int(own[7]), int(process.read(512).split()[11])
    except (OSError, IndexError):
        return 0, 0, 0
