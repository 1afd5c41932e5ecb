"""Joining the indexes of a split's sources."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dataperf.process import host
from lightning_dataperf.speech.input import index, parsing, rows
from lightning_dataperf.speech.input.rows import LabelNumbers
from lightning_dataperf.speech.input.sources import CutSource
from lightning_dataperf.speech.input.stores import ListStore, ManifestStore, Stores
from lightning_dataperf.speech.options import GroupBy
from lightning_dataperf.util.log import warn_fallback

_CUTS_AT_ONCE = 256
_MAX_COPIES = 16


class Corpus:
    """The seekable sources of one split, as one table with a row for each cut."""

    def __init__(self, sources: Sequence[CutSource], group_by: GroupBy, cache_root: Path) -> None:
        self._cache_root, self._warned = cache_root, False
        # Each rank starts at its own share of the manifests, and finds the rest indexed by the others.
        ranks = host.local_rank_count()
        first = len(sources) * (host.local_rank() % ranks) // ranks
        loaded = {at: self._load(sources[at], group_by) for at in (*range(first, len(sources)), *range(first))}
        stores, tables, labels_of = zip(*(loaded[at] for at in range(len(sources))), strict=True)
        labels = LabelNumbers()
        for source, table, names in zip(sources, tables, labels_of, strict=True):
            if not len(table):
                raise ValueError(f"{source.title} is empty: it gives no cuts. Fill it, or leave it out.")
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
        return f"{where}: cut {next(self.cuts(numbers)).id!r}"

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
            cuts = list(iter(source.cuts))  # `list` alone would ask for a length, which costs lhotse a pass.
            return ListStore(source.title, cuts), _tabulate(source.title, cuts, group_by, labels), list(labels)
        field = group_by if isinstance(group_by, str) and parsing.is_stored(group_by) else None
        found = index.load(self._cache_root, source.manifest, field)
        if found.unsaved and not self._warned:
            self._warned = True
            consequence = "the index cannot be saved, so each start reads the manifests. Set `cache_dir`"
            warn_fallback(consequence, found.unsaved)
        store = ManifestStore(source.manifest, field, self._cache_root, found.text)
        if field == group_by:
            return store, found.rows, found.labels
        for first in range(0, len(found.rows), _CUTS_AT_ONCE):  # A function's labels may change, so none are saved.
            some = found.rows[first : first + _CUTS_AT_ONCE]
            some["label"] = [labels[rows.label_of(cut, group_by)] for cut in store.read(some)]
        return store, found.rows, list(labels)


def _tabulate(title: str, cuts: list[Any], group_by: GroupBy, labels: LabelNumbers) -> np.ndarray:
    from lhotse.cut import Cut

    if wrong_types := [kind for kind in set(map(type, cuts)) if not issubclass(kind, Cut)]:
        raise TypeError(f"{title} holds a {wrong_types[0].__name__}, not a cut. Use `CutSet.from_manifests(...)`.")
    table = rows.tabulate(zip(*(rows.facts_of(cut, group_by) for cut in cuts), strict=True), labels)
    table["offset"] = np.arange(len(cuts))
    return table
