"""What a stack is doing: which stage of loading, and in which line of the user's code."""

import itertools
import re
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from lightning_dataperf.compat import lightning
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.sampling import source, transforms
from lightning_dataperf.measure.sampling.sampler import THREAD_NAME
from lightning_dataperf.measure.sampling.source import Frame, Location, Position
from lightning_dataperf.measure.sampling.thread_clock import Waiter, is_running
from lightning_dataperf.util import locks

DATASET_STAGES = ("read", "decode", "transform")
_T = TypeVar("_T")
_MAX_MEMOISED = 4096
_IN_VIDEO = Location(call="DALIVideoDataModule")

# The stages of torch's functions. Ours have labels. The innermost frame that has a stage gives the stack's.
_TORCH = {
    "__next__": "other",
    "_next_index": "sampler",
    **dict.fromkeys(("__iter__", "_get_iterator", "_reset", "_shutdown_workers", "__del__"), "start"),
    **dict.fromkeys(("_get_data", "_try_get_data", "_pin_memory_loop", "do_one_step"), "receive"),
    "_try_put_index": "transport",
    "pin_memory": "transfer",
}
_TORCH_MODULES = ("torch.utils.data.dataloader", "torch.utils.data._utils.", "torchdata.stateful_dataloader.")
# The stage of these functions depends on which call they are making. The second value is the default.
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
    r"|nibabel|pydicom|torchcodec|numcodecs)\.|(numpy|torch|torchaudio|librosa)\.([\w.]+\.)?load\b",
    re.IGNORECASE,
)
_READERS = re.compile(
    r"(^|\.)(open|read(into|lines?|_bytes|_text)?|pread|l?stat|listdir|scandir|walk|r?glob|fromfile)$"
    r"|^(socket|ssl|http|urllib3?|requests|botocore|fsspec|sqlite3|lmdb|h5py)\."
)
_ADDRESS_PARSERS = ("pathlib", "urllib.parse")  # Parsing a path or a URL is not decoding a sample.
_HDF5_READ = "h5py._hl.dataset.__getitem__"
_TOKENIZERS = re.compile(r"tokeniz|\.encode_batch", re.IGNORECASE)

labels.stage("idle")(locks.lock)  # Another process is loading this sample, and is sampled there.


class Activity(NamedTuple):
    """What a thread is doing: a stage of loading, and the line of the user's code."""

    stage: str
    location: Location = Location()
    parked: bool = False
    """Waiting for another thread or process."""
    builder: str | None = None
    """During start-up, the line of a library's dataset that is being built."""
    computes_while_asleep: bool = False
    """It waits for threads that have no Python stack, as those of a tokenizer or a video decoder."""
    draws: bool = False
    """Whether the function to blame names a source of random numbers."""
    path: tuple[str, ...] = ()


class StackMemo(Generic[_T]):
    """Memoises a function of a stack, since the same few stacks come up again and again."""

    def __init__(self, describe: Callable[[list[Any]], _T]) -> None:
        self._describe = describe
        self._results: dict[tuple[int, ...], tuple[_T, object]] = {}

    def __call__(self, stack: list[Frame] | list[Position]) -> _T:
        # Hashing code objects is slow, so the key has their IDs, and the value keeps them alive. Both are flat, since
        # keeping many containers would bring on a full garbage collection, which in a worker copies the parent's heap.
        codes = [each[0] for each in stack]
        key = (*map(id, codes), *[each[1] for each in stack])
        if (known := self._results.get(key)) is None:
            if len(self._results) >= _MAX_MEMOISED:
                self._results.clear()
            known = self._results[key] = (self._describe(stack), codes)
        return known[0]


def loading(stack: list[Frame]) -> Activity:
    """What a stack that is fetching a batch is doing."""
    stage, below, in_our_code = None, stack, False
    for number, frame in enumerate(stack):
        if found := _stage_of(frame):
            stage, below, in_our_code = found, stack[number + 1 :], frame.is_ours
    parked = is_parked(stack)
    if stage == "idle":
        return Activity("idle", parked=True)
    if stage in labels.OWN_WORK or _in_a_cache(stack, stage):
        own = "dataperf" if stage == "dataperf" else "cache"
        return Activity(own, path=(own,))
    if stage == "receive" and parked:
        return Activity("workers", parked=True)
    if stage in ("video_read", "video_decode"):
        stage = stage.removeprefix("video_")
        return Activity(stage, _IN_VIDEO, parked, computes_while_asleep=stage == "decode", path=(stage,))
    if in_our_code and stage in ("start", "other", "receive") and not any(frame.is_users for frame in below):
        stage = {"other": "dataperf", "receive": "transport"}.get(stage, stage)
        return Activity(stage, parked=parked, path=(stage,))
    location, path = source.locate(below), source.path(below)
    if stage in ("dataset", "collate") and any(frame.imports for frame in below):
        return Activity("import", location, path=(*path, "import"))
    if stage == "dataset" or (stage in ("other", None) and location.where):
        stage, root = dataset_stage(below, location), "dataset"
    else:
        stage = root = "transport" if stage == "receive" else stage or "other"
    if stage == "sampler" and not location.where:  # The outermost is always `BatchSampler`, which only groups.
        inner = (frame.name for frame in reversed(below) if frame.module.startswith("torch.utils.data."))
        location = Location(call=next(inner, location.call))
    tokenizes = stage != "read" and not parked and any(map(_TOKENIZERS.search, path[-2:]))
    draws = any(transforms.draws(below[number].code) for number in source.user_frames(below)[-1:])
    return Activity(stage, location, parked, None, tokenizes, draws, (root, *path))


def _in_a_cache(stack: list[Frame], stage: str | None) -> bool:
    """Whether one of our caches is serving or storing, and not asking the dataset for a sample."""
    inside = list(itertools.dropwhile(lambda frame: frame.code not in labels.cache, stack))
    loads = any(frame.is_users or (frame.function == "__getitem__" and not frame.is_ours) for frame in inside)
    return stage == "cache_write" or (bool(inside) and not loads)


def dataset_stage(stack: list[Frame], location: Location) -> str:
    """Reading, decoding, or anything else, by the names in the user's innermost frame and below it."""
    if location.decoder and location.decoder != "PIL.ImageFile.load":  # Pillow's also reads the file.
        return "decode"
    below = stack[(source.user_frames(stack) or [0])[-1] :]
    names = [f"{frame.module}.{frame.function}" for frame in below[1:]] + [location.call or ""]
    if below and (innermost := source.call_in(below[-1])):
        names.append(innermost)
    if any(frame.module.startswith(_ADDRESS_PARSERS) for frame in below):
        return "read" if any(map(_READERS.search, names)) else "transform"
    if _HDF5_READ in names:  # Its C code reads and decompresses. The time that it is asleep still counts as reading.
        return "decode"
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


class HelperThreads:
    """Finds the thread that does the work while the sampled one is parked, as in a thread pool."""

    def __init__(self, target: int) -> None:
        self._target, self._turn = target, 0
        self._loading = StackMemo(loading)

    def working_for(self, waiting: Activity) -> tuple[Activity, Waiter]:
        """The activity of the thread that `waiting` waits for, and that thread. With none, `waiting` itself."""
        doing, helper = self._find(waiting) if waiting.parked else (waiting, None)
        return doing, Waiter(helper, doing.stage in (*DATASET_STAGES, "collate"))

    def _find(self, waiting: Activity) -> tuple[Activity, int | None]:
        found: dict[int, list[tuple[Activity, int]]] = {}
        for thread in threading.enumerate():
            if thread.ident and thread.native_id and thread.ident != self._target and thread.name != THREAD_NAME:
                stack = source.stack_of(thread.ident)
                if stack and (match := self._match(waiting, stack, thread.native_id)):
                    found.setdefault(match[0], []).append((match[1], thread.native_id))
        if not found:
            return waiting, None
        self._turn += 1
        best = found[max(found)]
        return best[self._turn % len(best)]

    def _match(self, waiting: Activity, stack: list[Frame], native_id: int) -> tuple[int, Activity] | None:
        """If `waiting` may be waiting for this thread: how likely that is, and what the thread is doing."""
        doing = self._loading(stack)
        if waiting.stage in ("workers", "idle"):
            moves_batches = doing.stage in ("transport", "transfer") and not doing.parked and is_running(native_id)
            return (1, doing) if moves_batches else None
        if doing.stage == "workers":  # A prefetching thread, which has the DataLoader.
            return 1, doing
        if doing.parked or doing.stage in ("transport", "idle"):
            return None
        in_pool = any(frame.module in ("concurrent.futures.thread", "multiprocessing.pool") for frame in stack)
        if doing.location != _IN_VIDEO and not any(frame.is_users for frame in stack):
            if not (in_pool and doing.location.where):
                return None
            inside = doing.location.inside or waiting.location.inside
            call, decoder = doing.location.call or waiting.location.call, doing.location.decoder
            doing = doing._replace(location=waiting.location._replace(call=call, decoder=decoder, inside=inside))
        doing = doing._replace(path=waiting.path[:1] + doing.path[1:] if len(doing.path) > 1 else doing.path)
        keeps_stage = waiting.stage in ("collate", "sampler", "transfer", "start")
        return 2 + in_pool, doing._replace(stage=waiting.stage) if keeps_stage else doing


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
