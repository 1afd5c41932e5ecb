"""Indexing an uncompressed tar, and reading single members of it."""

import contextlib
import functools
import math
import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from lightning_dataperf.process import host, pool
from lightning_dataperf.speech.input import index, rows
from lightning_dataperf.speech.input.index import FileIndex, Scanned
from lightning_dataperf.speech.input.rows import ROW, LabelNumbers

MEMBER = np.dtype([("offset", "<u8"), ("length", "<u4"), ("label", "<u4")])
"""The columns of a member's row that stay in memory."""
MAX_MEMBER_BYTES = (1 << 32) - 1
_KIND = ["tar"]
_MIN_TARS_FOR_WORKERS, _MAX_WORKERS = 8, 8


class Tar:
    """A tar as it was at set-up. It holds no file open."""

    def __init__(self, path: str) -> None:
        self.path, self._stamp = path, _stamp(os.stat(path))

    def read(self, offset: int, length: int) -> bytes:
        with self._open() as file:
            file.seek(offset)
            return file.read(length)

    @contextlib.contextmanager
    def member(self, offset: int, length: int) -> Iterator[IO[bytes]]:
        """As a file that can seek."""
        info = tarfile.TarInfo()
        info.offset_data, info.size = offset, length
        with self._open() as file, tarfile.TarFile(fileobj=file) as archive:
            yield archive.extractfile(info)  # type: ignore[misc]

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with open(self.path, "rb") as file:
            if _stamp(os.fstat(file.fileno())) != self._stamp:
                raise RuntimeError(f"{self.path} has changed since set-up. Start the job again.")
            yield file


def load(root: Path, path: str) -> FileIndex:
    """A row for each file in the tar. Its key is that of its name less the suffix, and its label is the suffix."""
    return index.cached(root, path, _KIND, functools.partial(_scan, path))


def split_name(name: str) -> tuple[str, str]:
    return os.path.splitext(name.removeprefix("./"))


def members_of(table: np.ndarray) -> np.ndarray:
    return table[list(MEMBER.names or ())].astype(MEMBER)


def index_in_parallel(root: Path, paths: Sequence[str]) -> None:
    """Reading a tar's headers is slow in Python, so several processes share those that have no index yet."""
    new = [path for path in paths if not index.path_of(root, path, _KIND).exists()]
    workers = min(math.ceil(host.Host().cores()), _MAX_WORKERS) if len(new) >= _MIN_TARS_FOR_WORKERS else 0
    if workers > 1 and pool.can_fork():
        with contextlib.closing(pool.results(functools.partial(_saved, root), new, workers, fork=True)) as results:
            for saved in results:
                if not saved:  # Those that have begun must finish, or they would leave their drafts behind.
                    new.clear()


def _saved(root: Path, path: str) -> bool:
    return load(root, path).unsaved is None


def _stamp(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns


def _scan(path: str, _: BinaryIO) -> Scanned:
    try:
        with tarfile.open(path, "r:") as archive:
            members = [member for member in archive if member.isreg() and not member.issparse()]
    except tarfile.TarError as error:
        raise ValueError(f"{path} is compressed, damaged or cut short ({error}). Unpack or copy it again.") from None
    if large := next((member for member in members if member.size > MAX_MEMBER_BYTES), None):
        raise ValueError(f"{path} holds {large.name!r}, which has over 4 GB. Split that recording.")
    labels, table = LabelNumbers(), np.zeros(len(members), ROW)
    names = [split_name(member.name) for member in members]
    table["key"] = np.fromiter((rows.key_of(stem) for stem, _ in names), np.uint64, len(names))
    table["label"] = [labels[suffix] for _, suffix in names]
    table["offset"], table["length"] = [member.offset_data for member in members], [member.size for member in members]
    return table, list(labels), False
