"""Taking one stack from a thread that may be loading, with the sample that it loads. Workers run this code too."""

import contextlib
import itertools
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import SlowSample
from lightning_dataperf.measure.sampling import activity, frames, source
from lightning_dataperf.measure.sampling.activity import Activity, HelperThreads, StackMemo
from lightning_dataperf.measure.sampling.frames import variables
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.totals import Costs, StackTotals

_STACKS_WITH_SIZES = 400
_MIN_STACKS_PER_SAMPLE, _LATE_S = 3, 0.05
_MAX_BYTES = 1 << 29  # A larger array is the whole dataset, not a sample.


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
        sample = sample_in(live, labels.fetch_of(target), self._stacks < _STACKS_WITH_SIZES)
        stack = source.snapshot(live)
        self._stacks += 1
        del live  # Before the GIL is given up, or a batch could be freed late and on this thread.
        clock.read()
        own = self._loading(stack)
        doing, helper = self._helpers.working_for(own)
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
            own_s = min(cost.own_s, clock.elapsed_s)
            self._sample.stacks += 1
            self._sample.load_s += own_s
            self._sample.late |= own_s - self._sampler.planned_s > _LATE_S  # One long call that held the GIL.
        return own

    def end_sample(self, totals: StackTotals) -> None:
        """Records the load time of the sample that was being loaded, if enough stacks saw it."""
        load, self._sample = self._sample, _SampleLoad()
        # In a small dataset, two stacks can find the same index by chance.
        if load.index is not None and load.costs and (load.stacks >= _MIN_STACKS_PER_SAMPLE or load.late):
            totals.add_sample(SlowSample(load.index, load.load_s, load.costs.sites()[0]))


class CurrentSample(NamedTuple):
    """The dataset's sample that is being loaded."""

    key: int | str | None
    """Its index, if it has one that a report can hold."""
    batch_size: int
    iterable: bool
    cached: bool = False
    decoded_bytes: int = 0


def sample_in(live: list[FrameType], fetch: labels.Fetch | None, with_size: bool) -> CurrentSample | None:
    """Our loader publishes its index in `fetch`. For torch's, we read the variables of its fetcher."""
    inner = list(itertools.takewhile(lambda frame: not _calls_the_dataset(frame), live))
    if len(inner) == len(live):
        return None
    frame = live[len(inner)]
    if labels.stage_of(frame.f_code):
        if fetch is None:
            return None
        index, size = fetch.index, fetch.batch_size
    else:
        names = variables(frame)
        if "Iterable" in type(names.get("self")).__name__:
            return CurrentSample(None, 1, True)
        index, size = names.get("possibly_batched_index"), 1
        if getattr(names.get("self"), "auto_collation", False):
            index, size = None, len(index) if isinstance(index, (list, tuple)) else 1
    if index is None:
        index = _index_within([frame, *inner[::-1]])
    cached = any(other.f_code in labels.cache for other in inner)
    return CurrentSample(_as_key(index), size, False, cached, _decoded_bytes(inner) if with_size else 0)


def _calls_the_dataset(frame: FrameType) -> bool:
    if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
        return True
    return labels.stage_of(frame.f_code) == "dataset"


def _index_within(live: list[FrameType]) -> object:
    """The loop variable of torch's fetcher, or of a `Subset`. The user's own parameter may have been assigned to."""
    for caller, frame in itertools.pairwise(live):
        function = frame.f_code.co_name
        if function == "__getitem__" or not str(frame.f_globals.get("__name__")).startswith("torch.utils.data."):
            if function != "__getitems__":
                return variables(caller).get("idx")
            inner = (other for other in live if other.f_code.co_name == "__getitem__" and other.f_code.co_argcount > 1)
            return next((variables(other).get(other.f_code.co_varnames[1]) for other in inner), None)
    return None


def _as_key(index: object) -> int | str | None:
    if type(index).__module__ == "numpy" and hasattr(index, "__index__") and not getattr(index, "shape", None):
        return int(index.__index__())
    if type(index) in (str, tuple) and all(type(part) in (str, int) for part in index):  # type: ignore[attr-defined]
        return str(index)[:200]
    return index if type(index) is int else None


def _decoded_bytes(live: list[FrameType]) -> int:
    """Each frame's largest image or array counts. So the images of a pair add up, and a transform's steps do not."""
    largest = {}
    for frame in live:
        if sizes := [(size, id(value)) for value in list(variables(frame).values()) if (size := _size(value))]:
            size, identity = max(sizes)
            largest[identity] = size
    return sum(largest.values())


def _size(value: object) -> int:
    size, kind, pillow = 0, type(value), sys.modules.get("PIL.Image")
    with contextlib.suppress(Exception):  # The other thread may be half-way through making it.
        if (kind.__module__, kind.__name__) in (("numpy", "ndarray"), ("torch", "Tensor")):
            # One row of bytes is an encoded file.
            size = 0 if value.ndim == value.itemsize == 1 else value.nbytes  # type: ignore[attr-defined]
        elif pillow is not None and issubclass(kind, pillow.Image):
            size = value.width * value.height * len(value.getbands())  # type: ignore[attr-defined]
    return size if size <= _MAX_BYTES else 0
