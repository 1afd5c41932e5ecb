"""Running statistics whose memory does not grow with the number of steps."""

import math
from collections import Counter

from lightning_dataperf.core.report import LoopReport, Spread

_BUCKETS_PER_E = 100  # Each bucket is 1% wide.
_SHORTEST_S = 1e-7


class Durations:
    """The exact total and maximum of a series of times, and its quantiles to within 1%."""

    def __init__(self) -> None:
        self.count = 0
        self.total_s = 0.0
        self._min_s, self._max_s = math.inf, 0.0
        self._buckets: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total_s += seconds
        if seconds > self._max_s:
            self._max_s = seconds
        if seconds < self._min_s:
            self._min_s = seconds
        self._buckets[round(math.log(seconds + _SHORTEST_S) * _BUCKETS_PER_E)] += 1

    def quantile(self, share: float) -> float:
        remaining = share * self.count
        for bucket in sorted(self._buckets):
            remaining -= self._buckets[bucket]
            if remaining <= 0:
                return min(max(math.exp(bucket / _BUCKETS_PER_E) - _SHORTEST_S, self._min_s), self._max_s)
        return 0.0

    def spread(self) -> Spread:
        return Spread(ratio(self.total_s, self.count), self.quantile(0.5), self.quantile(0.95), self._max_s)


class LoopStats:
    """Everything that the report says about one loop."""

    def __init__(self) -> None:
        self.data, self.step = Durations(), Durations()
        self.samples = 0
        self._epochs = 0
        self._epoch_start_s = 0.0

    def add(self, data_s: float, step_s: float, samples: int, starts_epoch: bool) -> None:
        self.data.add(data_s)
        self.step.add(step_s)
        self.samples += samples
        if starts_epoch:
            self._epochs += 1
            self._epoch_start_s += data_s

    def report(self) -> LoopReport:
        return LoopReport(
            steps=self.step.count,
            samples=self.samples,
            wall_s=self.step.total_s,
            data_s=self.data.total_s,
            data_fraction=ratio(self.data.total_s, self.step.total_s),
            samples_per_sec=ratio(self.samples, self.step.total_s),
            epochs=self._epochs,
            epoch_start_s=self._epoch_start_s,
            data_time=self.data.spread(),
            step_time=self.step.spread(),
        )


class Interval:
    """Means over the steps that a loop has taken since they were last read. No stall falls between two readings."""

    def __init__(self, stats: LoopStats) -> None:
        self._stats = stats
        self._since = self._totals()

    @property
    def steps(self) -> int:
        return self._stats.step.count - self._since[0]

    def read(self) -> dict[str, float]:
        now = self._totals()
        steps, samples, data_s, step_s = (new - old for new, old in zip(now, self._since, strict=True))
        self._since = now
        return {
            "data_time": ratio(data_s, steps),
            "step_time": ratio(step_s, steps),
            "data_fraction": min(ratio(data_s, step_s), 1.0),
            "samples_per_sec": ratio(samples, step_s),
        }

    def _totals(self) -> tuple[int, int, float, float]:
        return self._stats.step.count, self._stats.samples, self._stats.data.total_s, self._stats.step.total_s


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
