"""The files of the video index.

Format 1 is the table `videos_1`, with a file's `path`, `size`, `mtime_ns` and `ctime_ns`, and then the fields of
`metadata.Video`. It is in `dataperf.sqlite`, and in the `*.videos_1` files of an unfinished build.

SQLite's locking fails on network mounts, where many nodes share one home folder. So no file is changed once it has its
name. New entries go into small files of their own, and a finished build replaces the main file with one that has them.
"""

import contextlib
import os
import re
import shutil
import sqlite3
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_dataperf.datamodule import indexes, shuffle
from lightning_dataperf.util import folders, garbage, locks
from lightning_dataperf.util.log import warn_fallback
from lightning_dataperf.video.input.metadata import Video
from lightning_dataperf.video.input.probe import Probed, chunks

FORMAT = 1
NAME = "dataperf.sqlite"
_TABLE = f"videos_{FORMAT}"  # A later format gets a table of its own, so releases can share a folder.
_PARTS = re.compile(rf"[0-9a-f]{{32}}\.{_TABLE}")
_COLUMNS = ("path", "size", "mtime_ns", "ctime_ns", *Video._fields)
_PATHS_PER_QUERY = 900
_MERGE_TIMEOUT_S = 60.0

Stamps = Mapping[str, list[int]]
"""The stamp of each video, by its absolute path."""
_Row = tuple[Any, ...]


class VideoIndex:
    """The probed videos in one folder, and its locks. If they fail, the run goes on without them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder, self._path = folder, folder / NAME
        self._new: dict[bytes, _Row] = {}
        """The rows of `_parts`, by path."""
        self._parts: set[Path] = set()
        self._locks: int | None = None
        self._writable = True
        with contextlib.suppress(OSError):  # An index that was built ahead may be read-only.
            self._locks = stack.enter_context(indexes.lock_file(folder)).fileno()

    @garbage.paused()
    def fresh(self, stamps: Stamps) -> dict[str, Video]:
        """The entries of those videos that have one and have not changed."""
        self._read_parts()  # First, since a part is deleted only once the main file has its rows.
        by_key, found = dict(zip(os.fsencode("\0".join(stamps)).split(b"\0"), stamps, strict=False)), {}
        for row in [*self._select(by_key), *(self._new[key] for key in self._new.keys() & by_key.keys())]:
            if [*row[1:4]] == stamps[path := by_key[row[0]]]:
                found[path] = tuple.__new__(Video, row[4:])
        return found

    def save(self, probed: Mapping[str, Probed]) -> None:
        rows = [(os.fsencode(path), *stamp, *video) for path, (stamp, video) in probed.items() if stamp]
        if rows and self._writable:
            with self._or_warn():
                _write(self._folder / f"{uuid.uuid4().hex}.{_TABLE}", rows, None)

    def merge(self) -> None:
        """Move the parts into the main file. If two do so at once despite the lock, some videos are probed again."""
        if self._locks is None or not folders.children(self._folder, _PARTS):
            return
        with self.lock(NAME, _MERGE_TIMEOUT_S), self._or_warn():
            self._read_parts()
            if left := [part for part in self._parts if part.exists()]:
                try:
                    _write(self._path, self._new.values(), self._path)
                except (FileNotFoundError, sqlite3.DatabaseError) as error:
                    if isinstance(error, sqlite3.OperationalError):  # A full disk, and no damage.
                        raise
                    _write(self._path, self._new.values(), None)
                for part in left:
                    part.unlink(missing_ok=True)

    def lock(self, path: str, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        if self._locks is None or not self._writable:
            return contextlib.nullcontext(True)
        return locks.lock(self._locks, shuffle.key_for(path) >> 16, timeout_s)

    def _select(self, keys: Collection[bytes]) -> list[_Row]:
        rows: list[_Row] = []
        try:
            with _reading(self._path) as main:
                # Reading a row in order takes half as long as looking it up.
                if 2 * len(keys) > (main.execute(f"SELECT max(rowid) FROM {_TABLE}").fetchone()[0] or 0):
                    return [row for row in main.execute(f"SELECT * FROM {_TABLE}") if row[0] in keys]
                for some in chunks(list(keys), _PATHS_PER_QUERY):
                    rows += main.execute(f"SELECT * FROM {_TABLE} WHERE path IN ({','.join('?' * len(some))})", some)
        except sqlite3.Error as error:
            if type(error) is sqlite3.DatabaseError:  # It is damaged, so it is built again.
                with contextlib.suppress(OSError):
                    self._path.unlink()
                return []
        return rows

    def _read_parts(self) -> None:
        with contextlib.suppress(OSError):
            for part in set(folders.children(self._folder, _PARTS)) - self._parts:
                self._parts.add(part)
                with contextlib.suppress(sqlite3.Error), _reading(part) as connection:
                    self._new.update((row[0], row) for row in connection.execute(f"SELECT * FROM {_TABLE}"))

    @contextlib.contextmanager
    def _or_warn(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if self._writable:
                self._writable = False
                consequence = f"{self._path} cannot be written, so videos are probed at each start. Set `cache_dir`"
                warn_fallback(consequence, error)


def _reading(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True))


def _write(path: Path, rows: Iterable[_Row], start_from: Path | None) -> None:
    with folders.replacing(path) as draft:
        if start_from is not None:
            with open(start_from, "rb") as earlier:
                shutil.copyfileobj(earlier, draft)
            draft.flush()
        private = f"{Path(draft.name).absolute().as_uri()}?nolock=1"
        with contextlib.closing(sqlite3.connect(private, uri=True)) as connection, connection:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} ({', '.join(_COLUMNS)}, PRIMARY KEY (path))")
            connection.executemany(f"REPLACE INTO {_TABLE} VALUES ({','.join('?' * len(_COLUMNS))})", rows)
        os.fsync(draft.fileno())  # NFS reports a full quota when SQLite closes the file, and SQLite ignores that.
