"""The disk beneath both caches: which folder they use, and what to do when it is full or on a network.

A cluster's home folder has a quota that `statvfs` does not show, and checkpoints need that room. So if the default
folder is on a network mount, the caches write to the node's temporary folder, and only read what the default one holds.
"""

import contextlib
import errno
import logging
import os
import sys
from pathlib import Path

from lightning_dataperf.util import folders
from lightning_dataperf.util.log import say

GONE = (errno.ENOENT, errno.ESTALE)
"""A file was deleted. NFS gives the second for an open file that another host deletes."""
_NO_SPACE = (errno.EDQUOT, errno.ENOSPC)
_TEMPORARY_VARIABLES, _TEMPORARY_FOLDERS = ("SLURM_TMPDIR", "TMPDIR"), ("/tmp", "/var/tmp")
_IN_MEMORY = ("tmpfs", "ramfs")  # Files there count against the job's memory limit.


def writable_root(root: Path) -> Path:
    """The folder that a cache in `root` writes to. Raises `OSError` if there is none."""
    if sys.platform == "win32":
        raise OSError("the cache does not work on Windows")
    if root != folders.default_root() or not is_remote(root):
        return root
    for temporary in filter(None, (*map(os.environ.get, _TEMPORARY_VARIABLES), *_TEMPORARY_FOLDERS)):
        local = Path(os.path.abspath(temporary), folders.temporary_name())
        on_local_disk = not is_remote(local) and folders.file_system(local) not in _IN_MEMORY
        if on_local_disk and os.access(temporary, os.W_OK) and not folders.is_anothers(local):
            return local
    raise OSError(f"{root} is on a network file system, and no temporary folder is on a local disk")


def remote_twin(folder: Path) -> Path | None:
    """For a cache in the temporary folder, the same cache in the default folder, if that has one."""
    twin = folders.default_root() / folder.name
    return twin if folder.parent.name == folders.temporary_name() and os.path.isdir(twin) else None


def is_remote(folder: Path) -> bool:
    """Entries there are never mapped: if another host deleted one, touching its pages would end the process."""
    return folders.network_file_system(folder) is not None


def warn_if_remote(root: Path) -> None:
    if kind := folders.network_file_system(root):
        problem = f"the cache folder {root} is on a network file system ({kind}), which is slow and may have a quota."
        say(f"{problem} Pass `cache_dir`, or set {folders.VARIABLE}, to a local disk.", level=logging.WARNING)


def default_limit(descriptor: int, used: int) -> int:
    """As much stays free as the cache takes. Ask at each write, or several caches could fill a disk between them."""
    disk = os.fstatvfs(descriptor)
    return (disk.f_bavail * disk.f_frsize + used) // 2


def close_quietly(descriptor: int) -> None:
    """For an index or a pack. A write to one that fails this late costs only a miss, since no read trusts them."""
    with contextlib.suppress(OSError):
        os.close(descriptor)


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_SPACE


def bytes_to_keep(error: OSError, used: int, used_at_start: int) -> int:
    """A cache that runs out of space gives half back. A full disk may be others' doing, so it spares earlier runs'."""
    return used // 2 if error.errno == errno.EDQUOT else max(used // 2, used_at_start)
