"""What a stack is doing: which stage of loading, and in which line of the user's code."""

import itertools
import re
import threading
from collections.abc import Callable
from types import FrameType
from typing import Generic, NamedTuple, TypeVar

from lightning_dataperf.compat import lightning
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling import footprint, frames, source
from lightning_dataperf.measure.sampling.meter import is_running
from lightning_dataperf.measure.sampling.sampler import THREAD_NAME
from lightning_dataperf.measure.sampling.source import Frame, Place
from lightning_dataperf.util import locks

_T = TypeVar("_T")
_MAX_KNOWN = 4096
_IN_VIDEO = Place(call="DALIVideoDataModule")

# The innermost of these in a stack says which stage it is in. "dataset" and "receive" are refined further down.
_TORCH = {
    "__next__": "other",
    "_next_index": "sampler",
    **dict.fromkeys(("__iter__", "_get_iterator", "_reset", "_shutdown_workers", "__del__"), "start"),
    **dict.fromkeys(("_get_data", "_try_get_data", "_pin_memory_loop", "do_one_step"), "receive"),
    "_try_put_index": "transport",
    "pin_memory": "transfer",
}
_TORCH_MODULES = ("torch.utils.data.dataloader", "torch.utils.data._utils.", "torchdata.stateful_dataloader.")
_BY_CALL: dict[str, tuple[dict[str | None, str], str]] = {
    "fetch": ({"self.collate_fn": "collate"}, "dataset"),
    "_worker_loop": ({"index_queue.get": "idle", "data_queue.put": "transport", None: "transport"}, "start"),
}
_PARKED_MODULES = frozenset(
    {"threading", "queue", "selectors", "subprocess", "concurrent.futures._base", "concurrent.futures.thread"}
    | {"multiprocessing.pool", "multiprocessing.popen_fork", "multiprocessing.synchronize"}
)
_DECODERS = re.compile(
    r"decod|decompress|pars(e|ing)|unpickl|imread|loadtxt|read_(csv|json|parquet|image|video)|ImageFile|ImagePlugin"
    r"|PIL\.Image\.open|\b(json|pickle|zlib|gzip|bz2|lzma|zipfile|xml|yaml|csv|av|decord|soundfile|tifffile|imageio"
    r"|nibabel|pydicom|torchcodec)\.|(numpy|torch|torchaudio|librosa)\.([\w.]+\.)?load\b",
    re.IGNORECASE,
)
_READERS = re.compile(
    r"(^|\.)(open|read(into|lines?|_bytes|_text)?|pread|l?stat|listdir|scandir|walk|r?glob|fromfile)$"
    r"|^(socket|ssl|http|urllib3?|requests|botocore|fsspec|sqlite3|lmdb|h5py)\."
)

labels.stage("idle")(locks.lock)  # Another process is loading this sample, and is sampled there.


class Activity(NamedTuple):
    stage: str
    place: Place = Place()
    parked: bool = False
    """Waiting for another thread or process."""

    @property
    def computes_while_asleep(self) -> bool:
        """Video is decoded by threads that have no Python stack."""
        return self.stage == "decode" and self.place == _IN_VIDEO


class Known(Generic[_T]):
    """Remembers what `describe` said of each stack, since the same few come up again and again."""

    def __init__(self, describe: Callable[[list[Frame]], _T]) -> None:
        self._describe = describe
        self._known: dict[tuple[tuple[int, int], ...], tuple[_T, list[Frame]]] = {}

    def __call__(self, stack: list[Frame]) -> _T:
        key = tuple([(id(frame.code), frame.offset) for frame in stack])  # Hashing code objects is slow.
        if key not in self._known:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[key] = (self._describe(stack), stack)
        return self._known[key][0]


def stack_of(thread: int) -> list[Frame]:
    return source.frozen(frames.of(thread))


def loading(stack: list[Frame]) -> Activity:
    stage, below = None, stack
    for number, frame in enumerate(stack):
        if found := _stage_of(frame):
            stage, below = found, stack[number + 1 :]
    parked = is_parked(stack)
    if stage == "receive":
        return Activity("workers", parked=True) if parked else Activity("transport", source.place(below))
    if stage == "idle":
        return Activity("idle", parked=True)
    if stage in ("video_read", "video_decode"):
        return Activity(stage.removeprefix("video_"), _IN_VIDEO, parked)
    place = source.place(below)
    if stage == "dataset" or (stage in ("other", None) and place.where):
        stage = work_in(below, place)
    return Activity(stage or "other", place, parked)


def work_in(stack: list[Frame], place: Place) -> str:
    """Reading, decoding, or anything else, by the names in the user's innermost frame and below it."""
    below = stack[(source.owners(stack) or [0])[-1] :]
    names = [f"{frame.module}.{frame.function}" for frame in below[1:]] + [place.call or ""]
    if below and (innermost := source.call_in(below[-1])):
        names.append(innermost)
    if any(_READERS.search(name) for name in names[-1:]) and not _DECODERS.search(names[-1]):
        return "read"
    owner = [frame.function if frame.is_users else f"{frame.module}.{frame.function}" for frame in below[:1]]
    if any(map(_DECODERS.search, [*names, *owner])):
        return "decode"
    return "read" if any(map(_READERS.search, names)) else "transform"


def is_parked(stack: list[Frame]) -> bool:
    if not stack:
        return True
    module, function = stack[-1].module, stack[-1].function
    if stack[-1].code in labels.parked:
        return True
    return module in _PARKED_MODULES or (module == "multiprocessing.connection" and function in ("wait", "_poll"))


class Helpers:
    """Finds the thread that does the work while the one that we watch is parked."""

    def __init__(self, target: int) -> None:
        self._target, self._turn = target, 0
        self._loading = Known(loading)

    def behind(self, waiting: Activity) -> tuple[Activity, int | None]:
        """The helper's activity and native ID; with no helper, `waiting` itself."""
        if not waiting.parked:
            return waiting, None
        found: dict[int, list[tuple[Activity, int]]] = {}
        for thread in threading.enumerate():
            if thread.ident and thread.native_id and thread.ident != self._target and thread.name != THREAD_NAME:
                stack = stack_of(thread.ident)
                if stack and (fit := self._fit(waiting, stack, thread.native_id)):
                    found.setdefault(fit[0], []).append((fit[1], thread.native_id))
        if not found:
            return waiting, None
        self._turn += 1
        best = found[max(found)]
        return best[self._turn % len(best)]

    def _fit(self, waiting: Activity, stack: list[Frame], native_id: int) -> tuple[int, Activity] | None:
        doing = self._loading(stack)
        if waiting.stage in ("workers", "idle"):
            carries = doing.stage in ("transport", "transfer") and not doing.parked and is_running(native_id)
            return (1, doing) if carries else None
        if doing.stage == "workers":  # A prefetching thread, which has the DataLoader.
            return 1, doing
        if doing.parked or doing.stage in ("transport", "idle"):
            return None
        in_pool = any(frame.module in ("concurrent.futures.thread", "multiprocessing.pool") for frame in stack)
        if doing.place != _IN_VIDEO and not any(frame.is_users for frame in stack):
            if not (in_pool and doing.place.where):
                return None
            doing = doing._replace(place=waiting.place._replace(call=doing.place.call or waiting.place.call))
        keeps_stage = waiting.stage in ("collate", "sampler", "transfer", "start")
        return 2 + in_pool, doing._replace(stage=waiting.stage) if keeps_stage else doing


class Sample(NamedTuple):
    key: int | str | None
    batch_size: int
    iterable: bool
    cached: bool = False
    decoded_bytes: int = 0


def sample_in(live: list[FrameType], fetch: labels.Fetch | None, weigh: bool) -> Sample | None:
    """Which sample a stack is loading: as our loader publishes in `fetch`, or from the variables of torch's fetcher."""
    inner = list(itertools.takewhile(lambda frame: not _fetches(frame), live))
    if len(inner) == len(live):
        return None
    frame = live[len(inner)]
    if labels.stage_of(frame.f_code):
        if fetch is None:
            return None
        index, size = fetch.index, fetch.batch_size
    else:
        names = frames.variables(frame)
        if "Iterable" in type(names.get("self")).__name__:
            return Sample(None, 1, True)
        index, size = names.get("possibly_batched_index"), 1
        if getattr(names.get("self"), "auto_collation", False):
            index, size = None, len(index) if isinstance(index, (list, tuple)) else 1
    if index is None:
        index = _index_within([frame, *inner[::-1]])
    cached = any(other.f_code in labels.cache for other in inner)
    return Sample(_plain(index), size, False, cached, footprint.decoded_bytes(inner) if weigh else 0)


def _fetches(frame: FrameType) -> bool:
    if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
        return True
    return labels.stage_of(frame.f_code) == "dataset"


def _index_within(live: list[FrameType]) -> object:
    """The loop variable of the loader, or of a `Subset`. The user's own parameter may have been assigned to."""
    for caller, frame in itertools.pairwise(live):
        if not str(frame.f_globals.get("__name__")).startswith("torch.utils.data.") or (
            frame.f_code.co_name == "__getitem__"
        ):
            if frame.f_code.co_name != "__getitems__":
                names = frames.variables(caller)
                return names.get("idx")
            inner = (other for other in live if other.f_code.co_name == "__getitem__" and other.f_code.co_argcount > 1)
            return next((frames.variables(other).get(other.f_code.co_varnames[1]) for other in inner), None)
    return None


def _plain(index: object) -> int | str | None:
    if type(index).__module__ == "numpy" and hasattr(index, "__index__") and not getattr(index, "shape", None):
        return int(index.__index__())
    if type(index) in (str, tuple) and all(type(part) in (str, int) for part in index):  # type: ignore[attr-defined]
        return str(index)[:200]
    return index if type(index) is int else None


def _stage_of(frame: Frame) -> str | None:
    module, function = frame.module, frame.function
    if labelled := labels.stage_of(frame.code):
        return labelled
    if module.startswith(_TORCH_MODULES):
        if function in _BY_CALL:
            by_call, otherwise = _BY_CALL[function]
            return by_call.get(source.call_in(frame), otherwise)
        if function in ("__init__", "_reset") and source.call_in(frame) == "iter" and "_utils" not in module:
            return "sampler"
        return _TORCH.get(function)
    if (module, function) == ("multiprocessing.queues", "_feed"):
        return "transport"
    return lightning.LOADING_STAGES.get(function) if frame.package in lightning.PACKAGES else None
