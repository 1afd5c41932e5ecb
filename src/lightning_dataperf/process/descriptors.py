"""What a forked child must stop sharing with its parent: file positions, network streams, and perhaps pipes."""

import contextlib
import os
import socket
import stat
import sys
from typing import NamedTuple


class _Open(NamedTuple):
    """One descriptor."""

    number: int
    inode: int
    kind: int
    access: int
    position: int


class OpenFiles:
    """This process's descriptors. Note them before a fork, since the parent may read on before the child runs."""

    def __init__(self) -> None:
        import fcntl

        self._open: list[_Open] = []
        for number in map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")):
            with contextlib.suppress(OSError):
                kind = stat.S_IFMT((status := os.fstat(number)).st_mode)
                access = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                position = os.lseek(number, 0, os.SEEK_CUR) if kind == stat.S_IFREG else 0
                self._open.append(_Open(number, status.st_ino, kind, access, position))

    def stop_sharing(self, unexpected: bool = False) -> None:
        """In the child: open the files for reading again, and drop the TCP streams.

        A child that is `unexpected`, since the script starts none, also holds none of its pipes or file locks.
        """
        standard = {0, *output_streams()}
        for each in filter(_is_still_open, self._open):
            lets_go = unexpected and each.number not in standard
            with contextlib.suppress(OSError):
                if each.kind == stat.S_IFREG and (each.access == os.O_RDONLY or (lets_go and each.access & os.O_RDWR)):
                    _reopen(each)
                elif (lets_go and each.kind == stat.S_IFIFO) or _is_tcp(each):
                    _replace(each.number, os.open(os.devnull, os.O_RDWR))

    def cut_off(self) -> None:
        """In the child: keep the files for reading, and point the rest at /dev/null, so that nothing has an effect."""
        for each in filter(_is_still_open, self._open):
            with contextlib.suppress(OSError):
                if each.kind == stat.S_IFREG and each.access == os.O_RDONLY:
                    _reopen(each)
                else:
                    _replace(each.number, os.open(os.devnull, os.O_RDWR))


def output_streams() -> set[int]:
    """The descriptors of standard output and error, which the script may have pointed at files of its own."""
    found = {1, 2}
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            found.add(stream.fileno())
    return found


def _is_still_open(each: _Open) -> bool:
    """A child closes some descriptors as it starts, and others take their numbers."""
    try:
        return os.fstat(each.number).st_ino == each.inode
    except OSError:
        return False


def _reopen(file: _Open) -> None:
    fresh = os.open(_path_of(file.number), file.access)
    os.lseek(fresh, file.position, os.SEEK_SET)
    _replace(file.number, fresh)


def _replace(number: int, fresh: int) -> None:
    os.dup2(fresh, number, inheritable=os.get_inheritable(number))
    os.close(fresh)


def _is_tcp(each: _Open) -> bool:
    if each.number <= 2 or each.kind != stat.S_IFSOCK:
        return False
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # With one set, wrapping the descriptor would make the parent's copy non-blocking.
    try:
        with socket.socket(fileno=os.dup(each.number)) as probe:
            return probe.family in (socket.AF_INET, socket.AF_INET6) and probe.type == socket.SOCK_STREAM
    finally:
        socket.setdefaulttimeout(timeout)


def _path_of(descriptor: int) -> str | bytes:
    if sys.platform == "darwin":
        import fcntl

        return fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    return f"/proc/self/fd/{descriptor}"
