"""Turning rows back into cuts. This is all that a worker needs, and it holds no file open."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lightning_dataperf.speech.input import index, parsing, tags
from lightning_dataperf.speech.input.cut_source import NO_ENTRY, CutSource
from lightning_dataperf.speech.input.index import IndexedText, Scanned
from lightning_dataperf.speech.input.nemo import audio, manifest, transcripts
from lightning_dataperf.speech.input.nemo.tarred import TarredAudio
from lightning_dataperf.speech.input.rows import ROW, MalformedCut, key_of
from lightning_dataperf.speech.input.shar import SharFields
from lightning_dataperf.util.log import listing

_ROWS_AT_ONCE = 4096


@dataclass
class ListStore:
    """Looks up rows in a list of cuts that is in memory."""

    title: str
    cuts: Sequence[Any]

    def read(self, rows: np.ndarray, with_audio: bool = True) -> list[Any]:
        return [self.cuts[offset] for offset in rows["offset"].tolist()]

    def where(self, row: np.void) -> str:
        return self.title


class ManifestStore:
    """Reads and parses the rows' cuts from a manifest, or from the index's copy of its text."""

    def __init__(self, source: CutSource, text: IndexedText, rows: np.ndarray, cache_root: Path) -> None:
        assert source.manifest is not None
        self._manifest, self._entry, self._text = source.manifest, source.entry, text
        self._tarred = self._shar = None
        if source.tars:
            lines = functools.partial(self._lines, rows)
            self._tarred = TarredAudio(cache_root, self._manifest, source.tars, lines, len(rows))
        elif source.shar_files is not None and not source.stream:
            self._shar = SharFields(cache_root, self._manifest, source.shar_files, rows)
        self._offsets = rows["offset"][: None if self._tarred or self._shar else 0].copy()
        if (entry := source.entry) is not None and (entry.tags or entry.is_lhotse):
            kind = ["tags", ascii(entry.tags), *["lhotse"] * entry.is_lhotse]  # Its index records that they passed.
            index.cached(cache_root, self._manifest, kind, functools.partial(self._check_custom_fields, rows))
        if entry is not None:
            self._check_named_fields(rows)

    def read(self, rows: np.ndarray, with_audio: bool = True) -> list[Any]:
        """Unless `with_audio`, no audio file or tar is opened, and the cuts are good for their fields alone."""
        cuts = []
        with self._text.open() as file:
            for number, (offset, _, key, length, *_) in enumerate(rows.tolist()):
                file.seek(offset)
                cut, fault = None, ""
                try:
                    cut = self._cut(parsing.fields_of(file.read(length)), offset, key, with_audio)
                except MalformedCut as error:
                    fault = f" If it has not: {error}"
                if cut is None:
                    raise RuntimeError(
                        f"{self.where(rows[number])}: the manifest has changed since set-up. Start the job again, and "
                        f"write new cuts under a new name.{fault}"
                    )
                cuts.append(tags.attach(cut, self._entry, self._manifest))
        return cuts

    def where(self, row: np.void) -> str:
        return f"{self._manifest}, line {row['line']}"

    def _cut(self, fields: dict[str, Any], offset: int, key: int, with_audio: bool) -> Any:
        """`None` if it is not the cut that was indexed."""
        if manifest.is_row(fields):
            row = manifest.parse(fields)
            return self._nemo_cut(row, offset, with_audio) if key_of(row.id) == key else None
        if key_of(str((cut := parsing.cut_of(fields)).id)) != key:
            return None
        if self._shar is not None:
            self._shar.attach(cut, self._number(offset), with_audio)
        elif self._entry is not None and with_audio:
            audio.locate_files(cut, os.path.dirname(self._manifest))
        return cut

    def _nemo_cut(self, row: manifest.NemoRow, offset: int, with_audio: bool) -> Any:
        folder = os.path.dirname(self._manifest)
        try:
            row = row._replace(text=transcripts.read(row.custom, (self._entry or NO_ENTRY).text_field, folder))
        except ValueError as error:
            return audio.unreadable(row, self._entry, str(error))
        if not with_audio:
            return manifest.unopened_cut(row, row.path, self._entry)
        if self._tarred is None:
            return audio.from_file(row, folder, self._entry)
        return self._tarred.cut(self._number(offset), row, self._entry)

    def _number(self, offset: int) -> int:
        return int(self._offsets.searchsorted(np.uint64(offset)))

    def _lines(self, rows: np.ndarray, holding: Sequence[bytes] = (b"",)) -> Iterator[tuple[int, dict[str, Any]]]:
        """The line and fields of each row, leaving out stretches whose text holds none of `holding`."""
        with self._text.open() as file:
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[["offset", "length", "line"]][first : first + _ROWS_AT_ONCE].tolist()
                start = file.seek(some[0][0])
                text = file.read(some[-1][0] + some[-1][1] - start)
                for offset, length, line in some if any(each in text for each in holding) else ():
                    yield line, parsing.fields_of(text[offset - start : offset - start + length])

    def _check_named_fields(self, rows: np.ndarray) -> None:
        """A misspelt `text_field` would make every transcript empty."""
        assert self._entry is not None
        for option, name in self._entry.renamed_fields().items():
            lines = (fields for _, fields in self._lines(rows))
            if len(rows) and not any(name in fields or not manifest.is_row(fields) for fields in lines):
                raise ValueError(
                    f"{self._entry.where}: `{option}` is {name!r}, which no row of {self._manifest} has. Its first row "
                    f"has {listing(list(next(self._lines(rows))[1]))}. Name one of those, or leave `{option}` out."
                )

    def _check_custom_fields(self, rows: np.ndarray, _: BinaryIO) -> Scanned:
        assert self._entry is not None
        names = (*self._entry.tags, *manifest.LOADING_FIELDS * self._entry.is_lhotse)
        texts = [f'"{name}"'.encode() if name.isascii() and name.isidentifier() else b"" for name in names]
        for line, fields in self._lines(rows, texts):
            if fault := tags.conflict(self._entry, fields if manifest.is_row(fields) else fields.get("custom")):
                raise ValueError(f"{self._manifest}, line {line}: {fault}")
        return np.zeros(0, ROW), [], False


class Stores:
    """Reads rows from all the sources of a split, in the order given."""

    def __init__(self, stores: Sequence[ListStore | ManifestStore]) -> None:
        self._stores = stores

    def read(self, sources: np.ndarray, rows: np.ndarray, with_audio: bool = True) -> list[Any]:
        cuts: list[Any] = [None] * len(rows)
        for source in set(sources.tolist()):
            places = np.flatnonzero(sources == source)
            for place, cut in zip(places.tolist(), self._stores[source].read(rows[places], with_audio), strict=True):
                cuts[place] = cut
        return cuts

    def where(self, source: int, row: np.void) -> str:
        return self._stores[source].where(row)
