"""A pass's dataset, with its code and what it reads of the process, in a form that another node can load.

It is taken in a process that starts as a local worker does. So it shows the dataset as those have it, however late in
the pass, and the training process spends no time on it. The user's own classes and functions go by value, with the
globals that they name. Installed libraries go by name, and must be on each node.
"""

import contextlib
import functools
import io
import mmap
import multiprocessing
import os
import pickle
import sys
import types
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

import lightning_dataperf
from lightning_dataperf.cache.decoders import session as decode_cache
from lightning_dataperf.introspect import kinds
from lightning_dataperf.loader.executors.dataset_copy import WorkerSetup
from lightning_dataperf.loader.executors.worker import Arrive
from lightning_dataperf.loader.remote import own_modules
from lightning_dataperf.loader.remote.messages import Failed
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.util.log import describe, size

MAX_BYTES = 1 << 30
"""Each remote worker holds a copy."""
_LOADED_EARLY = ("cv2", "numba")  # OpenCV is seeded only if it is loaded, and Numba is slow to import.


class _Snapshot(NamedTuple):
    """Each part is restored before the next, which may need it."""

    folder: str
    environment: dict[str, str]
    default_dtype: torch.dtype
    initial_seed: int
    fast_loading: bytes
    """`FastLoading` gives it to each process that starts. Unpickling it turns the kernels on."""
    cache_job: Any
    sources: dict[str, own_modules.Source]
    setup: bytes
    """Two pickles that share their objects: the `WorkerSetup`, and the user's classes that it holds."""


def send(channel: Channel, arrive: Arrive, worker_id: int) -> None:
    """A launcher's target. The bridge has the other end of `channel`."""
    try:
        channel.send(_take(arrive()[0]), block=True)
    except _TooLarge:
        advice = "Read its samples from files that each node has"
        channel.send(Failed(f"its dataset holds over {size(MAX_BYTES)} in memory. {advice}"), block=True)
    except Exception as error:
        channel.send(Failed(f"its dataset does not pickle ({describe(error)})"), block=True)


def restore(pickled: bytes) -> WorkerSetup:
    """In a remote worker. The pickle comes from the training process, through the user's cluster."""
    snapshot: _Snapshot = pickle.loads(pickled)
    with contextlib.suppress(OSError):  # Absolute paths may be all that the dataset needs.
        os.chdir(snapshot.folder)
    os.environ.update(snapshot.environment)
    torch.set_default_dtype(snapshot.default_dtype)
    torch.default_generator.manual_seed(snapshot.initial_seed)
    pickle.loads(snapshot.fast_loading)
    if snapshot.cache_job is not None:
        decode_cache.Session(snapshot.cache_job, None).start(quiet=True)
    finder = own_modules.SourceFinder(snapshot.sources)
    unpickler = pickle.Unpickler(io.BytesIO(snapshot.setup))
    setup: WorkerSetup = unpickler.load()
    finder.adopt(unpickler.load())
    return setup


def _take(setup: WorkerSetup) -> tuple[str, list[str], bytes]:
    """Our version, the modules to import beforehand, and the snapshot."""
    for module in own_modules.loaded():
        cloudpickle.register_pickle_by_value(module)
    pickler = _Pickler(file := _LimitedFile())
    pickler.dump(setup)
    pickler.dump(list(pickler.classes))
    cache = decode_cache.current()
    snapshot = _Snapshot(
        os.getcwd(),
        {name: value for name, value in os.environ.items() if name in pickler.strings},
        torch.get_default_dtype(),
        torch.initial_seed(),
        pickle.dumps(getattr(multiprocessing.current_process(), "_dataperf_fast", None)),
        cache and cache.job,
        own_modules.sources(name for name in pickler.modules if own_modules.is_own(name)),
        file.getvalue(),
    )
    libraries = [name for name in (*pickler.modules, *_LOADED_EARLY) if name in sys.modules]
    libraries = [name for name in libraries if not own_modules.is_own(name)]
    return lightning_dataperf.__version__, libraries, pickle.dumps(snapshot, protocol=5)


class _TooLarge(Exception):
    """The snapshot would take over `MAX_BYTES`."""


class _LimitedFile(io.BytesIO):
    """Stops a pickler before it has copied all of a huge dataset."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise _TooLarge
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what the pickled code names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.modules: dict[str, None] = {}
        self.classes: list[type] = []
        """The user's own."""
        self.strings: set[str] = set()
        """The constants of the user's code. Of the environment, which may hold secrets, only these variables go."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            self.strings.update(each for each in value.co_consts if isinstance(each, str))
        elif isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif isinstance(value, (type, types.FunctionType)) and value.__module__:
            self.modules[value.__module__] = None
            if isinstance(value, type) and own_modules.is_own(value.__module__):
                self.classes.append(value)
        elif isinstance(value, functools._lru_cache_wrapper) and not kinds.is_library(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode == "r":
            order = "C" if value.flags.c_contiguous else "F"  # It is a file, which each node must have.
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        elif isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > MAX_BYTES:
            raise _TooLarge  # torch would copy it first.
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
