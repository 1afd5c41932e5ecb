"""Joining the indexes of a split's sources."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dataperf.process import host
from lightning_dataperf.speech.input import index, parsing, rows, tags, tars
from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.input.rows import LabelNumbers
from lightning_dataperf.speech.input.stores import ListStore, ManifestStore, Stores
from lightning_dataperf.speech.options import GroupBy
from lightning_dataperf.util import generators
from lightning_dataperf.util.log import warn_fallback

_CUTS_AT_ONCE = 256
_MAX_COPIES = 16
_EMPTY = "is empty: it gives no cuts. Fill it, or leave it out."


class Corpus:
    """The seekable sources of one split, as one table with a row for each cut."""

    def __init__(self, sources: Sequence[CutSource], group_by: GroupBy, cache_root: Path) -> None:
        self._cache_root, self._warned = cache_root, False
        self.left_out: Counter[str] = Counter()
        """How many NeMo rows are left out, by the field that says so."""
        self.drawn_once: list[str] = []
        """The lazy sources whose operations drew random numbers, which are now fixed for the whole run."""
        # Each rank starts at its own share of the manifests, and finds the rest indexed by the others.
        ranks = host.local_rank_count()
        first = len(sources) * (host.local_rank() % ranks) // ranks
        order = (*range(first, len(sources)), *range(first))
        tars.index_in_parallel(cache_root, [path for at in order for path in _tars_of(sources[at])])
        loaded = {at: self._load(sources[at], group_by) for at in order}
        stores, tables, labels_of = zip(*(loaded[at] for at in range(len(sources))), strict=True)
        labels, filled = LabelNumbers(), {each.group for each, table in zip(sources, tables, strict=True) if len(table)}
        for source, table, names in zip(sources, tables, labels_of, strict=True):
            if source.group not in filled:
                marks = "` or `".join(self.left_out)
                raise ValueError(f"{source.title} is empty: every row is marked `{marks}`. Leave it out.")
            labels.renumber(table, names if source.group is None else [source.group])
        self.labels, self.stores = list(labels), Stores(stores)
        self.rows: np.ndarray = tables[0] if len(tables) == 1 else np.concatenate(tables)
        self._ends = np.cumsum(list(map(len, tables)))

    def sources_of(self, numbers: np.ndarray) -> np.ndarray:
        return self._ends.searchsorted(numbers, "right")

    def cuts(self, numbers: np.ndarray) -> Iterator[Any]:
        for first in range(0, len(numbers), _CUTS_AT_ONCE):
            some = numbers[first : first + _CUTS_AT_ONCE]
            yield from self.stores.read(self.sources_of(some), self.rows[some])

    def name(self, number: int) -> str:
        """The file, line and ID of a cut."""
        numbers = np.array([number])
        where = self.stores.where(self.sources_of(numbers)[0], self.rows[number])
        return f"{where}: cut {self.stores.read(self.sources_of(numbers), self.rows[numbers], False)[0].id!r}"

    def duplicates(self) -> np.ndarray | None:
        """For each cut, a key that it shares with those it must not be batched with. `None` if every ID is unique."""
        keys = np.sort(self.rows["key"])
        if (keys[1:] != keys[:-1]).all():
            return None
        # If many sources each number their cuts from 0, one copy of an ID per batch would leave batches nearly empty.
        # So for a very common ID, only cuts of the same duration count as duplicates.
        common = np.isin(self.rows["key"], keys[_MAX_COPIES:][keys[_MAX_COPIES:] == keys[:-_MAX_COPIES]])
        duplicates: np.ndarray = self.rows["key"] ^ (self.rows["duration"].view(np.uint64) * common)
        return duplicates

    def _load(self, source: CutSource, group_by: GroupBy) -> tuple[ListStore | ManifestStore, np.ndarray, list[str]]:
        """A source's store, its rows, and the labels that they number. A named source has just one label."""
        group_by = None if source.group is not None else group_by
        labels = LabelNumbers()
        if source.manifest is None:
            assert source.cuts is not None
            states = generators.save_all([])
            cuts = list(iter(source.cuts))  # `list` alone would ask for a length, which costs lhotse a pass.
            if source.mixes_in or generators.moved_since(states):
                self.drawn_once.append(source.title)
            cuts = [tags.attach(cut, source.entry, source.title) for cut in cuts] if source.entry else cuts
            if not cuts:
                raise ValueError(f"{source.title} {_EMPTY}")
            return ListStore(source.title, cuts), _tabulate(source.title, cuts, group_by, labels), list(labels)
        field = group_by if isinstance(group_by, str) and _is_in_manifest(group_by, source) else None
        load = functools.partial(index.load, self._cache_root, source.manifest, field)
        table, names, text, _, unsaved = load()
        if unsaved and not self._warned:
            self._warned = True
            warn_fallback("the index cannot be saved, so each start reads the manifests. Set `cache_dir`", unsaved)
        if not len(table):
            raise ValueError(f"{source.title} {_EMPTY}")
        for mark, reason in rows.LEFT_OUT.items():
            if (marked := table["rate"] == mark).any():
                table = table[~marked]
                self.left_out[reason] += int(marked.sum())
        store = ManifestStore(source, index.IndexedText(text, load), table, self._cache_root)
        if field == group_by:
            tag = source.entry and (
                source.entry.language if field == "language" else source.entry.tags.get(field or "")
            )
            return store, table, [name or rows.as_label(tag) for name in names]
        for first in range(0, len(table), _CUTS_AT_ONCE):  # A function's labels may change, so none are saved.
            some = table[first : first + _CUTS_AT_ONCE]
            some["label"] = [labels[rows.label_of(cut, group_by)] for cut in store.read(some, with_audio=False)]
        return store, table, list(labels)


def _tars_of(source: CutSource) -> list[str]:
    shar_files = {} if source.stream else source.shar_files or {}
    return [*source.tars, *(path for path in shar_files.values() if path.endswith(".tar"))]


def _is_in_manifest(field: str, source: CutSource) -> bool:
    renamed = field == "language" and source.entry is not None and source.entry.lang_field != "lang"
    return parsing.is_stored(field) and not renamed and (source.stream or field not in (source.shar_files or ()))


def _tabulate(title: str, cuts: list[Any], group_by: GroupBy, labels: LabelNumbers) -> np.ndarray:
    from lhotse.cut import Cut

    if wrong_types := [kind for kind in set(map(type, cuts)) if not issubclass(kind, Cut)]:
        raise TypeError(f"{title} holds a {wrong_types[0].__name__}, not a cut. Use `CutSet.from_manifests(...)`.")
    if fault := next(filter(None, map(rows.start_fault, cuts)), None):
        raise ValueError(f"{title}: {fault}")
    table = rows.tabulate(zip(*(rows.facts_of(cut, group_by) for cut in cuts), strict=True), labels)
    table["offset"] = np.arange(len(cuts))
    return table
