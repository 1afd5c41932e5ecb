"""The dataset scan: a bounded walk over what loading a batch can reach, for what running the dataset cannot show.

It covers attributes, containers and closures, and the globals that the user's own code names. It never enters an
installed library's modules.
"""

import array as arrays
import builtins
import collections
import contextlib
import contextvars
import functools
import gc
import inspect
import io
import mmap
import os
import sys
import time
import types
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import data

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.torch import LOADER_ITERATORS, write_count
from lightning_dataperf.introspect import bytecode, kinds
from lightning_dataperf.introspect.arrays import HeldArray
from lightning_dataperf.introspect.watch import MISSING, SCALARS, Attributes, Cell, Items, Records, Watch
from lightning_dataperf.util import garbage, generators
from lightning_dataperf.util.batch import slot_names

COMPUTES_NAMES = ("getattr", "vars", "__dict__")
"""Code that names one of these may read any attribute."""
MAX_OBJECTS = 5000
MAX_CPU_S = 0.5  # A backstop. The limits on size come first, so that the result does not depend on the machine.
_SAMPLED_MEMBERS, _MAX_MEMBERS = 16, 200_000
_SPARSER = 6  # For the types in a longer list. Members that lie apart take several times as long to read.
_SELDOM = 1000  # The cost of a cell that is checked between passes, and otherwise only when there is time.
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_NOT_LOADING = frozenset({"__init__", "__post_init__", "__new__", "__repr__", "__del__", "__annotate_func__"})
_INDEXING_ONLY = frozenset(
    {data.TensorDataset, data.Subset, data.ConcatDataset, data.default_collate.__code__, data.default_convert.__code__}
)


@dataclass
class DatasetScan:
    """What the scan found. Each text names the place, for a message to the user."""

    cells: list[Cell] = field(default_factory=list)
    watch: Watch = field(default_factory=lambda: Watch(()))
    """Over `cells`, and so not over the contents of `arrays`."""
    arrays: list[HeldArray] = field(default_factory=list)
    own_objects: dict[int, Any] = field(default_factory=dict)
    """The user's objects and sentinels, by `id`. In a batch, a copy of one would not be the same."""
    generators: list[Any] = field(default_factory=list)
    generator_labels: list[str] = field(default_factory=list)
    code: set[Any] = field(default_factory=set)
    """The code objects of the functions that it reached, and the classes of the callables and datasets."""
    names: set[str] = field(default_factory=set)
    """Every global and attribute name in the user's loading code."""
    settings: dict[str, str] = field(default_factory=dict)
    """Plain globals and class attributes, which pickling does not carry to a spawned worker."""
    unshareable: str | None = None
    iterator: str | None = None
    shared: str | None = None
    """Something that other processes see, so that loading a sample twice may leave a trace."""
    coordinates: str | None = None
    """Something through which the workers wait for each other, or share out work."""
    library: str | None = None
    """A package other than torch, NumPy and the standard library, which may have state that we do not see."""
    members: int = 0
    """Of its containers. A forked worker ends up with a copy of each that it reads."""
    only_indexes: bool = True
    """Whether it is only torch's own datasets over tensors, so that no other code runs and nothing is drawn."""


@garbage.paused()
def scan_dataset(dataset: object, collate_fn: object) -> DatasetScan:
    return _Scanner().run([(dataset, type(dataset).__name__), (collate_fn, "collate_fn")])


@garbage.paused()
def find_generators(roots: list[tuple[object, str]], closed: list[object]) -> dict[str, Any]:
    """Those that `roots` reach without entering `closed`, by names that another process arrives at too."""
    scanner, counts = _Scanner(), collections.Counter[str]()
    scanner._seen.update((id(value), (value, True)) for value in closed)
    found, named = scanner.run(roots), {}
    for label, generator in zip(found.generator_labels, found.generators, strict=True):
        named[f"{label} {counts[label]}"] = generator
        counts[label] += 1
    return named


class _Scanner:
    """Breadth first, so that what is near the dataset is found before any limit is reached."""

    def __init__(self) -> None:
        self._found = DatasetScan()
        self._cells = self._found.cells
        self._queue: collections.deque[tuple[Any, str, bool]] = collections.deque()
        self._seen: dict[int, tuple[Any, bool]] = {}
        self._hub_types = lightning.hub_types()
        self._hubs: list[tuple[Any, set[str]]] = []
        self._files: list[tuple[Any, str]] = []
        self._tables: tuple[str, ...] = ()
        """The labels of the user's pandas tables, whose arrays hold the user's data and no library's scratch state."""
        self._visits_left = MAX_OBJECTS
        self._deadline = time.thread_time() + MAX_CPU_S

    def run(self, roots: list[tuple[object, str]]) -> DatasetScan:
        found = self._found
        for root, label in roots:
            self._push(root, label, True)
        self._drain()
        if "seek" not in found.names:  # Code that never seeks reads on from wherever the last sample ended.
            self._cells += [Cell(f"the position in {label}", True, _position(file)) for file, label in self._files]
        if found.names & {"environ", "getenv"}:
            self._variable("os.environ", False, lambda: hash(tuple(os.environ.items())), _SELDOM)
        found.only_indexes &= found.code <= _INDEXING_ONLY
        found.watch = Watch(self._cells)
        return found

    def _push(self, value: Any, label: str, own: bool) -> None:
        """A container that a library holds is visited again if the user's code turns out to hold it too."""
        if type(value) not in SCALARS and value is not MISSING:
            seen = self._seen.get(id(value))
            if seen is None or (own and not seen[1] and type(value) in _CONTAINERS):
                self._seen[id(value)] = (value, own)
                self._queue.append((value, label, own))

    def _drain(self) -> None:
        while self._queue:
            self._empty_queue()
            for hub, followed in self._hubs:
                for name in sorted(self._found.names - followed):
                    followed.add(name)
                    (self._module_attribute if isinstance(hub, types.ModuleType) else self._hub_attribute)(hub, name)

    def _empty_queue(self) -> None:
        while self._queue:
            self._visits_left -= 1
            if self._visits_left < 0 or (self._visits_left % 64 == 0 and time.thread_time() > self._deadline):
                self._visits_left = 0
                self._queue.clear()
                self._left_out()
                return
            try:
                self._visit(*self._queue.popleft())
            except Exception:  # Proxies and the like can refuse even `isinstance`.
                self._left_out()

    def _left_out(self) -> None:
        self._found.only_indexes = False

    def _visit(self, value: Any, label: str, own: bool) -> None:
        found = self._found
        if isinstance(value, generators.TYPES):
            if generators.is_held(value):
                found.generators.append(value)
                found.generator_labels.append(label)
        elif what := kinds.unshareable(value):
            found.unshareable = found.unshareable or f"`{label}` is {what}"
        elif isinstance(value, LOADER_ITERATORS):
            found.iterator = found.iterator or label
        elif isinstance(value, types.ModuleType):
            if self._is_users(value.__name__):
                self._hubs.append((value, set()))
        elif isinstance(value, self._hub_types):
            self._hubs.append((value, set()))
        elif type(value) is object:
            found.own_objects[id(value)] = value
        elif kinds.is_settled(value):
            if kinds.is_shared(value):
                self._note_shared(label)
            if what := kinds.coordinates(value):
                found.coordinates = found.coordinates or f"`{label}` is {what}"
        elif isinstance(value, torch.Tensor):
            self._tensor(value, label, own)
        elif isinstance(value, np.ndarray):
            self._array(value, label, own)
        elif isinstance(value, (arrays.array, bytearray)):
            self._buffer(label, own, lambda: value, memoryview(value).nbytes)
        elif isinstance(value, contextvars.ContextVar):
            self._variable(label, own, functools.partial(value.get, None))
        elif isinstance(value, (io.IOBase, mmap.mmap)):
            if own and (isinstance(value, mmap.mmap) or kinds.descriptor(value) not in (0, 1, 2)):
                self._files.append((value, label))
        elif not self._code(value, label, own):
            self._object(value, label, own)

    def _is_users(self, module_name: str | None) -> bool:
        """Notes the library, if it is one."""
        if not kinds.is_library(module_name):
            return True
        if (package := kinds.package_of(module_name)) not in ("torch", "numpy", kinds.OUR_PACKAGE):
            self._found.library = self._found.library or (None if package in sys.stdlib_module_names else package)
        return False

    def _note_shared(self, label: str) -> None:
        self._found.shared = self._found.shared or f"`{label}` is shared between processes"

    def _tensor(self, tensor: torch.Tensor, label: str, own: bool) -> None:
        if tensor.device.type != "cpu":
            self._found.unshareable = self._found.unshareable or f"`{label}` is a tensor on {tensor.device}"
            return
        self._found.only_indexes &= type(tensor) is torch.Tensor and not tensor.requires_grad
        if tensor.requires_grad:  # A worker that was started without gradients must not serve a pass with them.
            self._cells.append(Cell("the gradient mode", False, torch.is_grad_enabled))
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return
        if tensor.is_shared() and own:
            self._note_shared(label)
            return
        if not tensor.is_inference():
            self._cells.append(Cell(label, own, functools.partial(write_count, tensor)))
        if not tensor.is_shared():  # Writes through `.data` or `.numpy()` leave that count as it was.
            self._found.arrays.append(HeldArray(label, own, tensor))

    def _array(self, array: np.ndarray, label: str, own: bool) -> None:
        own = own or label.startswith(self._tables)
        if array.dtype.hasobject:  # Its bytes are the addresses of its members.
            self._buffer(label, own, array.tobytes, array.nbytes)
            self._members(array.ravel().tolist(), label, own)
        elif not kinds.is_shared_mapping(array):
            self._found.arrays.append(HeldArray(label, own, np.asarray(array)))
        elif own and array.flags.writeable:
            self._note_shared(label)

    def _buffer(self, label: str, own: bool, read: Callable[[], Any], size: int) -> None:
        self._found.only_indexes = False
        self._variable(label, own, lambda: zlib.crc32(read()), Cell.cost + size // 200)

    def _code(self, value: Any, label: str, own: bool) -> bool:
        """Visit a function, class or wrapper of one. False for anything else."""
        parts: tuple[Any, ...] = ()
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)):
            self._found.only_indexes = False
            parts = (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, functools.partial):
            parts = (value.func, value.args, value.keywords)
        elif isinstance(value, (staticmethod, classmethod)):
            parts = (value.__func__,)
        elif isinstance(value, property):
            parts = (value.fget,)
        elif hasattr(type(value), "cache_info"):
            self._cells.append(Cell(f"{label}.cache_info()", own, lambda: value.cache_info().currsize))
            parts = (value.__wrapped__,)
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()) and not self._is_users(_module(value)):
            parts = (value.__wrapped__,)  # A compiled function, as numba's is, holds the whole compiler.
        else:
            return False
        for part in parts:
            self._push(part, label, own)
        return True

    def _function(self, function: types.FunctionType) -> None:
        own = self._is_users(function.__globals__.get("__name__"))
        self._found.code.add(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._variable(name, own, functools.partial(kinds.cell_contents, cell))
        if not own:
            return
        reloaded = Cell(f"the code of {function.__name__}", True, functools.partial(getattr, function, "__code__"))
        reloaded.cost = _SELDOM  # A notebook's reload replaces it in place.
        self._cells.append(reloaded)
        self._push(function.__defaults__, f"a default of {function.__name__}", True)
        self._push(function.__kwdefaults__, f"a default of {function.__name__}", True)
        global_names, names, imports = bytecode.names(function.__code__)
        self._found.names |= names
        for name in global_names:
            self._member(function.__globals__, name, name)
        package = function.__globals__.get("__package__")
        for name in imports:  # Inside the function, by an absolute name or a relative one.
            for module in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                self._push(sys.modules.get(module), module, True)

    def _member(self, namespace: Any, name: str, label: str) -> None:
        """A name in a module or class."""
        value = namespace.get(name, MISSING)
        if value is MISSING and hasattr(builtins, name):
            return
        code = isinstance(value, (types.FunctionType, type, types.ModuleType))
        self._variable(label, True, functools.partial(namespace.get, name, MISSING), _SELDOM if code else Cell.cost)
        if not code and (text := kinds.plain_text(value)) is not None:
            self._found.settings[label] = text

    def _module_attribute(self, module: types.ModuleType, name: str) -> None:
        """Through the user's own modules, follow the attributes that the code names, or all if it computes names."""
        for attribute in list(vars(module)) if name in COMPUTES_NAMES else [name]:
            if attribute in vars(module) and not attribute.startswith("__"):
                self._member(vars(module), attribute, f"{module.__name__}.{attribute}")

    def _variable(self, label: str, own: bool, read: Any, cost: int = Cell.cost) -> None:
        self._cells.append(Cell(label, own, read))
        self._cells[-1].cost = cost
        self._push(read(), label, own)

    def _class(self, kind: type) -> None:
        if issubclass(kind, self._hub_types):
            return
        for base in kind.__mro__:
            if self._is_users(base.__module__):
                for name, member in list(vars(base).items()):
                    special = name.startswith(("__", "_abc_")) and not isinstance(member, types.FunctionType)
                    if not special and name not in _NOT_LOADING:
                        self._member(vars(base), name, f"{base.__name__}.{name}")
                continue
            for name in [name for name, member in vars(base).items() if type(member) in generators.TYPES]:
                self._push(vars(base)[name], f"{base.__name__}.{name}", False)

    def _hub_attribute(self, hub: Any, name: str) -> None:
        """A trainer or module reaches the whole run, which always changes. Follow only what the loading code names."""
        defined = inspect.getattr_static(type(hub), name, None)
        label = f"{type(hub).__name__}.{name}"
        if name in lightning.PROGRESS_PROPERTIES and hasattr(hub, name):
            self._variable(label, True, functools.partial(getattr, hub, name))
        elif name == "trainer":
            self._push(lightning.attached_trainer(hub), label, True)
        elif name in ("hparams", "lightning_module") and hasattr(hub, name):
            self._push(getattr(hub, name), label, True)
        elif defined is not None and name not in vars(hub):
            if not lightning.defines(defined):
                self._variable(label, True, functools.partial(inspect.getattr_static, type(hub), name, None))
        elif name in vars(hub) or (isinstance(hub, torch.nn.Module) and hasattr(hub, name)):
            self._variable(label, True, functools.partial(getattr, hub, name, None))

    def _object(self, value: Any, label: str, own: bool) -> None:
        kind: Any = type(value)
        if callable(value) or isinstance(value, data.Dataset):
            self._found.code.add(kind)
        if own and isinstance(value, Iterator) and kinds.hides_state(kind):
            self._found.iterator = self._found.iterator or label
        if isinstance(value, _CONTAINERS):
            self._container(value, label, own)
            if kind in _CONTAINERS:
                return
        elif kind is not types.SimpleNamespace:
            if own and kinds.package_of(kind.__module__) == "pandas":
                self._tables += (label,)
            own = self._is_users(kind.__module__)
            if kinds.hides_state(kind):
                for referent in gc.get_referents(value)[:MAX_OBJECTS]:
                    if referent is not getattr(value, "__dict__", None):
                        self._push(referent, label, False)
        self._found.only_indexes &= kind in _INDEXING_ONLY
        if own:
            self._found.own_objects[id(value)] = value
        self._push(kind, kind.__name__, own)
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            own_names = _own_attributes(kind) if own else None
            self._cells.append(Attributes(label, own, attributes, own_names))
            for name, member in attributes.items():
                self._push(member, f"{label}.{name}", own and (own_names is None or name in own_names))
        for name in slot_names(kind):
            self._variable(f"{label}.{name}", own, functools.partial(getattr, value, name, MISSING))

    def _container(self, container: Any, label: str, own: bool) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self._cells.append(Items(label, own, container))
        members = list(dict.values(container)) if isinstance(container, dict) else container
        self._members(members if type(members) is list else list(members), label, own)

    def _members(self, members: list[Any], label: str, own: bool) -> None:
        self._found.members += len(members)
        step = len(members) // _MAX_MEMBERS + 1
        if kinds.is_flat(members[:: _SPARSER * step + 1] if step > 1 else members):
            return
        if len(members) > _SAMPLED_MEMBERS and not self._worth_walking(members, f"{label}[…]", own):
            self._left_out()
            if own:
                self._cells.append(Records(f"{label}[…]", own, members[::step]))
        else:
            for member in members:
                self._push(member, f"{label}[…]", own)

    def _worth_walking(self, members: list[Any], label: str, own: bool) -> bool:
        """Walks a sample. The rest follow if they fit, or if they hold generators: we must find all of those."""
        waiting, self._queue = self._queue, collections.deque()
        self._push(members[0], label, own)
        self._empty_queue()  # What the members have in common is found here, and counts for none of the others.
        objects, generators = len(self._seen), len(self._found.generators)
        one_of_each_type = dict(zip(map(type, members[:_MAX_MEMBERS]), members, strict=False)).values()
        sample = [*members[1 :: len(members) // _SAMPLED_MEMBERS], *one_of_each_type]
        for member in sample:
            self._push(member, label, own)
        self._empty_queue()
        self._queue = waiting
        expected = (len(self._seen) - objects) * len(members) // len(sample)
        self._found.members += expected
        if has_generators := len(self._found.generators) > generators:
            self._visits_left += 2 * expected
        return has_generators or expected <= self._visits_left // 2


def _module(value: Any) -> str:
    return type(value).__module__


def _own_attributes(kind: type) -> set[str] | None:
    """For the user's subclass of a library's dataset: the names in the user's loading code. Else `None`, for all."""
    bases = [base for base in kind.__mro__ if kinds.is_library(base.__module__)]
    if not any(issubclass(base, data.Dataset) and kinds.package_of(base.__module__) != "torch" for base in bases):
        return None
    members = [item for base in kind.__mro__ if base not in bases for item in vars(base).items()]
    methods = [inspect.unwrap(getattr(member, "fget", member)) for name, member in members if name not in _NOT_LOADING]
    return {name for method in methods if hasattr(method, "__code__") for name in bytecode.names(method.__code__).all}


def _position(file: Any) -> Any:
    def read() -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int(file.tell())
        return None

    return read
