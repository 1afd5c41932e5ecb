"""Planning a validation, test or prediction set."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_dataperf.speech.input import checks
from lightning_dataperf.speech.input.corpus import Corpus
from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.input.streams import StreamReader
from lightning_dataperf.speech.loading.dataset import Job
from lightning_dataperf.speech.planning import packing, stream_plan
from lightning_dataperf.speech.planning.mix import DrawnCut
from lightning_dataperf.util.log import count


class EvaluationPlan:
    """Batches that hold every cut once, sharded among the ranks."""

    def __init__(
        self, split: str, title: str, found: Sequence[CutSource], checker: checks.CutChecker, cache_root: Path
    ) -> None:
        self._split, self._title, self._checker, self._limit = split, title, checker, checker.options.limit
        self.names = list(dict.fromkeys(source.group or "" for source in found))
        found = [replace(source, group=source.group or "") for source in found]
        self._streams = [source for source in found if source.stream]
        self._batches: dict[int, list[np.ndarray]] = {}
        self.warnings: list[str] = []
        seekable = [source for source in found if not source.stream]
        self.corpus = Corpus(seekable, None, cache_root) if seekable else None
        self._kept = np.zeros(0, np.int64) if self.corpus is None else self._checked(self.corpus)
        size = len(self._kept)
        if listed := [source for source in self._streams if source.manifest is not None]:
            size += len(self._checked(Corpus(listed, None, cache_root)))
        self._size = size if len(listed) == len(self._streams) else None

    def length(self, rank: int, world_size: int) -> int | None:
        if self._size is not None and self._size < world_size:
            raise ValueError(
                f"`{self._title}` has {count(self._size, 'cut')} for {count(world_size, 'rank')}, and a rank with "
                "none would hang the others. Add cuts, or use fewer devices."
            )
        return None if self._streams else len(self._planned(world_size)[rank::world_size])

    def jobs(self, rank: int, world_size: int) -> Iterator[Job]:
        if self._streams:
            jobs = stream_plan.for_evaluation(self._labelled(), self._limit, rank, world_size)
        else:
            jobs = (self._job(*each) for each in list(enumerate(self._planned(world_size)))[rank::world_size])
        return (job._replace(seed=(self._split,)) for job in jobs)

    def _checked(self, corpus: Corpus) -> np.ndarray:
        durations = corpus.rows["duration"]
        kept = self._checker.options.evaluates(durations)
        if not kept.all():
            self.warnings.append(
                f"`{self._title}` loses {count(int((~kept).sum()), 'cut')} longer than both `max_duration` "
                f"and `max_cut_duration`. The first is {corpus.name(int(kept.argmin()))}."
            )
        self._checker.check(durations, corpus.rows["rate"], kept, corpus.name)
        # Sorted by hashed ID, since each rank may have shuffled its CutSet differently.
        numbers = np.flatnonzero(kept)
        return numbers[np.argsort(corpus.rows["key"][numbers], kind="stable")]

    def _planned(self, world_size: int) -> list[np.ndarray]:
        if world_size not in self._batches:
            assert self.corpus is not None
            durations, duplicates = self.corpus.rows["duration"][self._kept], self.corpus.duplicates()
            duplicates = None if duplicates is None else duplicates[self._kept]
            batches = packing.for_evaluation(durations, self._limit, duplicates, world_size)
            self._batches[world_size] = [self._kept[batch.members] for batch in batches]
        return self._batches[world_size]

    def _job(self, place: int, numbers: np.ndarray) -> Job:
        assert self.corpus is not None
        rows = self.corpus.rows[numbers]
        return Job(place, rows["label"], self.corpus.sources_of(numbers), rows)

    def _labelled(self) -> Iterator[DrawnCut]:
        groups = {name: number for number, name in enumerate(self.names)}
        if (corpus := self.corpus) is not None:
            labels = (groups[corpus.labels[label]] for label in corpus.rows["label"][self._kept])
            yield from map(DrawnCut, corpus.cuts(self._kept), labels)
        reader = StreamReader(self._checker, {})
        for source in self._streams:
            for cut in reader.all_of(source):
                yield DrawnCut(cut, groups[source.group or ""])
