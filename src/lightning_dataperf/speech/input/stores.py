"""Turning rows back into cuts. This is all that a worker needs, and it holds no file open."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lightning_dataperf.speech.input import index, parsing
from lightning_dataperf.speech.input.rows import key_of


@dataclass
class ListStore:
    """Looks up rows in a list of cuts that is in memory."""

    title: str
    cuts: Sequence[Any]

    def read(self, rows: np.ndarray) -> list[Any]:
        return [self.cuts[offset] for offset in rows["offset"].tolist()]

    def where(self, row: np.void) -> str:
        return self.title


@dataclass
class ManifestStore:
    """Reads and parses the rows' cuts from a manifest, or from the index's copy of its text."""

    manifest: str
    field: str | None
    cache_root: Path
    text: str | bytes

    def read(self, rows: np.ndarray) -> list[Any]:
        cuts = []
        with self._open() as file:
            for number, (offset, _, key, length, *_) in enumerate(rows.tolist()):
                file.seek(offset)
                cut, fault = None, ""
                try:
                    cut = parsing.cut_from(file.read(length))
                except parsing.MalformedCut as error:
                    fault = f" If it has not: {error}"
                if cut is None or key_of(str(cut.id)) != key:
                    raise RuntimeError(
                        f"{self.where(rows[number])}: the manifest has changed since set-up. Start the job again, and "
                        f"write new cuts under a new name.{fault}"
                    )
                cuts.append(cut)
        return cuts

    def where(self, row: np.void) -> str:
        return f"{self.manifest}, line {row['line']}"

    def _open(self) -> BinaryIO:
        if isinstance(self.text, str):
            with contextlib.suppress(FileNotFoundError):
                return open(self.text, "rb", buffering=0)
            self.text = index.load(self.cache_root, self.manifest, self.field).text  # The cache has been cleared.
        return io.BytesIO(self.text) if isinstance(self.text, bytes) else open(self.text, "rb", buffering=0)


class Stores:
    """Reads rows from all the sources of a split, in the order given."""

    def __init__(self, stores: Sequence[ListStore | ManifestStore]) -> None:
        self._stores = stores

    def read(self, sources: np.ndarray, rows: np.ndarray) -> list[Any]:
        cuts: list[Any] = [None] * len(rows)
        for source in set(sources.tolist()):
            places = np.flatnonzero(sources == source)
            for place, cut in zip(places.tolist(), self._stores[source].read(rows[places]), strict=True):
                cuts[place] = cut
        return cuts

    def where(self, source: int, row: np.void) -> str:
        return self._stores[source].where(row)
