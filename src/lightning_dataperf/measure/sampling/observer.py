"""Taking one stack from a thread that may be loading, with the sample that it loads. Workers run this code too."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch.utils.data import IterableDataset

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import SlowSample
from lightning_dataperf.measure.sampling import activity, publishing, source, transforms
from lightning_dataperf.measure.sampling.activity import Activity, HelperThreads, StackMemo
from lightning_dataperf.measure.sampling.gc_timer import GcTimer
from lightning_dataperf.measure.sampling.pipelines import Pipelines
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.totals import Costs, StackTotals, slow_from_s

_STACKS_PER_LISTING = 2000  # Then the pipelines are listed again, since a script may change them.
_MIN_STACKS_PER_SAMPLE, _LATE_S = 3, 0.05
_COLLECTING = Activity("gc", path=("garbage collection",))


@dataclass
class _SampleLoad:
    """The consecutive stacks that found one index being loaded, which give that sample's load time."""

    index: int | str | None = None
    costs: Costs = field(default_factory=Costs)
    stacks: int = 0
    load_s: float = 0.0
    late: bool = False
    first_in_worker: bool = False
    """That one also pays for opening files and warming up, once."""


class Observer:
    """Works out what a stack is doing and what that cost, and adds it to a loop's totals."""

    def __init__(self, sampler: SamplerThread, in_worker: bool, outer_frames: int = 0) -> None:
        """The `outer_frames` of each stack are left out. A forked worker has all of its parent's."""
        self._sampler, self._in_worker, self._outer_frames = sampler, in_worker, outer_frames
        self._loading, self._helpers = StackMemo(activity.loading), HelperThreads(sampler.target)
        self._visible, self._stacks, self._sample = StackMemo(source.visible), 0, _SampleLoad()
        self.stacks_in_samples, self.has_seen_slow_sample = 0, False
        self._samples_seen, self._samples_s = 0, 0.0
        self._gc, self._has_loaded = GcTimer(), False
        self._steps: dict[int, StackMemo[transforms.Step | None]] = {}
        """By the `id` of a dataset, which must not be kept alive."""
        publishing.start(self)

    def observe(self, totals: StackTotals, starts_epoch: bool = False) -> Activity:
        """Returns what the sampled thread itself was doing."""
        clock, target = self._sampler.clock, self._sampler.target
        whole, fetch = source.positions(target)[self._outer_frames :], labels.fetch_of(target)
        stack = self._visible(whole)
        sample = sample_in(stack, fetch) if fetch else None
        self._stacks += 1
        step = self._step_in(sample.frames, fetch.dataset) if fetch and sample else None
        paused_s = self._gc.paused_s()
        clock.read()
        own = self._loading(stack)
        doing, helper = self._helpers.working_for(own)
        cost = clock.cost(helper)
        if (index := sample.key if sample else None) != self._sample.index:
            self.end_sample(totals)
            self._sample.index = index
            self._sample.first_in_worker = self._in_worker and not self._has_loaded and bool(sample and sample.leads)
        if sample is not None:
            totals.batch_size, totals.iterable = max(totals.batch_size, sample.batch_size), sample.iterable
            self._has_loaded |= index is not None
            self.stacks_in_samples += 1
        if doing.stage == "idle":
            return own
        totals.stacks += 1
        if paused_s and cost.wall_s and doing.stage != "workers":
            share = min(paused_s / cost.wall_s, 1.0)
            self._charge(totals, _COLLECTING, LoadCost(cost.own_s * share, 0.0, cost.queued_s * share), starts_epoch)
            cost = LoadCost(*(seconds * (1 - share) for seconds in cost))
        self._charge(totals, doing, cost, starts_epoch, step)
        if sample is None:
            return own
        if sample.decoded_bytes and not sample.cached:
            totals.add_sizes([sample.decoded_bytes])
        totals.draws |= bool(fetch and publishing.draws(fetch.dataset))
        totals.cached |= sample.cached and doing.stage == "decode"
        if index is not None and doing.stage != "import":
            self._sample.costs.charge(doing, cost)
            own_s = min(cost.own_s, clock.elapsed_s)
            self._sample.stacks += 1
            self._sample.load_s += own_s
            self._sample.late |= own_s - self._sampler.planned_s > _LATE_S  # One long call that held the GIL.
        return own

    def skip(self) -> None:
        """The thread is not loading. What it has cost since the last stack must not be charged to the next."""
        self._gc.paused_s()
        self._sampler.clock.read()
        self._sampler.clock.cost()

    def close(self) -> None:
        self._gc.close()
        publishing.stop(self)

    def _step_in(self, stack: list[source.Frame], dataset: object) -> transforms.Step | None:
        if self._stacks % _STACKS_PER_LISTING == 0:
            self._steps.clear()
        if id(dataset) not in self._steps:
            self._steps[id(dataset)] = StackMemo(Pipelines(dataset).step_in)
        return self._steps[id(dataset)](stack)

    def _charge(
        self, totals: StackTotals, doing: Activity, cost: LoadCost, first: bool, step: transforms.Step | None = None
    ) -> None:
        totals.costs.charge(doing, cost, self._in_worker, first, step)
        if doing.path and cost.own_s:
            totals.add_path(doing.path, cost.own_s)

    def end_sample(self, totals: StackTotals) -> None:
        """Records the load time of the sample that was being loaded, if enough stacks saw it."""
        load, self._sample = self._sample, _SampleLoad()
        if load.index is None or not load.costs or load.first_in_worker:
            return
        # In a small dataset, two stacks can find the same index by chance.
        if load.stacks >= _MIN_STACKS_PER_SAMPLE or load.late:
            totals.add_sample(SlowSample(load.index, load.load_s, load.costs.sites()[0]))
            if self._samples_seen:
                self.has_seen_slow_sample |= load.load_s >= slow_from_s(self._samples_s / self._samples_seen)
        self._samples_seen += 1
        self._samples_s += load.load_s


class CurrentSample(NamedTuple):
    """The dataset's sample that is being loaded."""

    key: int | str | None
    """Its index, if it has one that a report can hold."""
    batch_size: int
    iterable: bool
    frames: list[source.Frame]
    """Those beneath the loader's own, outermost first."""
    cached: bool
    decoded_bytes: int
    leads: bool
    """Whether it is the first of its batch."""


def sample_in(stack: list[source.Frame], fetch: labels.Fetch) -> CurrentSample | None:
    loaders = (number for number in reversed(range(len(stack))) if _calls_the_dataset(stack[number]))
    if (loader := next(loaders, None)) is None:
        return None
    inner, index, (decoded_index, decoded_bytes) = stack[loader + 1 :], fetch.index, fetch.decoded
    indices = fetch.batch if isinstance(fetch.batch, (list, tuple)) and fetch.batch else [None]
    key, iterable = _as_key(index), IterableDataset in type(fetch.dataset).__mro__
    cached = any(frame.code in labels.cache for frame in inner)
    leads = _as_key(indices[0]) in (None, key)
    return CurrentSample(key, len(indices), iterable, inner, cached, decoded_bytes * (decoded_index is index), leads)


def _calls_the_dataset(frame: source.Frame) -> bool:
    is_torchs = frame.function == "fetch" and frame.module == "torch.utils.data._utils.fetch"
    return is_torchs or labels.stage_of(frame.code) == "dataset"


def _as_key(index: object) -> int | str | None:
    if type(index).__module__ == "numpy" and hasattr(index, "__index__") and not getattr(index, "shape", None):
        return int(index.__index__())
    if type(index) in (str, tuple) and all(type(part) in (str, int) for part in index):  # type: ignore[attr-defined]
        return str(index)[:200]
    return index if type(index) is int else None
