"""Adding up stacks: the time at each line, and the dataset's samples that took long to load."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import Profile, Site, SlowSample, TransformCost, Workers
from lightning_dataperf.measure.sampling.activity import DATASET_STAGES, Activity
from lightning_dataperf.measure.sampling.source import Location
from lightning_dataperf.measure.sampling.transforms import Step

MAX_SLOW_SAMPLES = 50
MAX_SITES = 80
_MAX_PATHS, _MAX_SAVED_PATHS = 400, 150
_MAX_SIZES = 400
_SLOW_FACTOR, _SLOW_FLOOR_S = 5, 0.02
_BUCKETS_PER_DOUBLING = 4


class SiteKey(NamedTuple):
    """The fields of a `Site` that its times are grouped by. A tuple is quicker to make and hash for each stack."""

    stage: str
    location: Location
    in_worker: bool = False
    starts_epoch: bool = False
    step: Step | None = None
    draws: bool = False


class Costs(dict[SiteKey, LoadCost]):
    """The time spent at each line and stage."""

    def add(self, key: SiteKey, cost: LoadCost) -> None:
        old = self.get(key)
        self[key] = cost if old is None else LoadCost(old[0] + cost[0], old[1] + cost[1], old[2] + cost[2])

    def charge(
        self,
        activity: Activity,
        cost: LoadCost,
        in_worker: bool = False,
        starts_epoch: bool = False,
        step: Step | None = None,
    ) -> None:
        """Time asleep inside a decoder or a transform is time spent reading."""
        key = SiteKey(activity.stage, activity.location, in_worker, starts_epoch, step, activity.draws)
        if activity.computes_while_asleep:
            cost = cost._replace(cpu_s=cost.own_s, blocked_s=0.0)
        elif activity.stage in DATASET_STAGES and cost.blocked_s:
            self.add(key._replace(stage="read"), LoadCost(blocked_s=cost.blocked_s))
            cost = cost._replace(blocked_s=0.0)
        if cost.wall_s:
            self.add(key, cost)

    def sites(self, most: int = MAX_SITES) -> list[Site]:
        """Longest first. Past `most`, lines are added up without their names."""
        ranked = sorted(self.copy().items(), key=lambda item: -item[1].wall_s)
        kept = Costs(ranked[:most])
        for key, cost in ranked[most:]:
            kept.add(key._replace(location=Location(), step=None, draws=_is_random(key)), cost)
        return [_site(key, cost) for key, cost in kept.items()]

    def transforms(self) -> list[TransformCost]:
        """Longest first. A picture that Pillow decodes late, inside the first transform, is not that one's cost."""
        seconds: dict[Step, float] = defaultdict(float)
        for key, cost in self.items():
            if key.step and key.stage in DATASET_STAGES and not str(key.location.decoder).startswith("PIL"):
                seconds[key.step._replace(late_or_enlarging=False)] += cost.own_s
        ranked = sorted(seconds.items(), key=lambda item: -item[1])
        return [TransformCost(step.name, total_s, step.random, step.cacheable) for step, total_s in ranked]


def _is_random(key: SiteKey) -> bool:
    return not key.step.cacheable if key.step else key.draws


def _site(key: SiteKey, cost: LoadCost) -> Site:
    named = {**key.location._asdict(), **cost._asdict(), "transform": key.step.name if key.step else None}
    named["late_or_enlarging"] = bool(key.step and key.step.late_or_enlarging)
    return Site(key.stage, in_worker=key.in_worker, starts_epoch=key.starts_epoch, random=_is_random(key), **named)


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
    draws: bool = False
    """Whether loading was seen to draw from a global random generator."""
    sizes: list[int] = field(default_factory=list)
    """The bytes of the pictures that Pillow had decoded for the sample, in some of the stacks."""
    paths: dict[tuple[str, ...], float] = field(default_factory=dict)

    def merge(self, other: "StackTotals") -> None:
        self.stacks += other.stacks
        for key, cost in other.costs.items():
            self.costs.add(key, cost)
        for bucket, seconds in other.by_duration.items():
            self.by_duration[bucket] += seconds
        for sample in other.longest.values():
            self._keep_if_slowest(sample)
        self.add_sizes(other.sizes)
        for path, seconds in other.paths.items():
            self.add_path(path, seconds)
        self.cached |= other.cached
        self.draws |= other.draws
        self.batch_size, self.iterable = max(self.batch_size, other.batch_size), self.iterable or other.iterable

    def add_sizes(self, sizes: list[int]) -> None:
        self.sizes += sizes[: _MAX_SIZES - len(self.sizes)]

    def add_path(self, path: tuple[str, ...], seconds: float) -> None:
        """With too many paths, a new one counts toward the nearest caller that is known."""
        while len(self.paths) >= _MAX_PATHS and len(path) > 1 and path not in self.paths:
            path = path[:-1]
        self.paths[path] = self.paths.get(path, 0.0) + seconds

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
        least = _bucket(slow_from_s(mean_s))
        slow = [sample for sample in self._slowest() if _bucket(sample.load_s) >= least]
        slow_s = min(sum(seconds for bucket, seconds in self.by_duration.items() if bucket >= least), in_dataset_s)
        sample_s = mean_s * (1 - slow_s / in_dataset_s) if in_dataset_s else 0.0
        size = sorted(self.sizes or [0])[len(self.sizes) * 3 // 4]  # The upper quartile has both pictures of a pair.
        sites = self.costs.sites()
        found = Profile(self.stacks, sites, sample_s, slow_s, slow, self.iterable, workers, self.cached, length, size)
        return replace(found, batch_size=self.batch_size, transforms=self.costs.transforms(), flame=self._flame())

    def _flame(self) -> dict[str, float]:
        """The lightest paths are cut short, and so merge, until few enough are left."""
        paths = self.paths.copy()
        while len(paths) > _MAX_SAVED_PATHS:
            lightest = min((path for path in paths if len(path) > 1), key=paths.__getitem__)
            paths[lightest[:-1]] = paths.get(lightest[:-1], 0.0) + paths.pop(lightest)
        return {";".join(path): round(seconds, 6) for path, seconds in sorted(paths.items())}

    def _slowest(self) -> list[SlowSample]:
        return heapq.nlargest(MAX_SLOW_SAMPLES, self.longest.values(), key=lambda sample: sample.load_s)


def slow_from_s(mean_s: float) -> float:
    """The load time from which a sample counts as slow, where samples take `mean_s` on average."""
    return max(_SLOW_FACTOR * mean_s, _SLOW_FLOOR_S)


def _bucket(seconds: float) -> int:
    return round(_BUCKETS_PER_DOUBLING * math.log2(max(seconds, 1e-6)))
