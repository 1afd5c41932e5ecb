"""The index of a manifest or tar, kept for later runs and shared among ranks.

Format 2 is one file for each manifest and `field`, with these parts in turn:

- the unpacked manifest, if it is gzip or UTF-16;
- a `rows.ROW` for each cut;
- a JSON footer: `format`, `manifest`, `field`, `stamp`, `text_bytes`, `copied`, `cuts` and `labels`;
- the footer's length, and an XXH3 of rows and footer (little-endian u64 each).

Format 1 has the same layout. Other indexes have a list as `field`:

- `["tar"]`: a row for each member, as `tars.load` describes it.
- `["members", TAR, ...]`: each manifest row's member, labelled with its tar's number.
- `["lines"]`: a row for each line of a Shar JSON field, whose text is copied.
- `["tags", TAGS]` or `["tags", TAGS, "lhotse"]`: no rows. It records that the tags passed their check.
- `["search", NAME, ...]`: no rows. Its labels are the names found in a format 1 index's manifest.
"""

import contextlib
import functools
import io
import json
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.speech.input.nemo.manifest import LOADING_FIELDS
from lightning_dataperf.speech.input.rows import ROW
from lightning_dataperf.speech.input.scan import scan
from lightning_dataperf.util import folders, locks

FORMAT = 2
_LOCK_TIMEOUT_S = 600.0
_SEARCH_BYTES = 1 << 20
_TAIL = struct.Struct("<QQ")  # The footer's length, and the checksum.

Scanned = tuple[np.ndarray, list[str], bool]
"""The rows, the labels, and whether the offsets are into a copy of the text that the scan wrote."""
Kind = str | list[str] | None
"""What tells one file's indexes apart: the field that labels a manifest's cuts, or a list for any other kind."""


class FileIndex(NamedTuple):
    """A row for each cut or member of one file. `unsaved` is the error, if the index could not be written."""

    rows: np.ndarray
    labels: list[str]
    text: str | bytes
    """The file that the offsets are into, or the text itself."""
    format: int = FORMAT
    unsaved: OSError | None = None


@dataclass
class IndexedText:
    """The text that an index's offsets are into. It is indexed again if the cache is cleared under a job."""

    text: str | bytes
    reload: Callable[[], FileIndex]

    def open(self) -> BinaryIO:
        if isinstance(self.text, str):
            with contextlib.suppress(FileNotFoundError):
                return open(self.text, "rb", buffering=0)
            self.text = self.reload().text
        return io.BytesIO(self.text) if isinstance(self.text, bytes) else open(self.text, "rb", buffering=0)


def load(root: Path, manifest: str, field: str | None) -> FileIndex:
    """Format 1 ignored `LOADING_FIELDS`, so such an index is built again if its manifest has one of them."""

    def is_current(saved: FileIndex) -> bool:
        search = functools.partial(_loading_fields_in, saved.text)
        return saved.format > 1 or not cached(root, manifest, ["search", *LOADING_FIELDS], search).labels

    return cached(root, manifest, field, lambda copy: scan(manifest, field, copy), is_current=is_current)


def path_of(root: Path, source: str, kind: Kind) -> Path:
    return root / indexes.SPEECH / f"{xxh3_128_hexdigest(ascii((os.path.realpath(source), kind)).encode())}.index"


def cached(
    root: Path,
    source: str,
    kind: Kind,
    build: Callable[[BinaryIO], Scanned],
    others: Sequence[str] = (),
    is_current: Callable[[FileIndex], bool] = lambda saved: True,
) -> FileIndex:
    """The saved index of `source`. `build` runs if there is none, or if that file or one of `others` has changed."""
    path = path_of(root, source, kind)
    with open(source, "rb") as file:  # So that any later OSError is the cache's.
        stats = [os.fstat(file.fileno()), *map(os.stat, others)]
    stamp = [number for found in stats for number in indexes.stamp(found)]
    if (found := _read(path, source, stamp)) and is_current(found):
        return found
    try:
        with (
            indexes.lock_file(path.parent) as lock_file,
            locks.lock(lock_file.fileno(), int(path.stem[:12], 16), _LOCK_TIMEOUT_S),
        ):
            found = _read(path, source, stamp)
            return found if found and is_current(found) else _write(path, source, kind, stamp, build)
    except OSError as error:
        text = io.BytesIO()
        rows, labels, copied = build(text)
        return FileIndex(rows, labels, text.getvalue() if copied else source, unsaved=error)


def _loading_fields_in(text: str | bytes, _: BinaryIO) -> Scanned:
    found: set[str] = set()
    with io.BytesIO(text) if isinstance(text, bytes) else open(text, "rb") as file:
        while block := file.read(_SEARCH_BYTES) + file.readline():
            found.update(name for name in LOADING_FIELDS if f'"{name}"'.encode() in block)
    return np.zeros(0, ROW), sorted(found), False


def _write(path: Path, source: str, kind: Kind, stamp: list[int], build: Callable[[BinaryIO], Scanned]) -> FileIndex:
    with folders.replacing(path) as file:
        try:
            rows, labels, copied = build(file)
        finally:
            if file.tell():  # The scan reads its copy of the text back. Over a quota, NFS may give it zeros.
                os.fsync(file.fileno())
        about = {"format": FORMAT, "manifest": source, "field": kind, "stamp": stamp, "text_bytes": file.tell()}
        footer = json.dumps(about | {"copied": copied, "cuts": len(rows), "labels": labels}).encode()
        file.write(rows.data)
        file.write(footer + _TAIL.pack(len(footer), _checksum(rows, footer)))
    return FileIndex(rows, labels, str(path) if copied else source)


def _read(path: Path, source: str, stamp: list[int]) -> FileIndex | None:
    """`None` if the index file is absent, stale or damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError), open(path, "rb") as file:
        tail_at = file.seek(-_TAIL.size, os.SEEK_END)
        footer_bytes, checksum = _TAIL.unpack(file.read())
        footer_at = file.seek(tail_at - footer_bytes)
        footer = file.read(footer_bytes)
        about = json.loads(footer)
        whole = about["text_bytes"] + about["cuts"] * ROW.itemsize == footer_at
        if about["format"] in (1, FORMAT) and about["stamp"] == stamp and whole:
            file.seek(about["text_bytes"])
            rows = np.fromfile(file, ROW, about["cuts"])
            if _checksum(rows, footer) == checksum:
                return FileIndex(rows, about["labels"], str(path) if about["copied"] else source, about["format"])
    return None


def _checksum(rows: np.ndarray, footer: bytes) -> int:
    return xxh3_64_intdigest(rows.view(np.uint8).data, xxh3_64_intdigest(footer))
