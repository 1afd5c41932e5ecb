"""Running statistics whose memory does not grow with the number of steps."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from lightning_dataperf.measure.records import LoopReport, Spread, Timeline

_BUCKETS_PER_E = 100  # Each bucket is 1% wide.
_SHORTEST_S = 1e-7
_RECENT_STEPS = 100
MAX_BINS = 256
_MATTERS_FRACTION, _MATTERS_S = 0.05, 0.001


class Durations:
    """The exact total and maximum of a series of times, and its quantiles to within 1%."""

    def __init__(self) -> None:
        self.count = 0
        self.total_s = 0.0
        self._min_s, self._max_s = math.inf, 0.0
        self._buckets: Counter[int] = Counter()

    def extend(self, times: Sequence[float]) -> None:
        self.count += len(times)
        self.total_s += sum(times)
        self._min_s, self._max_s = min(self._min_s, *times), max(self._max_s, *times)
        self._buckets.update(np.rint(np.log(np.array(times) + _SHORTEST_S) * _BUCKETS_PER_E).astype(int).tolist())

    def quantile(self, share: float) -> float:
        remaining = share * self.count
        for bucket in sorted(self._buckets):
            remaining -= self._buckets[bucket]
            if remaining <= 0:
                return min(max(math.exp(bucket / _BUCKETS_PER_E) - _SHORTEST_S, self._min_s), self._max_s)
        return 0.0

    def spread(self) -> Spread:
        return Spread(ratio(self.total_s, self.count), self.quantile(0.5), self.quantile(0.95), self._max_s)


class Bins:
    """A timeline of any length in at most `MAX_BINS` bins, which double in width as they fill."""

    def __init__(self) -> None:
        self._width, self._steps = 1, 0
        self._totals = np.zeros((MAX_BINS, 3))

    def extend(self, data_times: Sequence[float], step_times: Sequence[float], starts: Sequence[bool]) -> None:
        first, self._steps = self._steps, self._steps + len(data_times)
        while self._steps > self._width * MAX_BINS:
            self._totals = np.concatenate([self._totals[::2] + self._totals[1::2], np.zeros((MAX_BINS // 2, 3))])
            self._width *= 2
        rows = np.array([data_times, step_times, starts], dtype=float)
        rows[2] *= rows[0]
        np.add.at(self._totals, np.arange(first, self._steps) // self._width, rows.T)

    def timeline(self) -> Timeline:
        return Timeline(self._width, *self._totals[: -(-self._steps // self._width)].round(6).T.tolist())


class LoopStats:
    """Everything that the report says about one loop. Steps are added up in bulk, which costs much less a step."""

    def __init__(self) -> None:
        self.steps = 0
        self._data, self._step = Durations(), Durations()
        self._samples, self._epochs, self._epoch_start_s = 0, 0, 0.0
        self._bins, self._first_batch_s = Bins(), 0.0
        self._recent_totals = (0, 0.0, 0.0)
        self._new: list[tuple[float, float, int, bool]] = []
        self._recent: deque[tuple[float, float, int, bool]] = deque(maxlen=_RECENT_STEPS)

    def add(self, data_s: float, step_s: float, samples: int, starts_epoch: bool) -> None:
        self._new.append((data_s, step_s, samples, starts_epoch))
        self.steps += 1
        if self.steps % _RECENT_STEPS == 0:
            self._flush()

    def totals(self) -> tuple[int, int, float, float]:
        """Steps, samples, data time and step time."""
        self._flush()
        return self.steps, self._samples, self._data.total_s, self._step.total_s

    def wait_matters(self) -> bool:
        """Whether recent steps waited enough to sample densely. True before any step. Safe from another thread."""
        new, (steps, data_s, step_s) = self._new, self._recent_totals
        data_s += sum([step[0] for step in new])
        step_s += sum([step[1] for step in new])
        return data_s >= max(_MATTERS_FRACTION * step_s, _MATTERS_S * (steps + len(new)))

    def recent_fraction(self) -> float:
        """The data fraction over the later half of the steps, or the last hundred."""
        self._flush()
        recent = list(self._recent)[-max(self.steps // 2, 1) :]
        return ratio(sum(step[0] for step in recent), sum(step[1] for step in recent))

    def report(self) -> LoopReport:
        steps, samples, data_s, wall_s = self.totals()
        return LoopReport(
            steps=steps,
            samples=samples,
            wall_s=wall_s,
            data_s=data_s,
            data_fraction=ratio(data_s, wall_s),
            samples_per_sec=ratio(samples, wall_s),
            epochs=self._epochs,
            epoch_start_s=self._epoch_start_s,
            data_time=self._data.spread(),
            step_time=self._step.spread(),
            first_batch_s=self._first_batch_s,
            timeline=self._bins.timeline(),
        )

    def _flush(self) -> None:
        new, self._new = self._new, []
        if new:
            data_times, step_times, samples, starts = zip(*new, strict=True)
            if not self._data.count:
                self._first_batch_s = data_times[0]
            self._bins.extend(data_times, step_times, starts)
            self._data.extend(data_times)
            self._step.extend(step_times)
            self._samples += sum(samples)
            self._epochs += sum(starts)
            self._epoch_start_s += sum(itertools.compress(data_times, starts))
            self._recent.extend(new)
            recent = self._recent
            self._recent_totals = (len(recent), sum([step[0] for step in recent]), sum([step[1] for step in recent]))


class Interval:
    """Means over all the steps since the last `read`, so that logging every N steps misses no stall."""

    def __init__(self, stats: LoopStats) -> None:
        self._stats = stats
        self._since = self._stats.totals()

    @property
    def steps(self) -> int:
        return self._stats.steps - self._since[0]

    def read(self) -> dict[str, float]:
        now = self._stats.totals()
        steps, samples, data_s, step_s = (new - old for new, old in zip(now, self._since, strict=True))
        self._since = now
        return {
            "data_time": ratio(data_s, steps),
            "step_time": ratio(step_s, steps),
            "data_fraction": min(ratio(data_s, step_s), 1.0),
            "samples_per_sec": ratio(samples, step_s),
        }


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
