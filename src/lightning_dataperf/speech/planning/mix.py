"""Mixing sources that cannot seek, with lhotse's `mux` over an endless stream for each group."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.speech.input import checks
from lightning_dataperf.speech.input.corpus import Corpus
from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.input.streams import StreamReader
from lightning_dataperf.speech.options import MixOptions
from lightning_dataperf.speech.planning.groups import ONE_GROUP, Groups, normalised

_SHUFFLED_CUTS, _MIN_SHUFFLED = 2000, 8  # The groups share one shuffle buffer's worth of cuts in memory.
_PLACES_AT_ONCE = 64


class DrawnCut(NamedTuple):
    """A cut from the mix, with its group and the number of that group's pass."""

    cut: Any
    group: int
    pass_number: int = 0


class StreamMix:
    """An endless weighted mix of groups, each of which is reshuffled in every pass."""

    def __init__(self, found: Sequence[CutSource], checker: checks.CutChecker, cache_root: Path) -> None:
        options, self._checker = checker.options, checker
        seekable, streams = ([source for source in found if source.stream == stream] for stream in (False, True))
        self._weights = _weights_for_streams(found, options, cache_root) if streams else {}
        self.corpus = Corpus(seekable, options.group_by, cache_root) if seekable else None
        self._members: dict[str, np.ndarray] = {}
        self.digests: list[object] = []
        """Hashes of the indexed cuts, and the first ID of each group that streams."""
        if self.corpus is not None:
            indexed = self._gather(self.corpus, whole=not streams)
            self._members = indexed.by_name()
            self._weights = self._weights or dict(zip(indexed.names, indexed.wanted_shares(options), strict=True))
        self.names = sorted(name for name, weight in self._weights.items() if weight)
        self.shares = normalised(np.array([self._weights[name] for name in self.names]))
        self._streams = self._streams_by_group(streams, cache_root, whole=not seekable)
        for name in self._streams:  # An empty or unreadable one is found now.
            self.digests.append(next(self._cuts_of(name, StreamReader(checker, self._weights), random.Random(0))).id)

    def draws(self, seed: int) -> Iterator[DrawnCut]:
        from lhotse import CutSet

        reader = StreamReader(self._checker, self._weights)
        cycles = [CutSet(self._passes(group, reader, seed)) for group in range(len(self.names))]
        yield from (CutSet.mux(*cycles, weights=self.shares.tolist(), seed=seed) if len(cycles) > 1 else cycles[0])

    def _passes(self, group: int, reader: StreamReader, seed: int) -> Iterator[DrawnCut]:
        name, held = self.names[group], max(int(_SHUFFLED_CUTS * self.shares[group]), _MIN_SHUFFLED)
        for number in itertools.count():
            order = random.Random(shuffle.key_for(seed, group, number))
            cuts = self._cuts_of(name, reader, order)
            for cut in _shuffled(cuts, held, order) if name in self._streams else cuts:
                yield DrawnCut(cut, group, number)

    def _gather(self, corpus: Corpus, whole: bool) -> Groups:
        found = Groups(corpus, self._checker, whole)
        self.digests.append(found.digest)
        if not whole:
            checks.all_weighted(self._weights, found.by_name())
        return found

    def _streams_by_group(self, streams: list[CutSource], cache_root: Path, whole: bool) -> dict[str, list[CutSource]]:
        """Shar shards on this machine list their cuts, so we check those now, and a group reads only its own."""
        group_by, found = self._checker.options.group_by, {name: list[CutSource]() for name in self.names}
        listed = []
        for source in streams:
            if source.manifest is not None and (source.group is not None or group_by in ("language", "speaker", None)):
                listed.append(source)
            else:
                for name in self.names if source.group is None else found.keys() & {source.group}:
                    found[name].append(source)
        if listed:
            corpus = Corpus(listed, group_by, cache_root)
            for name, members in self._gather(corpus, whole and len(listed) == len(streams)).by_name().items():
                found[name] += [listed[number] for number in np.unique(corpus.sources_of(members))]
        return {name: own for name, own in found.items() if own or name not in self._members}

    def _cuts_of(self, name: str, reader: StreamReader, order: random.Random) -> Iterator[Any]:
        parts = [reader.cuts_of(name, source) for source in self._streams.get(name, ())]
        if name in self._members:
            parts.append(self._indexed(self._members[name], order.getrandbits(64)))
        order.shuffle(parts)
        empty = True
        for cut in itertools.chain.from_iterable(parts):
            empty = False
            yield cut
        if empty:
            raise ValueError(
                f"The group {name!r} is empty: no source gives a cut of it that passes the filters. "
                "Check its name and the filters, or leave it out."
            )

    def _indexed(self, members: np.ndarray, key: int) -> Iterator[Any]:
        assert self.corpus is not None
        for first in range(0, len(members), _PLACES_AT_ONCE):
            places = np.arange(first, min(first + _PLACES_AT_ONCE, len(members)))
            yield from self.corpus.cuts(members[shuffle.permute(key, places, len(members))])


def _shuffled(cuts: Iterator[Any], held: int, order: random.Random) -> Iterator[Any]:
    """Unlike lhotse's buffer, this also shuffles a group that fits into it."""
    buffer = list(itertools.islice(cuts, held))
    for cut in cuts:
        place = order.randrange(held)
        yield buffer[place]
        buffer[place] = cut
    order.shuffle(buffer)
    yield from buffer


def _weights_for_streams(found: Sequence[CutSource], options: MixOptions, cache_root: Path) -> dict[str, float]:
    named = sorted({source.group for source in found if source.group is not None})
    stream = next(source for source in found if source.stream)
    title = stream.title + ("" if stream.shar_files is None else ", which is indexed only without `batches_per_epoch`,")
    if options.by_duration:
        raise ValueError(f'{title} is a stream, whose cuts\' lengths are not known ahead. Use `weight_by="cuts"`.')
    if options.weights is not None:
        if named:
            checks.weights_match(options.weights, named)
        return dict(options.weights)
    if len(named) == 1 or (not named and options.group_by is None):
        return {named[0] if named else ONE_GROUP: 1.0}
    if not named and options.group_by == "language" and all(source.manifest for source in found):
        labels = Corpus(found, options.group_by, cache_root).labels
        if len(labels) == 1:
            return {labels[0] or ONE_GROUP: 1.0}
    raise ValueError(
        f"{title} is a stream, whose size is not known ahead. Pass `weights`, as in {{'en': 2, 'de': 1}}, or "
        "`group_by=None` for one group."
    )
