"""Batches from sources that cannot seek."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.speech.input import rows
from lightning_dataperf.speech.loading.dataset import Job
from lightning_dataperf.speech.options import MixOptions
from lightning_dataperf.speech.planning import packing
from lightning_dataperf.speech.planning.mix import StreamMix

_T = TypeVar("_T")
_WINDOW_BATCHES = 32  # A window's audio is in memory.


class StreamPlan:
    """Plans training batches as a stream is read. Every rank reads all of it, and going back replays it."""

    def __init__(self, mix: StreamMix, options: MixOptions, seed: int) -> None:
        self._mix, self._options, self.names, self.shares = mix, options, mix.names, mix.shares
        self.reseed(seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamPlan, (self._mix, self._options, self.seed)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self._jobs: Iterator[Job] | None = None
        self._held: deque[Job] = deque()
        self._first, self._needed_from = 0, 0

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

    @property
    def digests(self) -> dict[str, str]:
        options = self._options
        data = (self.names, self._mix.digests, options.min_cut_duration, options.max_cut_duration)
        return {
            "the training data": f"{shuffle.key_for(*data):x}",
            "the mix": f"{shuffle.key_for(self.shares.round(9).tolist()):x}",
            "`max_duration`": repr(options.max_duration),
        }

    def seek_hints(self, place: int) -> dict[str, Any]:
        return {}

    def seek(self, state: Mapping[str, Any], changed: bool) -> int:
        return 0 if changed else int(state["place"])

    def _planned(self) -> Iterator[Job]:
        cap, places = self._options.max_duration, itertools.count()
        timed = ((draw.cut.duration, draw) for draw in self._mix.draws(self.seed))
        for number, draws in enumerate(_windows(timed, cap)):
            draws.sort(key=lambda draw: draw.group)
            cuts, groups = [draw.cut for draw in draws], np.array([draw.group for draw in draws])
            durations, duplicates = _measure(cuts)
            within = packing.spans(groups, np.array([draw.pass_number for draw in draws]), durations.sum() / cap)
            batches = packing.pack(durations, cap, shuffle.key_for(self.seed, number), within, duplicates)
            for batch in packing.split(batches, durations, most_padding=packing.PADDING_LIMIT):
                yield Job(next(places), groups[batch.members], cuts=[cuts[member] for member in batch.members])


def for_evaluation(labelled: Iterable[tuple[Any, int]], cap: float, rank: int, world_size: int) -> Iterator[Job]:
    """This rank's batches of a finite stream of cuts and their groups."""
    places = itertools.count()
    for window in _windows(((cut.duration, (cut, group)) for cut, group in labelled), cap):
        cuts, groups = zip(*window, strict=True)
        durations, duplicates = _measure(cuts)
        for batch in packing.for_evaluation(durations, cap, duplicates, world_size):
            if (place := next(places)) % world_size == rank:
                yield Job(place, np.array(groups)[batch.members], cuts=[cuts[member] for member in batch.members])


def _windows(timed: Iterable[tuple[float, _T]], cap: float) -> Iterator[list[_T]]:
    window, seconds = [], 0.0
    for duration, item in timed:
        window.append(item)
        seconds += duration
        if seconds >= _WINDOW_BATCHES * cap:
            yield window
            window, seconds = [], 0.0
    if window:
        yield window


def _measure(cuts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    durations = np.array([cut.duration for cut in cuts], float)
    return durations, np.array([rows.key_of(str(cut.id)) for cut in cuts], np.uint64)
