"""Clip arithmetic, by the rules of `fn.readers.video`. A clip is computed from its number, and never stored."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.datamodule import shuffle

PAD_MODES: dict[str, Any] = {
    "none": None,
    "constant": "constant",
    "edge": "edge",
    "repeat": "edge",
    "reflect_1001": "symmetric",
    "symmetric": "symmetric",
    "reflect_101": "reflect",
    "reflect": "reflect",
}
BLANK = -1
EXACT = 1e-6  # Of a frame. 0.1 s at 30 frames a second is frame 3, whatever floats make of it.


class Clip(NamedTuple):
    """The frame numbers of one clip, its row, and which of that row's clips it is."""

    row: int
    view: int
    frames: list[int]


@dataclass(frozen=True)
class ClipRules:
    """The validated arguments that say how rows are cut into clips, and whether training shuffles them."""

    length: int
    step: int | None
    """`None` only with `fps`: each clip then starts where the last one ends."""
    stride: int = 1
    pad_mode: str = "none"
    per_row: int | None = None
    in_frames: bool = False
    include_preceding: bool = False
    shuffled: bool = True
    sampling: str = "grid"
    fps: float | None = None

    @property
    def sampled(self) -> bool:
        """Whether these go beyond the rules of DALI's reader."""
        return self.sampling != "grid" or self.fps is not None

    @property
    def span(self) -> int:
        return (self.length - 1) * self.stride + 1

    def counts(self, frames: np.ndarray) -> np.ndarray:
        """How many clips rows of so many frames hold."""
        assert self.step is not None
        found: np.ndarray = np.maximum((frames - (self.span if self.pad_mode == "none" else 1)) // self.step + 1, 0)
        return found

    def frames(self, first: int, end: int) -> list[int]:
        """A clip's frame numbers."""
        return self.padded(list(range(first, min(first + self.span, end), self.stride)))

    def padded(self, real: list[int]) -> list[int]:
        """Padding never reaches outside the row."""
        missing = self.length - len(real)
        if not missing or self.pad_mode == "constant":
            return real + [BLANK] * missing
        return [int(frame) for frame in np.pad(real, (0, missing), PAD_MODES[self.pad_mode])]

    def rounded(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Places in frames, as whole numbers. An end is exclusive."""
        starts, ends = np.clip(starts, -(2.0**60), 2.0**60), np.clip(ends, -(2.0**60), 2.0**60)
        if self.include_preceding and not self.in_frames:
            return np.floor(starts + EXACT).astype(np.int64), np.ceil(ends - EXACT).astype(np.int64)
        return np.ceil(starts - EXACT).astype(np.int64), np.floor(ends + EXACT).astype(np.int64)


def at_constant_rate(ranges: np.ndarray, frames: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Starts and ends as places in frames. Negative ones, and an end of 0, count from the end."""
    places: np.ndarray = ranges * rates[:, None] + frames[:, None] * _from_end(ranges)
    return places


def at_times(ranges: np.ndarray, times_s: np.ndarray) -> np.ndarray:
    """The same for one video whose rate varies. `times_s` has each frame's start from 0, and then the video's end."""
    seconds, frames = ranges + times_s[-1] * _from_end(ranges), len(times_s) - 1
    outside = (seconds - np.clip(seconds, 0, times_s[-1])) * frames / times_s[-1]
    places: np.ndarray = np.interp(seconds, times_s, np.arange(frames + 1)) + outside
    return places


def _from_end(ranges: np.ndarray) -> np.ndarray:
    return np.stack([ranges[:, 0] < 0, ranges[:, 1] <= 0], axis=1)


class Clips:
    """The clips of one epoch, numbered row after row."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray, rules: ClipRules, training: bool) -> None:
        self._starts, self._ends, self.rules, self._training = starts, ends, rules, training
        self._held, self._taken = self._count()
        self._before = np.cumsum(self._taken) - self._taken
        self.total = int(self._taken.sum())
        self.empty_rows = np.flatnonzero(self._held == 0)

    def at(self, places: Sequence[int], key: int = 0, shuffled: bool = False) -> list[Clip]:
        """The clips at these places in the epoch that has this key."""
        numbers = shuffle.permute(key, places, self.total) if shuffled else np.array(places)
        rows = self._before.searchsorted(numbers, "right") - 1
        return self._clips(rows, numbers - self._before[rows], key)

    def _count(self) -> tuple[np.ndarray, np.ndarray]:
        """How many clips each row has to choose from, and how many an epoch takes."""
        held, per_row = self.rules.counts(self._ends - self._starts), self.rules.per_row
        if per_row is None:
            return held, held
        return held, per_row * (held > 0) if self._training else np.minimum(held, per_row)

    def _clips(self, rows: np.ndarray, views: np.ndarray, key: int) -> list[Clip]:
        firsts = self._starts[rows] + self._chosen(rows, views, key) * self.rules.step
        each = zip(rows.tolist(), views.tolist(), firsts.tolist(), self._ends[rows].tolist(), strict=True)
        return [Clip(row, view, self.rules.frames(first, end)) for row, view, first, end in each]

    def _chosen(self, rows: np.ndarray, views: np.ndarray, key: int) -> np.ndarray:
        """Which clip on its row's grid each view is."""
        if self.rules.per_row is None:
            return views
        if self._training:
            return self._at_random(rows, views, key)
        evenly: np.ndarray = (2 * views + 1) * self._held[rows] // (2 * self._taken[rows])
        return evenly

    def _at_random(self, rows: np.ndarray, views: np.ndarray, key: int) -> np.ndarray:
        """No clip comes twice until its row has no other."""
        return shuffle.permute(shuffle.mix(key, rows), views % self._held[rows], self._held[rows])


def step_ranges(done: int, total: int, batch_size: int, world_size: int) -> Iterator[range]:
    """The clips of each training step from clip `done` on, until too few are left for every rank to have one."""
    while (left := total - done) >= world_size:
        taken = min(left, batch_size * world_size)
        if 0 < left - taken < world_size <= left - world_size:
            taken = left - world_size  # The last step then has a clip for each rank.
        yield range(done, done + taken)
        done += taken


def training_steps(total: int, batch_size: int, world_size: int) -> tuple[int, int]:
    """An epoch's steps, and the clips that are left over. Only the last two steps can be short."""
    full = max(math.ceil(total / (batch_size * world_size)) - 2, 0)
    done = full * batch_size * world_size
    last = list(step_ranges(done, total, batch_size, world_size))
    return full + len(last), total - done - sum(map(len, last))


def shard(places: range, rank: int, world_size: int) -> range:
    return places[len(places) * rank // world_size : len(places) * (rank + 1) // world_size]
