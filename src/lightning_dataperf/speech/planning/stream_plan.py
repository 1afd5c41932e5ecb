"""Batches from sources that cannot seek."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.datamodule.resume import TrainingPlan
from lightning_dataperf.speech.batch_limit import BatchLimit
from lightning_dataperf.speech.input import rows
from lightning_dataperf.speech.loading.dataset import Job
from lightning_dataperf.speech.options import MixOptions
from lightning_dataperf.speech.planning import packing
from lightning_dataperf.speech.planning.mix import DrawnCut, StreamMix

_WINDOW_BATCHES = 32  # A window's audio is in memory.


class StreamPlan(TrainingPlan):
    """Plans training batches as a stream is read. Every rank reads all of it, and going back replays it."""

    def __init__(self, mix: StreamMix, options: MixOptions, seed: int) -> None:
        self.mix, self._options, self.names, self.shares = mix, options, mix.names, mix.shares
        self.seed = seed
        self._jobs: Iterator[Job] | None = None
        self._held: deque[Job] = deque()
        self._first, self._needed_from = 0, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamPlan, (self.mix, self._options, self.seed)

    def reseed(self, seed: int) -> None:
        if seed != self.seed:
            self.seed, self._jobs = seed, None

    def job(self, place: int) -> Job:
        if self._jobs is None or place < self._first:
            self._jobs, self._held, self._first = self._planned(), deque(), 0
            self._needed_from = min(self._needed_from, place)
        while place >= self._first + len(self._held):
            try:
                self._held.append(next(self._jobs))
            except BaseException:
                self._jobs = None
                raise
            self.release(min(self._needed_from, place))
        return self._held[place - self._first]

    def contents(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        job = self.job(place)
        return job.groups, np.array([cut.duration for cut in job.cuts or ()])

    def release(self, place: int) -> None:
        """Free the batches before `place`. Prefetched ones stay, since the next epoch begins with them."""
        self._needed_from = place
        while self._held and self._first < place:
            self._held.popleft()
            self._first += 1

    def digests(self) -> dict[str, str]:
        options = self._options
        data = (self.names, self.mix.digests, options.min_cut_duration, options.max_cut_duration)
        return {
            "the training data": f"{shuffle.key_for(*data):x}",
            "the mix": f"{shuffle.key_for(self.shares.round(9).tolist()):x}",
            **options.limit.digests(),
        }

    def _planned(self) -> Iterator[Job]:
        limit, places = self._options.limit, itertools.count()
        for number, draws in enumerate(_windows(self.mix.draws(self.seed), limit)):
            draws.sort(key=lambda draw: draw.group)
            groups, durations, duplicates = _columns(draws)
            within = packing.spans(groups, np.array([draw.pass_number for draw in draws]), durations, limit)
            batches = packing.pack(durations, limit, shuffle.key_for(self.seed, number), within, duplicates)
            for batch in packing.split(batches, durations, most_padding=packing.PADDING_LIMIT):
                yield Job(next(places), groups[batch.members], cuts=[draws[member].cut for member in batch.members])


def for_evaluation(stream: Iterable[DrawnCut], limit: BatchLimit, rank: int, world_size: int) -> Iterator[Job]:
    """This rank's batches of a finite stream."""
    places = itertools.count()
    for draws in _windows(stream, limit):
        groups, durations, duplicates = _columns(draws)
        for batch in packing.for_evaluation(durations, limit, duplicates, world_size):
            if (place := next(places)) % world_size == rank:
                yield Job(place, groups[batch.members], cuts=[draws[member].cut for member in batch.members])


def _windows(stream: Iterable[DrawnCut], limit: BatchLimit) -> Iterator[list[DrawnCut]]:
    window, seconds = [], 0.0
    for draw in stream:
        window.append(draw)
        seconds += limit.space(draw.cut.duration)
        if seconds >= _WINDOW_BATCHES * limit.max_duration:
            yield window
            window, seconds = [], 0.0
    if window:
        yield window


def _columns(draws: list[DrawnCut]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cut's group, duration and hashed ID."""
    keys = np.array([rows.key_of(str(draw.cut.id)) for draw in draws], np.uint64)
    return np.array([draw.group for draw in draws]), np.array([draw.cut.duration for draw in draws], float), keys
