"""One loop of a report, with the derived figures that causes, advice and forecasts share."""

import math

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import Profile
from lightning_dataperf.report.diagnosis import hotspots
from lightning_dataperf.report.schema import Report

HEALTHY_FRACTION = 0.1


class LoopCase:
    """The loop `name` of `report`. Times are for one step or batch."""

    def __init__(self, name: str, report: Report) -> None:
        self.name, self.report, self.loop = name, report, report.loops[name]
        self.profile = report.profiles.get(name, Profile())
        self.sites = hotspots.loading_sites(self.profile)
        self.free_cores = max(report.cores - self.profile.competition.cores, 1.0)
        self.parallelism = 1 + self.profile.parallel_cpu_s / (hotspots.cost(self.sites).cpu_s or 1.0)
        """The cores that loading one batch keeps busy as it computes."""
        self.load_s = self.batch_cost("sampler", "transfer").own_s
        """What one batch takes to load on a free core, as far as workers could take that over."""
        self.compute_s = max(self.loop.wall_s - self.loop.data_s, 0.0) / self.loop.steps
        self.step_s = max(self.loop.wall_s - self.loop.startup_wait_s, 0.0) / self.loop.steps
        self.epoch_steps = self.profile.loader.batches or self.loop.steps / max(self.loop.epochs, 1)
        self.tuned_to = next((each.workers for each in report.decisions[::-1] if each.loader == name), None)
        """The tuner's last choice, if it made one."""
        self.workers = self.profile.workers.count if self.tuned_to is None else self.tuned_to
        self.placement = next((each for each in report.placements if each.loader == name), None)
        self.has_tuner = self.placement is not None or (report.tuned and not report.placements)
        self.tuned = self.placement.placement == "elastic" if self.placement else self.has_tuner
        """Whether a tuner chooses its worker count. One that is attached may have refused."""
        self.iterable = self.profile.iterable or self.profile.loader.iterable

    def batch_cost(self, *without: str) -> LoadCost:
        """The mean cost of loading one batch, without these stages."""
        whole = hotspots.cost(hotspots.loading_sites(self.profile, without))
        return LoadCost(*(seconds / self.loop.steps for seconds in whole))

    def uses(self, library: str) -> bool:
        """Whether the trainer or the dataset is that library's."""
        return library == self.report.framework or library in self.profile.loader.libraries

    @property
    def loading_stacks(self) -> int:
        """About how many of the stacks show lasting work, and not imports, worker starts or our own code."""
        all_s = hotspots.total(self.profile.sites)
        return round(self.profile.stacks * hotspots.total(self.sites) / (all_s or 1.0))

    @property
    def late_fraction(self) -> float:
        """The share of time spent waiting for data in the last quarter of the steps."""
        timeline = self.loop.timeline
        late = -max(len(timeline.step_s) // 4, 1)
        return sum(timeline.data_s[late:]) / (sum(timeline.step_s[late:]) or 1.0)

    @property
    def cache_is_filling(self) -> bool:
        """Then later epochs will not be like this run."""
        cache, of_samples = self.report.decode_cache, self.report.sample_caches
        if cache and cache.bytes and not cache.full and cache.misses > cache.hits:
            return True
        return any(each.misses > each.hits for each in of_samples) if of_samples else self.profile.cached

    @property
    def only_first_epoch_waits(self) -> bool:
        loop, timeline = self.loop, self.loop.timeline
        later = math.ceil(loop.steps / max(loop.epochs, 1) / timeline.steps_per_bin)
        return sum(timeline.data_s[later:]) < HEALTHY_FRACTION * sum(timeline.step_s[later:])
