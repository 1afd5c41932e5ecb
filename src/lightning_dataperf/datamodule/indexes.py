"""The folders that hold the speech and video indexes, beside the caches."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from lightning_dataperf.util import folders

SPEECH, VIDEO = "speech-index", "video-index"
_OUR_FILES = re.compile(r"[0-9a-f]{32}\.(index|draft)|dataperf\.(lock|sqlite(-journal)?)")


def stamp(found: os.stat_result) -> list[int]:
    """Changes whenever the file's contents do, even if its time is set back."""
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


@contextlib.contextmanager
def lock_file(folder: Path) -> Iterator[int]:
    """Makes the folder, and yields a descriptor for `locks.lock`."""
    folders.create(folder.parent)
    folder.mkdir(exist_ok=True)
    descriptor = os.open(folder / "dataperf.lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def files(folder: Path) -> list[Path]:
    return [] if folder.is_symlink() else folders.children(folder, _OUR_FILES)


def delete(folder: Path) -> None:
    folders.delete_matching(folder, _OUR_FILES)
