"""Taking one stack from a thread that may be loading. The main process and the workers run this same code."""

from dataclasses import dataclass, field

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import SlowSample
from lightning_dataperf.measure.sampling import activity, current_sample, frames, source
from lightning_dataperf.measure.sampling.activity import Activity, HelperThreads, StackMemo
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.totals import Costs, StackTotals

_STACKS_WITH_SIZES = 400
_STACKS_TO_BE_SURE, _LATE_S = 3, 0.05


@dataclass
class _SampleLoad:
    """The consecutive stacks that found one index being loaded, which give that sample's load time."""

    index: int | str | None = None
    costs: Costs = field(default_factory=Costs)
    stacks: int = 0
    load_s: float = 0.0
    late: bool = False


class Observer:
    """Works out what a stack is doing and what that cost, and adds it to a loop's totals."""

    def __init__(self, sampler: SamplerThread, in_worker: bool) -> None:
        self._sampler, self._in_worker = sampler, in_worker
        self._loading, self._helpers = StackMemo(activity.loading), HelperThreads(sampler.target)
        self._stacks, self._sample = 0, _SampleLoad()

    def observe(self, totals: StackTotals, starts_epoch: bool = False) -> Activity:
        """Returns what the sampled thread itself was doing."""
        clock, target = self._sampler.clock, self._sampler.target
        live = frames.of(target)
        sample = current_sample.sample_in(live, labels.fetch_of(target), self._stacks < _STACKS_WITH_SIZES)
        stack = source.snapshot(live)
        self._stacks += 1
        del live  # Before the GIL is given up, or a batch could be freed late and on this thread.
        clock.read()
        own = self._loading(stack)
        doing, helper = self._helpers.behind(own)
        cost = clock.cost(helper)
        if (index := sample.key if sample else None) != self._sample.index:
            self.end_sample(totals)
            self._sample.index = index
        if sample is not None:
            totals.batch_size, totals.iterable = max(totals.batch_size, sample.batch_size), sample.iterable
        if doing.stage == "idle":
            return own
        totals.stacks += 1
        totals.costs.charge(doing, cost, self._in_worker, starts_epoch)
        if sample is not None and sample.decoded_bytes and not sample.cached:
            totals.add_sizes(doing.stage, [sample.decoded_bytes])
        totals.cached |= sample is not None and sample.cached and doing.stage == "decode"
        if index is not None:
            self._sample.costs.charge(doing, cost)
            own_s = min(cost.cpu_s + cost.blocked_s, clock.elapsed_s)
            self._sample.stacks += 1
            self._sample.load_s += own_s
            self._sample.late |= own_s - self._sampler.planned_s > _LATE_S  # One long call that held the GIL.
        return own

    def end_sample(self, totals: StackTotals) -> None:
        """Whatever sample was being loaded is done."""
        load, self._sample = self._sample, _SampleLoad()
        # In a small dataset, two stacks can find the same index by chance.
        if load.index is not None and load.costs and (load.stacks >= _STACKS_TO_BE_SURE or load.late):
            totals.add_sample(SlowSample(load.index, load.load_s, load.costs.sites()[0]))
