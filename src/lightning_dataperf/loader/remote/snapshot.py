"""A pass's dataset, with its code and what it reads of the process, in a form that another node can load.

It is taken in a process that starts as a local worker does. So it shows the dataset as those have it, however late in
the pass, and the training process spends no time on it. The user's own classes and functions go by value, with the
globals that they name, and the values that they import as they run.
Installed libraries go by name, and must be on each node.
"""

import contextlib
import functools
import importlib
import io
import mmap
import multiprocessing
import os
import pickle
import re
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

import lightning_dataperf
from lightning_dataperf.cache.decoders import session as decode_cache
from lightning_dataperf.compat import lightning
from lightning_dataperf.introspect import kinds, scan
from lightning_dataperf.loader.executors.dataset_copy import WorkerSetup
from lightning_dataperf.loader.executors.worker import Arrive
from lightning_dataperf.loader.remote import own_modules
from lightning_dataperf.loader.remote.messages import Failed
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.util.log import describe, size

MAX_BYTES = 1 << 30
"""Each remote worker holds a copy."""
_LOADED_EARLY = ("cv2", "numba")  # OpenCV is seeded only if it is loaded, and Numba is slow to import.
_MADE_BY_IMPORT = ("__builtins__", "__loader__", "__path__", "__spec__")
_EXPANDED = re.compile(r"\$\{?(\w+)")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*").fullmatch  # What may be set on a node although it is not set here.
_MAX_NAMES = 16  # Of a list. A longer one is data.


class _Snapshot(NamedTuple):
    """Each part is restored before the next, which may need it."""

    folder: str
    environment: dict[str, str | None]
    """`None` for a variable that is not set."""
    default_dtype: torch.dtype
    initial_seed: int
    fast_loading: bytes
    """`FastLoading` gives it to each process that starts. Unpickling it turns the kernels on."""
    cache_job: Any
    sources: dict[str, own_modules.ModuleSource]
    outlines: dict[str, own_modules.Outline]
    setup: bytes
    """Pickles that share their objects: the user's, then values for the user's modules until there are none, and last
    the `WorkerSetup`, which scans all of those as it is unpickled."""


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
    for name, text in snapshot.environment.items():
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text
    torch.set_default_dtype(snapshot.default_dtype)
    torch.default_generator.manual_seed(snapshot.initial_seed)
    pickle.loads(snapshot.fast_loading)
    if snapshot.cache_job is not None:
        decode_cache.Session(snapshot.cache_job, None).start(quiet=True)
    own_modules.SourceFinder(snapshot.sources, snapshot.outlines)
    unpickler = pickle.Unpickler(io.BytesIO(snapshot.setup))
    unpickler.load()
    while values := unpickler.load():
        for (module, name), value in values.items():
            vars(sys.modules[module])[name] = value
    setup: WorkerSetup = unpickler.load()
    return setup


def _take(setup: WorkerSetup) -> tuple[str, list[str], bytes]:
    """Our version, the modules to import beforehand, and the snapshot."""
    for module in own_modules.loaded():
        cloudpickle.register_pickle_by_value(module)
    pickler = _SnapshotPickler(file := _LimitedFile(), setup.fetcher.scan.names)
    pickler.dump((setup.fetcher.dataset, setup.fetcher.collate_fn, setup.worker_init_fn))
    while values := pickler.take_module_values():
        pickler.dump(values)
    pickler.dump({})
    pickler.dump(setup)
    own = [name for name in pickler.modules if own_modules.is_own(name)]
    sources = own_modules.sources(own)
    cache = decode_cache.current()
    snapshot = _Snapshot(
        os.getcwd(),
        {name: os.environ.get(name) for name in pickler.variables},
        torch.get_default_dtype(),
        torch.initial_seed(),
        pickle.dumps(getattr(multiprocessing.current_process(), "_dataperf_fast", None)),
        cache and cache.job,
        sources,
        own_modules.outlines({*own, *sources}),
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


class _Globals:
    """Unpickles as the module's own dict, so that a function sees what is assigned to its module."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self._module,)


class _SnapshotPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what the pickled code names."""

    def __init__(self, file: io.BytesIO, scanned: set[str]) -> None:
        """`scanned` has the names in the code that loads."""
        super().__init__(file, protocol=5)
        self._scanned = scanned
        self._trainer_types = tuple(kind for kind in lightning.hub_types() if kind.__name__ == "Trainer")
        self.modules: dict[str, None] = {}
        self.variables: set[str] = set()
        """Of the environment, which may hold secrets, only these go."""
        self._environment = set(os.environ)
        self._names = {"__getattr__"}
        self._imports: set[str] = set()
        """The modules that the code imports as it runs."""
        self._read: set[str] = set()
        """Those of them that have not been imported yet, and whose source we have looked through."""
        self._classes: dict[tuple[str, str], Any] = {}
        """The user's own. A batch that holds an instance is pickled by its class's name."""
        self._taken: set[tuple[str, str]] = set()
        self._is_own = functools.cache(own_modules.is_own)

    def take_module_values(self) -> dict[tuple[str, str], Any]:
        """Those that are yet to be pickled, by module and name. Pickling them may show that more are needed."""
        found, known = dict(self._classes), None
        while known != (known := len(self._imports) + len(self._names)):
            for module in sorted(self._imports):
                found |= self._follow(module)
        found = {key: value for key, value in found.items() if key not in self._taken}
        self._taken.update(found)
        self._note_variables(found.values())
        return found

    def _follow(self, module: str) -> dict[tuple[str, str], Any]:
        """The values that the code may take from a module that it imports."""
        if (values := own_modules.values_of(module)) is None:
            if module not in self._read and module not in sys.modules and (unimported := own_modules.code_of(module)):
                self._note_code(*unimported)
            self._read.add(module)
            return {}
        self.modules[module] = None
        names = set(_sendable(values))
        if f"{module}.*" not in self._imports and self._scanned.isdisjoint(scan.COMPUTES_NAMES):
            names &= self._names
        modules = {name for name in names if own_modules.is_own_module(values[name])}
        self._imports.update(values[name].__name__ for name in modules)
        return {(module, name): values[name] for name in sorted(names - modules)}

    def _note_code(self, outer: types.CodeType, package: str | None) -> None:
        for code in own_modules.nested(outer):
            self._names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
            self._imports.update(own_modules.imported_by(code, package))
            self._note_variables(code.co_consts)

    def _note_variables(self, values: Iterable[Any]) -> None:
        """Text names a variable by being its name, or as `os.path.expandvars` reads it."""
        for value in values:
            for text in value[:_MAX_NAMES] if type(value) in (tuple, list) else (value,):
                if type(text) is str:
                    names = (text, *_EXPANDED.findall(text))
                    self.variables.update(name for name in names if name in self._environment or _VARIABLE(name))

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if (reduced := super().reducer_override(function)) is NotImplemented:
            return reduced
        scope, code = function.__globals__, function.__code__
        self._note_code(code, scope.get("__package__"))
        self._note_variables(scope.get(name) for each in own_modules.nested(code) for name in each.co_names)
        self._note_variables([function.__defaults__, *(function.__kwdefaults__ or {}).values()])
        self._note_variables(map(kinds.cell_contents, function.__closure__ or ()))
        if own_modules.values_of(module := scope.get("__name__", "")) is not scope:
            return reduced
        self.modules[module] = None
        make, arguments, *rest = reduced  # The one dict among the arguments is the function's globals.
        return make, tuple(_Globals(module) if type(each) is dict else each for each in arguments), *rest

    def reducer_override(self, value: Any) -> Any:
        if self._is_own(type(value).__module__):
            self._note_variables(getattr(value, "__dict__", {}).values())
        if isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
            if own_modules.is_own_module(value):
                self._note_variables((values := _sendable(vars(value))).values())
                return importlib.import_module, (value.__name__,), values, None, None, _fill
        elif isinstance(value, (type, types.FunctionType)) and value.__module__:
            self.modules[value.__module__] = None
            if isinstance(value, types.FunctionType):
                return self._reduce_function(value)
            if self._is_own(value.__module__):
                self._note_variables(vars(value).values())
                if own_modules.values_of(value.__module__) is not None and value.__qualname__.isidentifier():
                    self._classes[value.__module__, value.__qualname__] = value
        elif isinstance(value, self._trainer_types):  # It holds the whole run. A datamodule's method leads here.
            progress = self._scanned.intersection(lightning.PROGRESS_PROPERTIES)
            return types.SimpleNamespace, (), {name: getattr(value, name) for name in progress if hasattr(value, name)}
        elif isinstance(value, functools._lru_cache_wrapper) and not kinds.is_library(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode == "r":
            order = "C" if value.flags.c_contiguous else "F"  # It is a file, which each node must have.
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        elif isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > MAX_BYTES:
            raise _TooLarge  # torch would copy it first.
        return super().reducer_override(value)


def _sendable(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in _MADE_BY_IMPORT}


def _fill(module: types.ModuleType, values: dict[str, Any]) -> None:
    vars(module).update(values)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(sys.modules[module])


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
