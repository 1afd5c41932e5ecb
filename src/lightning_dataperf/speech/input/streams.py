"""Reading sources that cannot seek."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lightning_dataperf.speech.input import checks, rows, tags
from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.input.shar import ADVICE
from lightning_dataperf.speech.planning.groups import ONE_GROUP

MAX_OPEN = 64
MAX_MISSES = 200_000
_CUTS_AT_ONCE = 32


class StreamReader:
    """Filters and checks cuts as they are read, and keeps at most `MAX_OPEN` streams open."""

    def __init__(self, checker: checks.CutChecker, weights: Mapping[str, float]) -> None:
        self._checker, self._weights = checker, weights
        self._unlabelled = ONE_GROUP if list(weights) == [ONE_GROUP] else rows.NO_LABEL
        self._open: dict[object, Iterator[Any]] = {}

    def cuts_of(self, group: str, source: CutSource) -> Iterator[Any]:
        """The source's cuts that are in this group and pass the filters."""
        options, misses = self._checker.options, 0
        for cuts in self._chunks(source):
            kept = options.keeps(np.array([cut.duration for cut in cuts]))
            if source.group is None:
                labels = np.array([rows.label_of(cut, options.group_by) or self._unlabelled for cut in cuts], object)
                self._checker.labelled(kept & (labels == rows.NO_LABEL), _namer(source, cuts))
                checks.all_weighted(self._weights, sorted(set(labels[kept])))
                kept &= labels == group
            self._check(source, cuts, kept)
            yield from itertools.compress(cuts, kept)
            misses = 0 if kept.any() else misses + len(cuts)
            if misses >= MAX_MISSES:
                raise ValueError(
                    f"{source.title} has given {MAX_MISSES:,} cuts in a row with none for the group {group!r}, which "
                    "may be empty. Check its name and the filters, or give it a source of its own."
                )

    def all_of(self, source: CutSource) -> Iterator[Any]:
        """Every cut, for evaluation, but those of a Shar shard that set-up said are dropped."""
        for cuts in self._chunks(source):
            kept = self._checker.options.evaluates(np.array([cut.duration for cut in cuts])) | (source.manifest is None)
            self._check(source, cuts, kept)
            yield from itertools.compress(cuts, kept)

    def _check(self, source: CutSource, cuts: list[Any], kept: np.ndarray) -> None:
        if fault := next(filter(None, map(rows.start_fault, cuts)), None):
            raise ValueError(f"{source.title}: {fault}")
        durations, rates = np.array([cut.duration for cut in cuts], float), np.array(list(map(rows.rate_of, cuts)))
        self._checker.check(durations, rates, kept, _namer(source, cuts))

    def _chunks(self, source: CutSource) -> Iterator[list[Any]]:
        """A stream that was closed to make room for others is opened again, and skips what was read."""
        assert source.cuts is not None
        token, done = object(), 0
        while True:
            cuts = self._open.pop(token, None) or itertools.islice(source.cuts, done, None)
            try:
                chunk = list(itertools.islice(cuts, _CUTS_AT_ONCE))
            except Exception as error:
                if source.manifest is None:  # It may be the user's own code.
                    raise
                fault = f"A file of the Shar shard {source.title} cannot be read ({error})."
                raise ValueError(f"{fault} {ADVICE}") from error
            done += len(chunk)
            if len(chunk) == _CUTS_AT_ONCE:
                self._open[token] = cuts
                if len(self._open) > MAX_OPEN:
                    del self._open[next(iter(self._open))]
            del cuts
            # lhotse stops silently at the end of a shard's shortest file.
            if len(chunk) < _CUTS_AT_ONCE and source.manifest is not None and done < _lines(source.manifest):
                raise ValueError(f"The Shar shard {source.title} has data for only {done} cuts. {ADVICE}")
            if chunk:
                yield [tags.attach(cut, source.entry, source.title) for cut in chunk]
            if len(chunk) < _CUTS_AT_ONCE:
                return


def _lines(manifest: str) -> int:
    from lhotse.serialization import open_best

    with open_best(manifest, "rb") as file:
        return sum(1 for _ in file)


def _namer(source: CutSource, cuts: list[Any]) -> checks.Name:
    return lambda number: f"{source.title}: cut {cuts[number].id!r}"
