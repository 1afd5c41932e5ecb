"""The folders that hold the speech and video indexes, beside the caches."""

import os
import re
from pathlib import Path
from typing import BinaryIO

from lightning_dataperf.util import folders

SPEECH, VIDEO = "speech-index", "video-index"
_OUR_FILES = re.compile(r"[0-9a-f]{32}\.(index|draft|videos_\d+)|dataperf\.(lock|sqlite(-journal)?)")


def stamp(found: os.stat_result) -> list[int]:
    """Changes whenever the file's contents do, even if its time is set back."""
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def lock_file(folder: Path) -> BinaryIO:
    """Make the folder, and open the file whose descriptor `locks.lock` takes."""
    folders.create(folder.parent)
    folder.mkdir(exist_ok=True)
    return open(folder / "dataperf.lock", "ab")


def files(folder: Path) -> list[Path]:
    return [] if folder.is_symlink() else folders.children(folder, _OUR_FILES)


def delete(folder: Path) -> None:
    folders.delete_matching(folder, _OUR_FILES)
