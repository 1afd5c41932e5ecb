"""Getting a sampler into each worker as it starts, and hearing what it saw."""

import contextlib
import multiprocessing.process
import os
import pickle
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import Workers
from lightning_dataperf.measure.sampling.in_worker import MAX_LETTER_BYTES, Letter, Sampled
from lightning_dataperf.measure.sampling.vitals import Vitals

_REMEMBERED = 256
_posts: list["Post"] = []


@dataclass
class Roll:
    """One loop's latest workers."""

    started: int = 0
    heard: dict[int, tuple[Vitals, float | None]] = field(default_factory=dict)
    most_growth: Vitals = field(default_factory=Vitals)

    def hear(self, letter: Letter) -> None:
        self.started += letter.pid not in self.heard
        self.heard[letter.pid] = (letter.vitals, letter.start_s)
        self.most_growth = max(self.most_growth, letter.vitals, key=lambda vitals: vitals.growth_bytes)
        if len(self.heard) > _REMEMBERED:
            del self.heard[next(iter(self.heard))]

    def workers(self) -> Workers:
        vitals = [vitals for vitals, _ in self.heard.values()] or [Vitals()]
        starts = [start_s for _, start_s in self.heard.values() if start_s is not None] or [0.0]
        return Workers(
            count=max(each.workers for each in vitals),
            started=self.started,
            start_s=statistics.median(starts),
            threads=statistics.median_high(each.threads for each in vitals),
            on_one_core=len(frozenset().union(*(each.cores for each in vitals))) == 1,
            memory_growth_bytes=self.most_growth.growth_bytes,
            copied_bytes=self.most_growth.copied_bytes,
        )


class Post:
    """While this is open, `Process.start` is wrapped.

    That reaches every DataLoader, however deep inside other loaders and under any start method, and leaves the user's
    objects untouched. Other processes start as they always did.
    """

    def __init__(self, terms: Callable[[], tuple[str, int, float] | None]) -> None:
        """`terms` gives the last three fields of `Sampled` for a worker that starts now; `None` to leave it alone."""
        self._terms, self._pid = terms, os.getpid()
        self._inbox, self._outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._inbox.setblocking(False)
        with contextlib.suppress(OSError):  # macOS allows 2 KB unless asked.
            self._outbox.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 * MAX_LETTER_BYTES)
            self._inbox.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * MAX_LETTER_BYTES)
        self.used = False
        _posts.append(self)
        _hook.install()

    def letters(self) -> Iterator[Letter]:
        """From our own children, over a private socket."""
        with contextlib.suppress(BlockingIOError):
            while self.used:
                yield pickle.loads(self._inbox.recv(MAX_LETTER_BYTES))

    def close(self) -> None:
        _posts.remove(self)
        if not _posts:
            _hook.remove()
        self.used = False
        self._inbox.close()
        self._outbox.close()

    def enlist(self, process: Any) -> None:
        if os.getpid() == self._pid and (terms := self._terms()):
            self.used = True
            process._target = Sampled(process._target, self._outbox, time.time(), *terms)


class _Hook:
    def __init__(self) -> None:
        self._inner: Any = None

        def start(process: Any) -> None:
            if _posts and _is_worker(getattr(process, "_target", None)):
                _posts[-1].enlist(process)
            self._inner(process)

        self._start = start

    def install(self) -> None:
        if self._inner is None:
            self._inner = multiprocessing.process.BaseProcess.start
            multiprocessing.process.BaseProcess.start = self._start  # type: ignore[method-assign,assignment]

    def remove(self) -> None:
        if multiprocessing.process.BaseProcess.start is self._start:  # Else somebody has wrapped ours, so it stays.
            multiprocessing.process.BaseProcess.start = self._inner  # type: ignore[method-assign]
            self._inner = None


def _is_worker(target: Any) -> bool:
    is_stock = getattr(target, "__name__", None) == "_worker_loop"
    return is_stock or getattr(target, "__code__", None) in labels.worker_target


_hook = _Hook()
