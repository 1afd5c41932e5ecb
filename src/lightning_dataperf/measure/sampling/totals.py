"""Adding up stacks: the time at each line, and the dataset's samples that took long to load."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import Profile, Site, SlowSample, Workers
from lightning_dataperf.measure.sampling.activity import Activity
from lightning_dataperf.measure.sampling.source import Location

DATASET_STAGES = ("read", "decode", "transform")
MAX_SLOW_SAMPLES = 50
MAX_SITES = 40
_MAX_SIZES = 400
_SLOW_FACTOR, _SLOW_FLOOR_S = 5, 0.02
_BUCKETS_PER_DOUBLING = 4


class SiteKey(NamedTuple):
    """The fields of a `Site` that its times are grouped by. A tuple is quicker to make and hash for each stack."""

    stage: str
    location: Location
    in_worker: bool = False
    starts_epoch: bool = False


class Costs(dict[SiteKey, LoadCost]):
    """The time spent at each line and stage."""

    def add(self, key: SiteKey, cost: LoadCost) -> None:
        old = self.get(key)
        self[key] = cost if old is None else LoadCost(old[0] + cost[0], old[1] + cost[1], old[2] + cost[2])

    def charge(self, activity: Activity, cost: LoadCost, in_worker: bool = False, starts_epoch: bool = False) -> None:
        """Time asleep inside a decoder or a transform is time spent reading."""
        if activity.computes_while_asleep:
            cost = cost._replace(cpu_s=cost.own_s, blocked_s=0.0)
        elif activity.stage in DATASET_STAGES and cost.blocked_s:
            self.add(SiteKey("read", activity.location, in_worker, starts_epoch), LoadCost(blocked_s=cost.blocked_s))
            cost = cost._replace(blocked_s=0.0)
        if cost.wall_s:
            self.add(SiteKey(activity.stage, activity.location, in_worker, starts_epoch), cost)

    def sites(self, most: int = MAX_SITES) -> list[Site]:
        """Longest first. Past `most`, lines are added up without their names."""
        ranked = sorted(self.copy().items(), key=lambda item: -item[1].wall_s)
        kept = Costs(ranked[:most])
        for key, cost in ranked[most:]:
            kept.add(key._replace(location=Location()), cost)
        return [
            Site(stage, line.where, line.call, line.caller, in_worker, starts_epoch, *cost, line.decoder)
            for (stage, line, in_worker, starts_epoch), cost in kept.items()
        ]


@dataclass
class StackTotals:
    """The sums of one loop's stacks, from one process or from several merged."""

    stacks: int = 0
    costs: Costs = field(default_factory=Costs)
    longest: dict[int | str, SlowSample] = field(default_factory=dict)
    by_duration: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """A histogram: seconds spent loading samples, by the `_bucket` of each one's time."""
    batch_size: int = 1
    iterable: bool = False
    cached: bool = False
    """Whether decoding was seen inside a `CachedDataset`."""
    sizes: dict[str, list[int]] = field(default_factory=dict)
    """The decoded bytes that the loading code held in some of the stacks, by stage."""

    def merge(self, other: "StackTotals") -> None:
        self.stacks += other.stacks
        for key, cost in other.costs.items():
            self.costs.add(key, cost)
        for bucket, seconds in other.by_duration.items():
            self.by_duration[bucket] += seconds
        for sample in other.longest.values():
            self._keep_if_slowest(sample)
        for stage, sizes in other.sizes.items():
            self.add_sizes(stage, sizes)
        self.cached |= other.cached
        self.batch_size, self.iterable = max(self.batch_size, other.batch_size), self.iterable or other.iterable

    def add_sizes(self, stage: str, sizes: list[int]) -> None:
        known = self.sizes.setdefault(stage, [])
        known += sizes[: _MAX_SIZES - len(known)]

    def add_sample(self, sample: SlowSample) -> None:
        self.by_duration[_bucket(sample.load_s)] += sample.load_s
        self._keep_if_slowest(sample)

    def _keep_if_slowest(self, sample: SlowSample) -> None:
        known = self.longest.get(sample.index)
        if known is None or known.load_s < sample.load_s:
            self.longest[sample.index] = sample
        if len(self.longest) > 2 * MAX_SLOW_SAMPLES:
            self.longest = {sample.index: sample for sample in self._slowest()}

    def profile(self, steps: int, workers: Workers, length: int) -> Profile:
        in_dataset_s = sum(cost.own_s for key, cost in self.costs.items() if key.stage in DATASET_STAGES)
        mean_s = in_dataset_s / max(steps * self.batch_size, 1)
        least = _bucket(max(_SLOW_FACTOR * mean_s, _SLOW_FLOOR_S))
        slow = [sample for sample in self._slowest() if _bucket(sample.load_s) >= least]
        slow_s = min(sum(seconds for bucket, seconds in self.by_duration.items() if bucket >= least), in_dataset_s)
        sample_s = mean_s * (1 - slow_s / in_dataset_s) if in_dataset_s else 0.0
        # A C decoder's output is seen only after it returns. The upper quartile includes both images of a pair.
        sizes = sorted(self.sizes.get("decode") or self.sizes.get("transform") or [0])
        sites, size = self.costs.sites(), sizes[len(sizes) * 3 // 4]
        return Profile(self.stacks, sites, sample_s, slow_s, slow, self.iterable, workers, self.cached, length, size)

    def _slowest(self) -> list[SlowSample]:
        return heapq.nlargest(MAX_SLOW_SAMPLES, self.longest.values(), key=lambda sample: sample.load_s)


def _bucket(seconds: float) -> int:
    return round(_BUCKETS_PER_DOUBLING * math.log2(max(seconds, 1e-6)))
