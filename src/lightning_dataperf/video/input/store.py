"""The index's SQLite file. `docs/video.md` describes the format."""

import os
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_dataperf.util import garbage
from lightning_dataperf.video.input.info import Video

FORMAT = 1
NAME = "dataperf.sqlite"
_PATIENCE_S = 60.0
_PATHS_A_QUERY = 900
_TABLE = f"videos_{FORMAT}"  # A later format gets a table of its own, so releases can share a folder.
_COLUMNS = ("path", "size", "mtime_ns", "ctime_ns", *Video._fields)


class Store:
    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(path, _PATIENCE_S)
        try:
            self._connection.execute("PRAGMA synchronous = OFF")  # At worst a power cut costs a rebuild.
            self._connection.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} ({', '.join(_COLUMNS)}, PRIMARY KEY (path))")
        except sqlite3.Error:
            self.close()
            raise

    @garbage.paused()
    def fresh(self, paths: Sequence[str], stamps: Sequence[list[int]]) -> list[Video | None]:
        found: list[Video | None] = []
        for first in range(0, len(paths), _PATHS_A_QUERY):
            keys = os.fsencode("\0".join(paths[first : first + _PATHS_A_QUERY])).split(b"\0")
            query = f"SELECT * FROM {_TABLE} WHERE path IN ({','.join('?' * len(keys))})"
            rows = {row[0]: row for row in self._connection.execute(query, keys)}
            for row, stamp in zip(map(rows.get, keys), stamps[first : first + _PATHS_A_QUERY], strict=True):
                found.append(tuple.__new__(Video, row[4:]) if row and [*row[1:4]] == stamp else None)
        return found

    def save(self, videos: Iterable[tuple[str, list[int], Video]]) -> None:
        rows = [(os.fsencode(path), *stamp, *video) for path, stamp, video in videos]
        with self._connection:
            self._connection.executemany(f"REPLACE INTO {_TABLE} VALUES ({','.join('?' * len(_COLUMNS))})", rows)

    def close(self) -> None:
        self._connection.close()
