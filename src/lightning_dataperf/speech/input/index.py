"""A manifest's index file, kept for later runs and shared among ranks. `docs/speech.md` describes the format."""

import contextlib
import io
import json
import os
import struct
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.speech.input.rows import ROW
from lightning_dataperf.speech.input.scan import scan
from lightning_dataperf.util import folders, locks

FORMAT = 1
_LOCK_TIMEOUT_S = 600.0
_TAIL = struct.Struct("<QQ")  # The footer's length, and the checksum.


class ManifestIndex(NamedTuple):
    """A row for each cut of one manifest. `unsaved` is the error, if the index could not be written."""

    rows: np.ndarray
    labels: list[str]
    text: str | bytes
    """The file that the offsets are into, or the text itself."""
    unsaved: OSError | None = None


def load(root: Path, manifest: str, field: str | None) -> ManifestIndex:
    path = root / indexes.SPEECH / f"{xxh3_128_hexdigest(ascii((os.path.realpath(manifest), field)).encode())}.index"
    with open(manifest, "rb") as file:  # So that any later OSError is the cache's.
        stamp = indexes.stamp(os.fstat(file.fileno()))
    if found := _read(path, manifest, stamp):
        return found
    try:
        with indexes.lock_file(path.parent) as lock_file, contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                stack.enter_context(locks.lock(lock_file.fileno(), int(path.stem[:12], 16), _LOCK_TIMEOUT_S))
            return _read(path, manifest, stamp) or _write(path, manifest, field, stamp)
    except OSError as error:
        text = io.BytesIO()
        rows, labels, copied = scan(manifest, field, text)
        return ManifestIndex(rows, labels, text.getvalue() if copied else manifest, error)


def _write(path: Path, manifest: str, field: str | None, stamp: list[int]) -> ManifestIndex:
    with folders.replacing(path) as file:
        rows, labels, copied = scan(manifest, field, file)
        about = {"format": FORMAT, "manifest": manifest, "field": field, "stamp": stamp, "text_bytes": file.tell()}
        footer = json.dumps(about | {"copied": copied, "cuts": len(rows), "labels": labels}).encode()
        file.write(rows.data)
        file.write(footer + _TAIL.pack(len(footer), _checksum(rows, footer)))
    return ManifestIndex(rows, labels, str(path) if copied else manifest)


def _read(path: Path, manifest: str, stamp: list[int]) -> ManifestIndex | None:
    """`None` if the index file is absent, stale or damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError), open(path, "rb") as file:
        tail_at = file.seek(-_TAIL.size, os.SEEK_END)
        footer_bytes, checksum = _TAIL.unpack(file.read())
        footer_at = file.seek(tail_at - footer_bytes)
        footer = file.read(footer_bytes)
        about = json.loads(footer)
        whole = about["text_bytes"] + about["cuts"] * ROW.itemsize == footer_at
        if about["format"] == FORMAT and about["stamp"] == stamp and whole:
            file.seek(about["text_bytes"])
            rows = np.fromfile(file, ROW, about["cuts"])
            if _checksum(rows, footer) == checksum:
                return ManifestIndex(rows, about["labels"], str(path) if about["copied"] else manifest)
    return None


def _checksum(rows: np.ndarray, footer: bytes) -> int:
    return xxh3_64_intdigest(rows.view(np.uint8).data, xxh3_64_intdigest(footer))
