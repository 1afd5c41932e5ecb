"""Clips that are placed by time: at a frame rate, from any start, or spread over a whole row."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.video.planning.clips import EXACT, Clip, ClipRules, Clips

_EXACT_S = 1e-9


class TimedRows(Protocol):
    """The frames of each row, and when they are shown."""

    starts: np.ndarray
    ends: np.ndarray

    def rates(self) -> np.ndarray:
        """Frames a second in each row's video, or 0 where that varies."""

    def times_s(self, row: int) -> np.ndarray:
        """When each frame of the row's video is shown, and then when the last one ends."""


class SampledClips(Clips):
    """The clips of one epoch with `fps`, or with a `sampling` other than "grid".

    A steady frame rate is used as it is, since Matroska rounds timestamps to milliseconds. Other rows go by theirs.
    """

    def __init__(self, rows: TimedRows, rules: ClipRules, training: bool) -> None:
        self._rows, self._rates = rows, rows.rates()
        super().__init__(rows.starts, rows.ends, rules, training)

    def _count(self) -> tuple[np.ndarray, np.ndarray]:
        rules, frames = self.rules, self._ends - self._starts
        if rules.sampling == "uniform":
            held = taken = np.minimum(frames, 1)
        elif rules.fps is None:
            held, taken = frames - rules.span + 1, rules.counts(frames)
        else:
            held, taken = self._count_at_fps(frames, rules.fps)
        # A random clip is padded only if its row is too short for it.
        held = np.maximum(held, taken > 0) if rules.sampling == "random" else taken
        return held, taken if rules.per_row is None else rules.per_row * (taken > 0)

    def _count_at_fps(self, frames: np.ndarray, fps: float) -> tuple[np.ndarray, np.ndarray]:
        """For each row, how many frames a whole clip could start at, and how many clips its grid has."""
        rules = self.rules
        whole = frames - np.floor((rules.length - 1) * self._rates / fps + EXACT).astype(np.int64)
        starts = np.maximum(whole, 0) if rules.pad_mode == "none" else frames
        on_grid = np.ceil((starts - 2 * EXACT) / self._steps(self._rates)).astype(np.int64)
        for row in np.flatnonzero(self._rates == 0).tolist():
            whole[row], on_grid[row] = self._whole_starts(row), len(self._varying_grid(row))
        return whole, on_grid

    def _steps(self, rates: np.ndarray) -> np.ndarray:
        """Frames from one clip on the grid to the next, which need not be a whole number."""
        if self.rules.step is not None:
            return np.full_like(rates, self.rules.step)
        steps: np.ndarray = np.maximum(self.rules.length * rates / self.rules.fps, 1)
        return steps

    def _times_s(self, row: int) -> np.ndarray:
        return self._rows.times_s(row)[self._starts[row] : self._ends[row] + 1]

    def _whole_starts(self, row: int) -> int:
        assert self.rules.fps is not None
        times = self._times_s(row)
        return int((times[:-1] + (self.rules.length - 1) / self.rules.fps + _EXACT_S).searchsorted(times[-1]))

    def _varying_grid(self, row: int) -> np.ndarray:
        """Where clips start, in frames from the row's start."""
        rules, times = self.rules, self._times_s(row)
        assert rules.fps is not None
        starts = self._whole_starts(row) if rules.pad_mode == "none" else len(times) - 1
        if rules.step is not None:
            return np.arange(0, starts, rules.step)
        # How many clips are due before each frame is shown. One starts at each frame during which that number grows.
        due = np.ceil((times[: starts + 1] - times[0] - _EXACT_S) * rules.fps / rules.length)
        return np.flatnonzero(np.diff(np.maximum(due, 0)))

    def _clips(self, rows: np.ndarray, views: np.ndarray, key: int) -> list[Clip]:
        if self.rules.sampling == "uniform":
            chosen = views
        elif self.rules.sampling == "grid":
            chosen = self._chosen(rows, views, key)
        elif self._training:
            chosen = self._at_random(rows, views, key)
        else:  # From the first possible start to the last. A single view is in the middle.
            last, gaps = self._held[rows] - 1, self._taken[rows] - 1
            chosen = np.where(gaps > 0, views * last // np.maximum(gaps, 1), last // 2)
        each = zip(rows.tolist(), views.tolist(), chosen.tolist(), strict=True)
        return [Clip(row, view, self._frames(row, number, key)) for row, view, number in each]

    def _frames(self, row: int, number: int, key: int) -> list[int]:
        rules, start, end = self.rules, int(self._starts[row]), int(self._ends[row])
        if rules.sampling == "uniform":
            return [start + frame for frame in self._spread(row, number, key)]
        if rules.fps is None:
            return rules.frames(start + number, end)
        if rules.sampling == "grid" and self._rates[row]:
            number = math.floor(number * self._steps(self._rates[row : row + 1])[0] + EXACT)
        elif rules.sampling == "grid":
            number = int(self._varying_grid(row)[number])
        shown = self._on_screen(row, number, np.arange(rules.length) / rules.fps)
        return rules.padded([start + frame for frame in shown if start + frame < end])

    def _spread(self, row: int, view: int, key: int) -> list[int]:
        """One frame from each equal part of the row's time, counted from the row's start."""
        length, frames, rate = self.rules.length, self._ends[row] - self._starts[row], self._rates[row]
        part_s = (frames / rate if rate else np.ptp(self._times_s(row))) / length
        if not self._training:
            return self._on_screen(row, 0, (np.arange(length) + (view + 0.5) / self._taken[row]) * part_s)
        edges = np.array([*self._on_screen(row, 0, np.arange(length) * part_s), frames])
        draws = shuffle.uniform(shuffle.key_for(key, row, view), np.arange(length))
        return [int(frame) for frame in edges[:-1] + draws * np.diff(edges)]

    def _on_screen(self, row: int, first: int, after_s: np.ndarray) -> list[int]:
        """The frames that are shown so long after frame `first`. All count from the row's start."""
        found: Sequence[int] | np.ndarray
        if rate := self._rates[row]:
            found = first + np.floor(after_s * rate + EXACT)
        else:
            times = self._times_s(row)
            found = times.searchsorted(times[first] + after_s + _EXACT_S, "right") - 1
        return list(map(int, found))
