"""Which sample of the dataset a stack is loading, and how large that sample is once decoded."""

import contextlib
import itertools
import sys
from types import FrameType
from typing import NamedTuple

from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling.frames import variables

_MAX_BYTES = 1 << 29  # More than this is the dataset, not a sample.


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
            size = value.nbytes  # type: ignore[attr-defined]
        elif pillow is not None and issubclass(kind, pillow.Image):
            size = value.width * value.height * len(value.getbands())  # type: ignore[attr-defined]
    return size if size <= _MAX_BYTES else 0
