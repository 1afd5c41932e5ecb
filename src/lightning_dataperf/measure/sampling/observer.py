"""Taking one stack from a thread that may be loading, with the sample that it loads. Workers run this code too."""

import contextlib
import itertools
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import SlowSample
from lightning_dataperf.measure.sampling import activity, frames, source, transforms
from lightning_dataperf.measure.sampling.activity import Activity, HelperThreads, StackMemo
from lightning_dataperf.measure.sampling.frames import variable, variables
from lightning_dataperf.measure.sampling.gc_timer import GcTimer
from lightning_dataperf.measure.sampling.sampler import SamplerThread
from lightning_dataperf.measure.sampling.totals import Costs, StackTotals

_STACKS_WITH_SIZES = 400
_MIN_STACKS_PER_SAMPLE, _LATE_S = 3, 0.05
_MAX_BYTES = 1 << 29  # A larger array is the whole dataset, not a sample.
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

    def __init__(self, sampler: SamplerThread, in_worker: bool) -> None:
        self._sampler, self._in_worker = sampler, in_worker
        self._loading, self._helpers = StackMemo(activity.loading), HelperThreads(sampler.target)
        self._stacks, self._sample = 0, _SampleLoad()
        self._gc, self._has_loaded = GcTimer(), False

    def observe(self, totals: StackTotals, starts_epoch: bool = False) -> Activity:
        """Returns what the sampled thread itself was doing."""
        clock, target = self._sampler.clock, self._sampler.target
        live = frames.of(target)
        sample = sample_in(live, labels.fetch_of(target), self._stacks < _STACKS_WITH_SIZES)
        if sample and sample.picture and frames.of(target)[:1] != live[:1]:  # Its caller may be on another line by now.
            sample = sample._replace(picture=None)
        stack = source.snapshot(live)
        self._stacks += 1
        del live  # Before the GIL is given up, or a batch could be freed late and on this thread.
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
        if doing.stage == "idle":
            return own
        totals.stacks += 1
        if paused_s and cost.wall_s and doing.stage != "workers":
            share = min(paused_s / cost.wall_s, 1.0)
            self._charge(totals, _COLLECTING, LoadCost(cost.own_s * share, 0.0, cost.queued_s * share), starts_epoch)
            cost = LoadCost(*(seconds * (1 - share) for seconds in cost))
        self._charge(totals, doing, cost, starts_epoch, sample.step if sample else None)
        if sample is None:
            return own
        if sample.decoded_bytes and not sample.cached:
            totals.add_sizes(doing.stage, [sample.decoded_bytes])
        if sample.picture is not None:
            totals.add_pictures(sample.picture[0], [sample.picture[1]])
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

    def _charge(
        self, totals: StackTotals, doing: Activity, cost: LoadCost, first: bool, step: transforms.Step | None = None
    ) -> None:
        totals.costs.charge(doing, cost, self._in_worker, first, step)
        if doing.path and cost.own_s:
            totals.add_path(doing.path, cost.own_s)

    def end_sample(self, totals: StackTotals) -> None:
        """Records the load time of the sample that was being loaded, if enough stacks saw it."""
        load, self._sample = self._sample, _SampleLoad()
        # In a small dataset, two stacks can find the same index by chance.
        seen = load.stacks >= _MIN_STACKS_PER_SAMPLE or load.late
        if load.index is not None and load.costs and seen and not load.first_in_worker:
            totals.add_sample(SlowSample(load.index, load.load_s, load.costs.sites()[0]))


class CurrentSample(NamedTuple):
    """The dataset's sample that is being loaded."""

    key: int | str | None
    """Its index, if it has one that a report can hold."""
    batch_size: int
    iterable: bool
    cached: bool = False
    decoded_bytes: int = 0
    step: transforms.Step | None = None
    leads: bool = False
    """Whether it is the first of its batch."""
    picture: tuple[int, int] | None = None
    """The line that asked for a picture that OpenCV has just decoded, and that picture's bytes."""


def sample_in(live: list[FrameType], fetch: labels.Fetch | None, with_size: bool) -> CurrentSample | None:
    """Our loader publishes its index in `fetch`. For torch's, we read the variables of its fetcher."""
    inner = list(itertools.takewhile(lambda frame: not _calls_the_dataset(frame), live))
    if len(inner) == len(live):
        return None
    frame, step = live[len(inner)], transforms.step_in(inner)
    if labels.stage_of(frame.f_code):
        if fetch is None:
            return None
        index, batch, position = fetch.index, fetch.batch, fetch.position
    else:
        fetcher = variable(frame, "self")
        if "Iterable" in type(fetcher).__name__:
            return CurrentSample(None, 1, True, step=step)
        index, batch, position = variable(frame, "possibly_batched_index"), None, 0
        if getattr(fetcher, "auto_collation", False):
            index, batch = None, index
    indices = batch if isinstance(batch, (list, tuple)) and batch else [None]
    key = _as_key(_index_within([frame, *inner[::-1]]) if index is None else index)
    cached = any(other.f_code in labels.cache for other in inner)
    held, picture = (_decoded_bytes(inner), _opencv_picture(inner)) if with_size else (0, None)
    leads = not position and _as_key(indices[0]) in (None, key)
    return CurrentSample(key, len(indices), False, cached, held, step, leads, picture)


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
                return variable(caller, "idx")
            inner = (other for other in live if other.f_code.co_name == "__getitem__" and other.f_code.co_argcount > 1)
            return next((variable(other, other.f_code.co_varnames[1]) for other in inner), None)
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
        if sizes := [(size, id(value)) for value in variables(frame).values() if (size := _size(value))]:
            size, identity = max(sizes)
            largest[identity] = size
    return sum(largest.values())


def _opencv_picture(live: list[FrameType]) -> tuple[int, int] | None:
    """A pair's two pictures come from two lines. Each counts one byte a value, although it may be floats by now."""
    for frame, caller in itertools.pairwise(live):
        if {"imread", "imdecode"} & set(frame.f_code.co_names):
            arrays = [value for value in variables(frame).values() if type(value).__name__ == "ndarray"]
            size = max((_size(array) // array.itemsize for array in arrays if array.ndim > 1), default=0)
            return (caller.f_lineno, size) if size else None
    return None


def _size(value: object) -> int:
    size, kind, pillow = 0, type(value), sys.modules.get("PIL.Image")
    with contextlib.suppress(Exception):  # The other thread may be half-way through making it.
        if (kind.__module__, kind.__name__) in (("numpy", "ndarray"), ("torch", "Tensor")):
            # One row of bytes is an encoded file.
            size = 0 if value.ndim == value.itemsize == 1 else value.nbytes  # type: ignore[attr-defined]
        elif pillow is not None and issubclass(kind, pillow.Image):
            size = value.width * value.height * len(value.getbands())  # type: ignore[attr-defined]
    return size if size <= _MAX_BYTES else 0
