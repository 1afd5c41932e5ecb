"""The endless stream of training batches over an index. Any batch can be found without those before it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.datamodule.resume import TrainingPlan
from lightning_dataperf.speech.loading.dataset import Job
from lightning_dataperf.speech.options import MixOptions
from lightning_dataperf.speech.planning import balance, packing
from lightning_dataperf.speech.planning.groups import Groups, draw_counts, expand_ranges
from lightning_dataperf.util import arguments

_WINDOW_BATCHES, _MAX_WINDOW_CUTS = 128, 50_000
_MAX_STRATA, _MIN_STRATUM = 16, 32
_KEPT_WINDOWS = 4

_Window = tuple[np.ndarray, np.ndarray, list[packing.PackedBatch]]
"""The row number and the group of each of its cuts, and its batches."""


class IndexPlan(TrainingPlan):
    """Plans batches a window at a time. Each window has the same number of them, and every group's exact share."""

    def __init__(self, groups: Groups, options: MixOptions, seed: int) -> None:
        self.corpus, self.groups, self.names, self._limit = groups.corpus, groups, groups.names, options.limit
        self.wanted = groups.wanted_shares(options)
        self.shares = groups.reachable_shares(self.wanted)
        self.duplicates = self.corpus.duplicates()
        self._durations = self.corpus.rows["duration"]
        self.seed = seed
        self._calibrate()
        self._start_at(0, 0)

    def reseed(self, seed: int) -> None:
        if seed != self.seed:
            self.seed = seed
            self._start_at(0, 0)

    def job(self, place: int) -> Job:
        numbers, groups = self._batch(place)
        return Job(place, groups, self.corpus.sources_of(numbers), self.corpus.rows[numbers])

    def contents(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """The group and duration of each cut."""
        numbers, groups = self._batch(place)
        return groups, self._durations[numbers]

    def release(self, place: int) -> None:
        """Nothing to free, since a window can be planned again."""

    def digests(self) -> dict[str, str]:
        return {
            "the training data": self.groups.digest,
            "the mix": xxh3_64_hexdigest(self.shares.round(9).data),
            **self._limit.digests(),
        }

    def seek_hints(self, place: int) -> dict[str, Any]:
        window = place // self.window_batches
        return {"window": window, "drawn": self._drawn(window)}

    def seek(self, state: Mapping[str, Any], changed: bool) -> int:
        """If the data has changed, restart the saved window, so that no earlier window's order repeats."""
        window, drawn = (arguments.whole_number(f"the saved {key}", state.get(key, 0)) for key in ("window", "drawn"))
        self._start_at(window, drawn)
        return window * self.window_batches if changed else int(state["place"])

    def _start_at(self, window: int, drawn: int) -> None:
        self._first_window, self._drawn_before = window, [drawn]
        self._windows: dict[int, _Window] = {}

    def _calibrate(self) -> None:
        """Size the windows so that a whole number of them makes about one pass, which is then an exact epoch."""
        total, size = int(self.groups.sizes.sum()), self.groups.cuts_per_batch(self.shares)
        windows = math.ceil(total / min(_WINDOW_BATCHES * size, _MAX_WINDOW_CUTS))
        cuts = math.ceil(total / windows)
        trial = self._pack(0, 0, 0, cuts, packing.PADDING_AIM)[0][-1]
        self.padding = packing.padding(trial)
        needed = len(trial) * 1.01 if len(trial) >= 32 else len(trial)
        ranks = 8 if windows > 1 else 2 if needed >= 8 else 1  # So that the usual world sizes divide a window.
        if not self._limit.seconds_only and needed >= 4 * balance.RANKS:
            ranks = balance.RANKS
        self.window_batches = math.ceil(needed / ranks) * ranks
        self._window_cuts = max(int(cuts * self.window_batches / needed) if windows > 1 else cuts, self.window_batches)
        self.epoch_batches = windows * self.window_batches
        self.cuts_per_batch = self._window_cuts / self.window_batches

    def _batch(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        window, number = divmod(place, self.window_batches)
        numbers, groups, batches = self._windows.get(window) or self._plan(window)
        members = np.array(batches[number].members)
        return numbers[members], groups[members]

    def _drawn(self, window: int) -> int:
        """How many cuts come before a window."""
        if window < self._first_window:
            self._start_at(0, 0)
        while (last := self._first_window + len(self._drawn_before) - 1) < window:
            self._plan(last)
        return self._drawn_before[window - self._first_window]

    def _plan(self, window: int) -> _Window:
        drawn, cuts, wanted = self._drawn(window), self._window_cuts, self.window_batches
        while True:
            (numbers, groups, batches), within = self._pack(self.seed, window, drawn, cuts, packing.PADDING_LIMIT)
            if len(batches) <= wanted:
                break
            cuts = max(cuts * wanted // len(batches), wanted)
        if window == self._first_window + len(self._drawn_before) - 1:
            self._drawn_before.append(drawn + cuts)
        if len(self._windows) >= _KEPT_WINDOWS:
            del self._windows[next(iter(self._windows))]
        batches = packing.split(batches, self._durations[numbers], least=wanted)
        if not self._limit.seconds_only:
            batches = balance.by_cost(batches, within, self._limit)
        self._windows[window] = numbers, groups, batches
        return self._windows[window]

    def _pack(
        self, seed: int, window: int, drawn: int, cuts: int, most_padding: float
    ) -> tuple[_Window, packing.Spans]:
        phases = shuffle.uniform(shuffle.key_for(seed, "phases"), np.arange(len(self.shares)))
        groups, draws = expand_ranges(*(draw_counts(self.shares, phases, total) for total in (drawn, drawn + cuts)))
        passes, places = np.divmod(draws, self.groups.sizes[groups])
        numbers = self.groups.members[self.groups.starts[groups] + self._shuffled(seed, groups, passes, places)]
        durations = self._durations[numbers]
        within = packing.spans(groups, passes, durations, self._limit)
        duplicates = None if self.duplicates is None else self.duplicates[numbers]
        batches = packing.pack(durations, self._limit, shuffle.key_for(seed, window), within, duplicates)
        return (numbers, groups, packing.split(batches, durations, most_padding=most_padding)), within

    def _shuffled(self, seed: int, groups: np.ndarray, passes: np.ndarray, places: np.ndarray) -> np.ndarray:
        """A shuffle that is stratified by duration, so that any stretch of a pass has the group's mean length."""
        sizes = self.groups.sizes[groups]
        strata = np.clip(sizes // _MIN_STRATUM, 1, _MAX_STRATA)
        place, stratum = np.divmod(places, strata)
        least, larger = np.divmod(sizes, strata)
        keys = shuffle.mix(shuffle.mix(shuffle.key_for(seed, "order"), groups), passes * _MAX_STRATA + stratum)
        found: np.ndarray = shuffle.permute(keys, place, least + (stratum < larger))
        found += stratum * least + np.minimum(stratum, larger)
        return found
