"""Clip arithmetic, by the rules of `fn.readers.video`. A clip is computed from its number, and never stored."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
_EXACT = 1e-6  # Of a frame. 0.1 s at 30 frames a second is frame 3, whatever floats make of it.

Clip = tuple[int, int]
"""Its row and first frame."""


@dataclass(frozen=True)
class ClipRules:
    """The validated arguments that say how rows are cut into clips, and whether training shuffles them."""

    length: int
    step: int
    stride: int = 1
    pad_mode: str = "none"
    per_row: int | None = None
    in_frames: bool = False
    include_preceding: bool = False
    shuffled: bool = True

    @property
    def span(self) -> int:
        return (self.length - 1) * self.stride + 1

    def counts(self, frames: np.ndarray) -> np.ndarray:
        """How many clips rows of so many frames hold."""
        found: np.ndarray = np.maximum((frames - (self.span if self.pad_mode == "none" else 1)) // self.step + 1, 0)
        return found

    def frames(self, first: int, end: int) -> list[int]:
        """A clip's frame numbers. Padding never reaches outside the row."""
        real = list(range(first, min(first + self.span, end), self.stride))
        missing = self.length - len(real)
        if not missing or self.pad_mode == "constant":
            return real + [BLANK] * missing
        return [int(frame) for frame in np.pad(real, (0, missing), PAD_MODES[self.pad_mode])]

    def rounded(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Places in frames, as whole numbers. An end is exclusive."""
        starts, ends = np.clip(starts, -(2.0**60), 2.0**60), np.clip(ends, -(2.0**60), 2.0**60)
        if self.include_preceding and not self.in_frames:
            return np.floor(starts + _EXACT).astype(np.int64), np.ceil(ends - _EXACT).astype(np.int64)
        return np.ceil(starts - _EXACT).astype(np.int64), np.floor(ends + _EXACT).astype(np.int64)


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
        self._starts, self.rules, self._training = starts, rules, training
        self._held = rules.counts(ends - starts)
        self._taken = self._held
        if rules.per_row is not None:
            self._taken = rules.per_row * (self._held > 0) if training else np.minimum(self._held, rules.per_row)
        self._before = np.cumsum(self._taken) - self._taken
        self.total = int(self._taken.sum())
        self.empty_rows = np.flatnonzero(self._held == 0)

    def at(self, places: Sequence[int], key: int = 0, shuffled: bool = False) -> list[Clip]:
        """The clips at these places in the epoch that has this key."""
        numbers = shuffle.permute(key, places, self.total) if shuffled else np.array(places)
        rows = self._before.searchsorted(numbers, "right") - 1
        within, held = numbers - self._before[rows], self._held[rows]
        if self.rules.per_row is not None and self._training:
            within = shuffle.permute(shuffle.mix(key, rows), within % held, held)
        elif self.rules.per_row is not None:
            within = (2 * within + 1) * held // (2 * self._taken[rows])
        return list(zip(rows.tolist(), (self._starts[rows] + within * self.rules.step).tolist(), strict=True))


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
