"""A quota that fails as on NFS, for the files that are written whole and then renamed.

A write past it seems to succeed, and reads back as zeros. The error comes from `fsync`, or from closing the descriptor
that wrote, and SQLite ignores the one from its own.
"""

import errno
import io
import os
import sqlite3

from lightning_dataperf.util import folders


def limit_files_to(size, monkeypatch):
    lost, fsync, connect = set(), os.fsync, sqlite3.connect

    def lose_the_rest(path):
        if (excess := os.path.getsize(path) - size) > 0:
            with open(path, "r+b") as file:
                file.seek(size)
                file.write(bytes(excess))
            lost.add(os.path.realpath(path))
        return excess > 0

    class File(io.FileIO):
        failed = False

        def write(self, data):
            written = super().write(data)
            self.failed |= lose_the_rest(self.name)
            return written

        def close(self):
            failed, self.failed = self.failed, False
            super().close()
            if failed:
                raise OSError(errno.EDQUOT, "Disk quota exceeded")

    class Connection(sqlite3.Connection):
        def close(self):
            path = self.execute("PRAGMA database_list").fetchone()[2] if self.total_changes else None
            super().close()
            if path:
                lose_the_rest(path)

    def failing_fsync(descriptor):
        if os.path.realpath(f"/proc/self/fd/{descriptor}") in lost:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        fsync(descriptor)

    monkeypatch.setattr(folders, "open", lambda path, mode: io.BufferedRandom(File(path, "w+")), raising=False)
    monkeypatch.setattr(sqlite3, "connect", lambda *given, **named: connect(*given, **named, factory=Connection))
    monkeypatch.setattr(os, "fsync", failing_fsync)
