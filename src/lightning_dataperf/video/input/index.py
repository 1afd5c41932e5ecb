"""The index of probed videos, shared among ranks and jobs. `docs/video.md` describes the format."""

import contextlib
import math
import os
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_dataperf.datamodule import indexes, shuffle
from lightning_dataperf.process import host, pool
from lightning_dataperf.util import garbage, locks
from lightning_dataperf.util.log import warn_fallback
from lightning_dataperf.util.progress import progress_bar
from lightning_dataperf.video.input.metadata import Video
from lightning_dataperf.video.input.probe import Probed, probe_all

FORMAT = 1
NAME = "dataperf.sqlite"
_TABLE = f"videos_{FORMAT}"  # A later format gets a table of its own, so releases can share a folder.
_COLUMNS = ("path", "size", "mtime_ns", "ctime_ns", *Video._fields)
_PATHS_PER_QUERY = 900
_MAX_TASK_SIZE, _MIN_TASKS, _MIN_FOR_PROCESSES = 256, 8, 16
_LOCK_TIMEOUT_S, _SQLITE_TIMEOUT_S = 120.0, 60.0
_BAR_DELAY_S = 0.5


def lookup(paths: Sequence[str], stamps: Sequence[list[int]], root: Path, progress: bool) -> tuple[list[Video], int]:
    """Each video's metadata, and how many had to be probed because the index lacked them."""
    with contextlib.ExitStack() as stack:
        build = _IndexBuilder(paths, stamps, VideoIndex(root / indexes.VIDEO, stack))
        if missing := build.videos.count(None):
            build.run(stack.enter_context(progress_bar("Indexing", "video", missing, progress, _BAR_DELAY_S)))
        return [video for video in build.videos if video is not None], build.probed


class VideoIndex:
    """The SQLite file of probed videos, and its locks. If they fail, the run goes on without them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._path, self._stack = folder / NAME, stack
        self._connection: sqlite3.Connection | None = None
        self._locks: int | None = None
        self._rebuilt = False
        with contextlib.suppress(OSError):  # An index that was built ahead may be read-only.
            self._locks = stack.enter_context(indexes.lock_file(folder)).fileno()
        self._open()

    @garbage.paused()
    def fresh(self, paths: Sequence[str], stamps: Sequence[list[int]]) -> list[Video | None]:
        """Each video's entry, or `None` if it has none or the file has changed."""
        found: list[Video | None] = []
        for first in range(0, len(paths), _PATHS_PER_QUERY):
            keys = os.fsencode("\0".join(paths[first : first + _PATHS_PER_QUERY])).split(b"\0")
            query = f"SELECT * FROM {_TABLE} WHERE path IN ({','.join('?' * len(keys))})"
            rows = {}
            with self._recovering():
                rows = {row[0]: row for row in self._connection.execute(query, keys)} if self._connection else {}
            for row, stamp in zip(map(rows.get, keys), stamps[first : first + _PATHS_PER_QUERY], strict=True):
                found.append(tuple.__new__(Video, row[4:]) if row and [*row[1:4]] == stamp else None)
        return found

    def save(self, probed: Iterable[tuple[str, Probed]]) -> None:
        rows = [(os.fsencode(path), *stamp, *video) for path, (stamp, video) in probed if stamp]
        if self._connection is not None:
            with self._recovering(), self._connection:
                self._connection.executemany(f"REPLACE INTO {_TABLE} VALUES ({','.join('?' * len(_COLUMNS))})", rows)

    def lock(self, path: str, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        if self._locks is None or self._connection is None:
            return contextlib.nullcontext(True)
        return locks.lock(self._locks, shuffle.key_for(path) >> 16, timeout_s)

    def _open(self) -> None:
        with self._recovering():
            self._connection = sqlite3.connect(self._path, _SQLITE_TIMEOUT_S)
            self._stack.callback(self._connection.close)
            self._connection.execute("PRAGMA synchronous = OFF")  # At worst a power cut costs a rebuild.
            self._connection.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} ({', '.join(_COLUMNS)}, PRIMARY KEY (path))")

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """A damaged file is rebuilt once. Any other error turns the index off, with a warning."""
        try:
            yield
        except sqlite3.Error as error:
            self._connection = None
            if type(error) is sqlite3.DatabaseError and not self._rebuilt:
                self._rebuilt = True
                with contextlib.suppress(OSError):
                    self._path.unlink()
                self._open()
            else:
                consequence = f"{self._path} cannot be written, so videos are probed at each start. Set `cache_dir`"
                warn_fallback(consequence, error)


class _IndexBuilder:
    """Probes the missing videos. Every rank makes the same tasks, and takes those that no other has locked."""

    def __init__(self, paths: Sequence[str], stamps: Sequence[list[int]], index: VideoIndex) -> None:
        self._paths, self._stamps, self._index = paths, stamps, index
        self.videos, self.probed = index.fresh(paths, stamps), 0
        self._claimed: deque[tuple[list[int], contextlib.ExitStack]] = deque()

    def run(self, bar: Any) -> None:
        import av  # noqa: F401  Once, rather than in each process.

        size = min(math.ceil(len(self._paths) / _MIN_TASKS), _MAX_TASK_SIZE)
        tasks = [range(first, min(first + size, len(self._paths))) for first in range(0, len(self._paths), size)]
        many = self.videos.count(None) >= _MIN_FOR_PROCESSES and pool.can_fork()
        workers = math.ceil(host.Host().cores()) if many else 0
        try:
            busy: list[range] = []
            claims = self._claim(tasks, 0, busy, bar)
            in_pool = pool.results(probe_all, claims, workers, in_order=True, fork=True)
            self._store(in_pool if workers > 1 else map(probe_all, claims), bar)
            self._store(map(probe_all, self._claim(busy, _LOCK_TIMEOUT_S, None, bar)), bar)
        finally:
            for _, lock in self._claimed:
                lock.close()

    def _claim(self, tasks: list[range], timeout_s: float, busy: list[range] | None, bar: Any) -> Iterator[list[str]]:
        for task in tasks:
            if not (numbers := [number for number in task if self.videos[number] is None]):
                continue
            with contextlib.ExitStack() as lock:
                if not lock.enter_context(self._index.lock(self._paths[task[0]], timeout_s)) and busy is not None:
                    busy.append(task)
                    continue
                paths, stamps = [self._paths[k] for k in numbers], [self._stamps[k] for k in numbers]
                for number, video in zip(numbers, self._index.fresh(paths, stamps), strict=True):
                    self.videos[number] = video
                left = [number for number in numbers if self.videos[number] is None]
                bar.update(len(numbers) - len(left))
                if left:
                    self._claimed.append((left, lock.pop_all()))
                    yield [self._paths[number] for number in left]

    def _store(self, results: Iterator[list[Probed]], bar: Any) -> None:
        for probed in results:
            numbers, lock = self._claimed.popleft()
            with lock:
                self._index.save(zip((self._paths[number] for number in numbers), probed, strict=True))
            for number, each in zip(numbers, probed, strict=True):
                self.videos[number] = each.video
            self.probed += len(numbers)
            bar.update(len(numbers))
