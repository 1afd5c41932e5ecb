"""A process pool for work that comes before training. Its processes end when this one does."""

import multiprocessing
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any, TypeVar

from lightning_dataperf.process import child
from lightning_dataperf.util import garbage

_T = TypeVar("_T")
_R = TypeVar("_R")


def can_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def results(
    function: Callable[[_T], _R],
    tasks: Iterable[_T],
    workers: int,
    *,
    in_order: bool = False,
    fork: bool = False,
    prepare: Callable[[], None] | None = None,
) -> Generator[_R, None, None]:
    """Tasks are submitted only a little ahead of their results. `prepare` runs once in each process."""
    context = multiprocessing.get_context("fork") if fork else None
    pool = ProcessPoolExecutor(workers, context, initializer=_start, initargs=(child.Parent.here(), prepare))
    running: deque[Future[Any]] = deque()

    def take() -> Any:
        done = running[0] if in_order else wait(running, return_when=FIRST_COMPLETED).done.pop()
        running.remove(done)
        return done.result()

    try:
        for task in tasks:
            with garbage.paused():  # It may fork.
                running.append(pool.submit(function, task))
            if len(running) > 2 * workers:
                yield take()
        while running:
            yield take()
    except BaseException:
        for process in list(pool._processes.values()):  # Ctrl-C must not wait for a stuck read.
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start(parent: child.Parent, prepare: Callable[[], None] | None) -> None:
    child.attach(parent)
    if prepare is not None:
        prepare()
