"""Filling a cache ahead of training."""

import functools
import math
import multiprocessing
from typing import NamedTuple

from lightning_dataperf.cache.samples.cache import Cache, FillResult
from lightning_dataperf.process import child, host, pool
from lightning_dataperf.process.descriptors import OpenFiles
from lightning_dataperf.util.log import say
from lightning_dataperf.util.progress import progress_bar

_MAX_TASK_SIZE, _TASKS_PER_WORKER = 256, 64
_in_worker: list[Cache] = []


class _TaskResult(NamedTuple):
    """How many of a task's samples are done, which ones another process is loading, and whether the cache is full."""

    filled: int
    busy: list[int]
    full: bool


def warm(cache: Cache, workers: int | None, progress: bool) -> None:
    """Each rank starts at its own share, and then helps with whatever is left. So no rank waits on a collective."""
    length, rank = len(cache.dataset), host.local_rank()
    ranks = host.local_rank_count()
    start = length * (rank % ranks) // ranks
    order, busy = range(start, start + length), []
    with progress_bar("Caching", "sample", length, progress and rank == 0) as bar:
        workers = min(math.ceil(host.Host().cores()) if workers is None else workers, length)
        size = min(max(length // (max(workers, 1) * _TASKS_PER_WORKER), 1), _MAX_TASK_SIZE)
        tasks = (order[first : first + size] for first in range(0, length, size))
        if workers and (cache.unshareable or multiprocessing.current_process().daemon):
            say(f"{cache.name} is cached in this process alone, since it cannot be shared with others.", rank)
            workers = 0
        results = (
            pool.results(_fill, tasks, workers, prepare=functools.partial(_start, cache))
            if workers
            else (_fill(task, cache) for task in tasks)
        )
        for done in results:
            bar.update(done.filled)
            busy += done.busy
            if done.full:
                return
        for index in busy:
            if cache.fill(index, wait=True) is FillResult.FULL:
                return
            bar.update()


def _start(cache: Cache) -> None:
    OpenFiles().stop_sharing()
    child.keep_large_allocations()
    child.use_one_thread()
    _in_worker.append(cache)


def _fill(places: range, cache: Cache | None = None) -> _TaskResult:
    cache = cache or _in_worker[0]
    length, busy = len(cache.dataset), list[int]()
    for count, place in enumerate(places):
        outcome = cache.fill(place % length, wait=False)
        if outcome is FillResult.FULL:
            return _TaskResult(count - len(busy), busy, True)
        if outcome is FillResult.BUSY:
            busy.append(place % length)
    return _TaskResult(len(places) - len(busy), busy, False)
