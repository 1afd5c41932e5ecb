"""The disk beneath both caches: which folder they use on a machine with network mounts.

A cluster's home folder has a quota that `statvfs` does not show, and checkpoints need that room. So if the default
folder is on a network mount, the caches write to the node's temporary folder, and only read what the default one holds.
"""

import logging
import os
import sys
from pathlib import Path

from lightning_dataperf.util import folders
from lightning_dataperf.util.log import say

LARGE_BYTES = 256 << 10
"""Part of both formats: a smaller entry has a CRC, and is copied and checked at every read."""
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
    return twin if folder.parent.name == folders.temporary_name() and twin != folder and os.path.isdir(twin) else None


def is_remote(folder: Path) -> bool:
    """Entries there are never mapped: if another host deleted one, touching its pages would end the process."""
    return folders.network_file_system(folder) is not None


def warn_if_remote(root: Path) -> None:
    if kind := folders.network_file_system(root):
        problem = f"the cache folder {root} is on a network file system ({kind}), which is slow and may have a quota."
        say(f"{problem} Pass `cache_dir`, or set {folders.VARIABLE}, to a local disk.", level=logging.WARNING)
