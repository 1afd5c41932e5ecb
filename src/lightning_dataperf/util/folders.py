"""Where caches and indexes live, and how files are replaced and deleted."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

VARIABLE = "LIGHTNING_DATAPERF_CACHE_DIR"
_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\w*|afp?fs|afs|lustre|gpfs|beegfs|ceph|glusterfs|panfs|wekafs|9p|(web)?davfs?"
    r"|fuse\.(sshfs|s3fs|gcsfuse|rclone|juicefs|glusterfs|ceph\S*|blobfuse\d?|mountpoint-s3|goofys)"
)


def absolute(path: str) -> str:
    """A path that still holds once the working directory has changed. A URL stays as it is."""
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def cache_root(cache_dir: object = None) -> Path:
    """`cache_dir` as an absolute path. Nothing is created."""
    if cache_dir is None:
        cache_dir = os.environ.get(VARIABLE) or default_root()
    if not isinstance(cache_dir, (str, os.PathLike)) or not os.fspath(cache_dir):
        raise TypeError(f"`cache_dir` must be the path of a folder; got {cache_dir!r}.")
    if "://" in os.fspath(cache_dir):
        raise ValueError(f"`cache_dir` must be a folder on this machine; got {cache_dir!r}.")
    root = Path(os.path.abspath(os.path.expanduser(cache_dir)))
    if os.path.isfile(root):
        raise ValueError(f"`cache_dir` must be a folder, and {root} is a file.")
    return root


def create(root: Path) -> None:
    """Create it with mode 0700. One that we chose must be ours and private, or others could plant samples in it."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    # Windows keeps a home folder private by other means.
    if hasattr(os, "geteuid") and (root == default_root() or root.name == temporary_name()):
        found = root.stat()
        if found.st_uid != os.geteuid() or (root != default_root() and is_anothers(root)):
            raise PermissionError(f"{root} belongs to another user")
        if found.st_mode & 0o077:
            root.chmod(0o700)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically: readers see the old file, or the whole of the new one."""
    temporary = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        with open(temporary, "w+b") as file:
            yield file
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def children(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    """The entries whose whole name matches. A missing folder has none."""
    try:
        return [folder / name for name in os.listdir(folder) if pattern.fullmatch(name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def delete_matching(folder: Path, pattern: re.Pattern[str]) -> None:
    """Delete the matching files, and the folder if nothing else is in it. A linked folder is left as it is."""
    if not folder.is_symlink():
        for path in children(folder, pattern):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


def is_anothers(path: Path) -> bool:
    """Whether another user has made it. Of a link, the link's own owner counts."""
    return os.path.lexists(path) and path.lstat().st_uid != os.geteuid()


def network_file_system(folder: Path) -> str | None:
    """Its type, if `folder` is on one."""
    return kind if _NETWORK.fullmatch(kind := file_system(folder)) else None


def file_system(folder: Path) -> str:
    """The type of the mount that holds `folder`, or "" if that is unknown."""
    with contextlib.suppress(OSError, psutil.Error, ValueError):
        real = folder.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
        return str(max(mounts[::-1], key=lambda mount: len(mount.mountpoint)).fstype)
    return ""


def default_root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(caches), "lightning-dataperf")


def temporary_name() -> str:
    """Of this user's folder inside a temporary folder, which all users share."""
    return f"lightning-dataperf-{os.geteuid()}"
