"""A folder that fails as an NFS mount does, in this process and in those that it forks.

- The mount table lists it as `nfs4`, and its free space says nothing of the quota.
- A write past the quota seems to succeed. Its bytes are lost, and the next `close` of that file raises.
- `flock` needs the file open for reading to share it, and for writing to hold it alone.
- An open file that another host has deleted is stale. A mapping of one ends the process, so `mapped` lists them.
"""

import errno
import fcntl
import os
import types
from pathlib import Path

import psutil


class FakeNfs:
    def __init__(self, folder, monkeypatch, quota=None):
        self.folder, self.quota = Path(folder).resolve(), quota
        self.mounts = {"/": "ext4", str(self.folder): "nfs4"}
        self.delete_at_next_read, self._lost = None, set()
        self.folder.mkdir(parents=True, exist_ok=True)
        monkeypatch.setattr(psutil, "disk_partitions", self._partitions)
        for module, name in ((os, "pwrite"), (os, "preadv"), (os, "close"), (fcntl, "flock")):
            monkeypatch.setattr(module, name, self._on_our_files(getattr(module, name), getattr(self, f"_{name}")))

    def used(self):
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def mapped(self):
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{self.folder}/" in line]

    def _partitions(self, all=False):
        return [types.SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in self.mounts.items()]

    def _on_our_files(self, real, fake):
        def call(file, *arguments):
            descriptor = file if isinstance(file, int) else file.fileno()
            path = Path(os.path.realpath(f"/proc/self/fd/{descriptor}"))
            if path.is_relative_to(self.folder):
                return fake(real, descriptor, path, *arguments)
            return real(file, *arguments)

        return call

    def _pwrite(self, real, descriptor, path, data, offset):
        growth = max(offset + len(data) - os.fstat(descriptor).st_size, 0)
        has_its_blocks = path.name == "dataperf-index"
        if self.quota is None or has_its_blocks or self.used() + growth <= self.quota:
            return real(descriptor, data, offset)
        self._lost.add(path)
        return len(data)

    def _preadv(self, real, descriptor, path, *arguments):
        if path == self.delete_at_next_read:
            path.unlink()
        if not os.fstat(descriptor).st_nlink:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(descriptor, *arguments)

    def _close(self, real, descriptor, path):
        real(descriptor)
        if path in self._lost:
            self._lost.remove(path)
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    def _flock(self, real, descriptor, path, operation):
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if (operation & fcntl.LOCK_SH and mode == os.O_WRONLY) or (operation & fcntl.LOCK_EX and mode == os.O_RDONLY):
            raise OSError(errno.EBADF, "Bad file descriptor")
        return real(descriptor, operation)
