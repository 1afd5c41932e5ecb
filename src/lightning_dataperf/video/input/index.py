"""Each video's facts: from the index where they are fresh, else probed in parallel, once among ranks and jobs."""

import contextlib
import math
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_dataperf.datamodule import indexes, shuffle
from lightning_dataperf.process import host, pool
from lightning_dataperf.util import locks
from lightning_dataperf.util.log import warn_fallback
from lightning_dataperf.util.progress import progress_bar
from lightning_dataperf.video.input import store
from lightning_dataperf.video.input.info import Video
from lightning_dataperf.video.input.probe import Probed, probe_all

_MOST_A_TASK, _LEAST_TASKS, _LEAST_FOR_PROCESSES = 256, 8, 16
_PATIENCE_S = 120.0
_QUIET_S = 0.5


def lookup(paths: Sequence[str], stamps: Sequence[list[int]], root: Path, progress: bool) -> tuple[list[Video], int]:
    """Also how many of them we probed."""
    with contextlib.ExitStack() as stack:
        build = _Build(paths, stamps, _Shelf(root / indexes.VIDEO, stack))
        if missing := build.videos.count(None):
            build.run(stack.enter_context(progress_bar("Indexing", "video", missing, progress, _QUIET_S)))
        return [video for video in build.videos if video is not None], build.probed


class _Shelf:
    """The store and its locks. If they fail, the run goes on without them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._path, self._stack = folder / store.NAME, stack
        self._store: store.Store | None = None
        self._locks: int | None = None
        self._rebuilt = False
        with contextlib.suppress(OSError):  # An index that was built ahead may be ours only to read.
            self._locks = stack.enter_context(indexes.lock_file(folder))
        self._open()

    def fresh(self, paths: Sequence[str], stamps: Sequence[list[int]]) -> list[Video | None]:
        try:
            if self._store is not None:
                return self._store.fresh(paths, stamps)
        except sqlite3.Error as error:
            self._fail(error)
        return [None] * len(paths)

    def save(self, paths: Sequence[str], probed: Sequence[Probed]) -> None:
        try:
            if self._store is not None:
                self._store.save(
                    (path, each.stamp, each.video) for path, each in zip(paths, probed, strict=True) if each.stamp
                )
        except sqlite3.Error as error:
            self._fail(error)

    def turn(self, path: str, patience_s: float) -> contextlib.AbstractContextManager[bool]:
        if self._locks is None or self._store is None:
            return contextlib.nullcontext(True)
        return locks.lock(self._locks, shuffle.key_for(path) >> 16, patience_s)

    def _open(self) -> None:
        try:
            self._store = self._stack.enter_context(contextlib.closing(store.Store(self._path)))
        except sqlite3.Error as error:
            self._fail(error)

    def _fail(self, error: sqlite3.Error) -> None:
        self._store = None
        if type(error) is sqlite3.DatabaseError and not self._rebuilt:  # The file is damaged.
            self._rebuilt = True
            with contextlib.suppress(OSError):
                self._path.unlink()
            self._open()
        else:
            warn_fallback(f"{self._path} cannot be written, so videos are probed at each start. Set `cache_dir`", error)


class _Build:
    """Every rank cuts the list into the same tasks, and takes those that no other has locked."""

    def __init__(self, paths: Sequence[str], stamps: Sequence[list[int]], shelf: _Shelf) -> None:
        self._paths, self._stamps, self._shelf = paths, stamps, shelf
        self.videos, self.probed = shelf.fresh(paths, stamps), 0
        self._claimed: deque[tuple[list[int], contextlib.ExitStack]] = deque()

    def run(self, bar: Any) -> None:
        import av  # noqa: F401  Once, rather than in each process.

        size = min(math.ceil(len(self._paths) / _LEAST_TASKS), _MOST_A_TASK)
        tasks = [range(first, min(first + size, len(self._paths))) for first in range(0, len(self._paths), size)]
        many = self.videos.count(None) >= _LEAST_FOR_PROCESSES and pool.can_fork()
        workers = math.ceil(host.Host().cores()) if many else 0
        try:
            busy: list[range] = []
            claims = self._claim(tasks, 0, busy, bar)
            self._keep(
                pool.results(probe_all, claims, workers, in_order=True, fork=True)
                if workers > 1
                else map(probe_all, claims),
                bar,
            )
            self._keep(map(probe_all, self._claim(busy, _PATIENCE_S, None, bar)), bar)
        finally:
            for _, lock in self._claimed:
                lock.close()

    def _claim(self, tasks: list[range], patience_s: float, busy: list[range] | None, bar: Any) -> Iterator[list[str]]:
        for task in tasks:
            if not (numbers := [number for number in task if self.videos[number] is None]):
                continue
            with contextlib.ExitStack() as lock:
                if not lock.enter_context(self._shelf.turn(self._paths[task[0]], patience_s)) and busy is not None:
                    busy.append(task)
                    continue
                paths, stamps = [self._paths[k] for k in numbers], [self._stamps[k] for k in numbers]
                for number, video in zip(numbers, self._shelf.fresh(paths, stamps), strict=True):
                    self.videos[number] = video
                left = [number for number in numbers if self.videos[number] is None]
                bar.update(len(numbers) - len(left))
                if left:
                    self._claimed.append((left, lock.pop_all()))
                    yield [self._paths[number] for number in left]

    def _keep(self, results: Iterator[list[Probed]], bar: Any) -> None:
        for probed in results:
            numbers, lock = self._claimed.popleft()
            with lock:
                self._shelf.save([self._paths[number] for number in numbers], probed)
            for number, each in zip(numbers, probed, strict=True):
                self.videos[number] = each.video
            self.probed += len(numbers)
            bar.update(len(numbers))
