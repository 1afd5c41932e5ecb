"""The index of probed videos, shared among ranks and jobs. `docs/video.md` describes the format."""

import contextlib
import math
import os
import sqlite3
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_dataperf.datamodule import indexes, shuffle
from lightning_dataperf.process import host, pool
from lightning_dataperf.util import garbage, locks
from lightning_dataperf.util.log import warn_fallback
from lightning_dataperf.util.progress import progress_bar
from lightning_dataperf.video.input.metadata import Video
from lightning_dataperf.video.input.probe import Probed, chunks, probe_all

FORMAT = 1
NAME = "dataperf.sqlite"
_TABLE = f"videos_{FORMAT}"  # A later format gets a table of its own, so releases can share a folder.
_COLUMNS = ("path", "size", "mtime_ns", "ctime_ns", *Video._fields)
_PATHS_PER_QUERY = 900
_MAX_TASK_SIZE, _MIN_TASKS, _MIN_FOR_PROCESSES = 256, 8, 16
_LOCK_TIMEOUT_S, _SQLITE_TIMEOUT_S = 120.0, 60.0
_BAR_DELAY_S = 0.5

Stamps = Mapping[str, list[int]]
"""The stamp of each video, by its absolute path."""


def lookup(stamps: Stamps, root: Path, progress: bool) -> tuple[dict[str, Video], int]:
    """Each video's metadata, and how many had to be probed because the index lacked them."""
    with contextlib.ExitStack() as stack:
        build = _IndexBuilder(stamps, VideoIndex(root / indexes.VIDEO, stack))
        if missing := len(stamps) - len(build.videos):
            build.run(missing, stack.enter_context(progress_bar("Indexing", "video", missing, progress, _BAR_DELAY_S)))
        return build.videos, build.probed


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
    def fresh(self, stamps: Stamps) -> dict[str, Video]:
        """The entries of those videos that have one and have not changed."""
        found = {}
        for paths in chunks(list(stamps), _PATHS_PER_QUERY):
            by_key = dict(zip(os.fsencode("\0".join(paths)).split(b"\0"), paths, strict=True))
            query = f"SELECT * FROM {_TABLE} WHERE path IN ({','.join('?' * len(by_key))})"
            with self._recovering():
                for row in self._connection.execute(query, list(by_key)) if self._connection else ():
                    if [*row[1:4]] == stamps[path := by_key[row[0]]]:
                        found[path] = tuple.__new__(Video, row[4:])
        return found

    def save(self, probed: Mapping[str, Probed]) -> None:
        rows = [(os.fsencode(path), *stamp, *video) for path, (stamp, video) in probed.items() if stamp]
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

    def __init__(self, stamps: Stamps, index: VideoIndex) -> None:
        self._stamps, self._index = stamps, index
        self.videos, self.probed = index.fresh(stamps), 0
        self._claimed: deque[tuple[list[str], contextlib.ExitStack]] = deque()

    def run(self, missing: int, bar: Any) -> None:
        import av  # noqa: F401  Once, rather than in each process.

        tasks = chunks(list(self._stamps), min(math.ceil(len(self._stamps) / _MIN_TASKS), _MAX_TASK_SIZE))
        workers = math.ceil(host.Host().cores()) if missing >= _MIN_FOR_PROCESSES and pool.can_fork() else 0
        try:
            claims = self._claim(tasks, bar, wait=False)
            in_pool = pool.results(probe_all, claims, workers, in_order=True, fork=True)
            self._store(in_pool if workers > 1 else map(probe_all, claims), bar)
            self._store(map(probe_all, self._claim(tasks, bar, wait=True)), bar)  # Those that other ranks had locked.
        finally:
            for _, lock in self._claimed:
                lock.close()

    def _claim(self, tasks: list[list[str]], bar: Any, wait: bool) -> Iterator[list[str]]:
        """Lock each unfinished task, and yield its paths that no other rank has probed meanwhile."""
        for task in tasks:
            if not (missing := {path: self._stamps[path] for path in task if path not in self.videos}):
                continue
            with contextlib.ExitStack() as lock:
                if not lock.enter_context(self._index.lock(task[0], _LOCK_TIMEOUT_S if wait else 0)) and not wait:
                    continue
                self.videos |= (found := self._index.fresh(missing))
                bar.update(len(found))
                if paths := [path for path in missing if path not in found]:
                    self._claimed.append((paths, lock.pop_all()))
                    yield paths

    def _store(self, results: Iterator[list[Probed]], bar: Any) -> None:
        for result in results:
            paths, lock = self._claimed.popleft()
            probed = dict(zip(paths, result, strict=True))
            with lock:
                self._index.save(probed)
            self.videos |= {path: each.video for path, each in probed.items()}
            self.probed += len(paths)
            bar.update(len(paths))
