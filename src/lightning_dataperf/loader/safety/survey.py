"""A walk over everything that loading a batch can reach: attributes, containers, closures and the globals in use."""

import builtins
import collections
import contextlib
import functools
import gc
import inspect
import io
import mmap
import multiprocessing.sharedctypes
import os
import random
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_dataperf.compat import lightning
from lightning_dataperf.introspect import bytecode, kinds
from lightning_dataperf.introspect.watch import MISSING, SCALARS, Cell, Contents, Items, Records, Watch
from lightning_dataperf.util import generators
from lightning_dataperf.util.batch import slot_names

MAX_OBJECTS = 20_000
MAX_CONTENT_BYTES = 32 << 20  # Past this, starting workers afresh is quicker than proving that we need not.
_SAMPLED_MEMBERS = 16
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_NOT_LOADING = frozenset({"__init__", "__post_init__", "__new__", "__repr__", "__del__", "__annotate_func__"})


@dataclass
class Survey:
    watch: Watch = field(default_factory=lambda: Watch(()))
    generators: list[Any] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """Every global and attribute name in the user's loading code."""
    settings: dict[str, str] = field(default_factory=dict)
    """Plain globals and class attributes, which pickling does not carry to a spawned worker."""
    unshareable: str | None = None
    iterator: str | None = None
    complete: bool = True
    """Whether the watch sees every change, so that no change proves the dataset unchanged."""
    members: int = 0
    may_draw: bool = False
    """False only if nothing that we reached has a way to a random number."""


def survey(dataset: object, collate_fn: object, watch_shared: bool = True) -> Survey:
    """Workers see shared tensors and values by themselves. `watch_shared` is for when loading ahead would be wrong."""
    return _Walk(dataset, watch_shared).run([(dataset, type(dataset).__name__), (collate_fn, "collate_fn")])


class _Walk:
    def __init__(self, dataset: object, watch_shared: bool) -> None:
        self._watch_shared = watch_shared
        self._shared_values: list[tuple[Any, str]] = []
        self._found = Survey()
        self._cells: list[Cell] = []
        self._queue: collections.deque[tuple[Any, str, bool]] = collections.deque()
        self._seen: dict[int, Any] = {}
        self._hub_types = lightning.hub_types()
        self._hubs: list[tuple[Any, set[str]]] = []
        self._files: list[tuple[Any, str]] = []
        self._own = kinds.OwnCode()
        self._content_bytes = 0
        self._own.adopt(type(dataset))

    def run(self, roots: list[tuple[object, str]]) -> Survey:
        for root, label in roots:
            self._push(root, label, True)
        self._drain()
        if "seek" not in self._found.names:  # Code that never seeks reads on from wherever the last sample ended.
            self._cells += [Cell(f"the position in {label}", True, _position(file)) for file, label in self._files]
        if "value=" not in self._found.names:  # Else the workers' own writes would look like the user's.
            for shared, label in self._shared_values:
                self._variable(label, False, functools.partial(getattr, shared.get_obj(), "value"))
        if self._found.names & {"globals", "eval", "exec", "import_module", "modules"}:
            self._found.complete = False
        if self._found.names & {"environ", "getenv"}:
            self._variable("os.environ", False, lambda: hash(tuple(os.environ.items())), cost=1000)
        self._found.may_draw |= any(map(kinds.sounds_random, self._found.names))
        self._found.watch = Watch(self._cells)
        return self._found

    def _push(self, value: Any, label: str, own: bool) -> None:
        if type(value) not in SCALARS and value is not MISSING and id(value) not in self._seen:
            self._seen[id(value)] = value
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
            try:
                self._visit(*self._queue.popleft())
            except Exception:  # Proxies and the like can refuse even `isinstance`.
                self._found.complete, self._found.may_draw = False, True

    def _visit(self, value: Any, label: str, own: bool) -> None:
        self._note_origin(value)
        if isinstance(value, generators.TYPES):
            if not generators.is_global(value) and not isinstance(value, random.SystemRandom):
                self._found.generators.append(value)
        elif what := kinds.unshareable(value):
            self._found.unshareable = self._found.unshareable or f"`{label}` is {what}"
        elif isinstance(value, types.ModuleType):
            if self._own.has(value.__name__):
                self._hubs.append((value, set()))
        elif kinds.is_settled(value):
            if self._watch_shared and isinstance(value, multiprocessing.sharedctypes.Synchronized):
                self._shared_values.append((value, label))
        elif isinstance(value, torch.Tensor):
            self._tensor(value, label, own)
        elif isinstance(value, np.ndarray):
            self._array(value, label, own)
        elif isinstance(value, (io.IOBase, mmap.mmap)):
            if own and (isinstance(value, mmap.mmap) or kinds.descriptor(value) not in (0, 1, 2)):
                self._files.append((value, label))
            self._found.complete = False
        elif isinstance(value, self._hub_types):
            self._hubs.append((value, set()))
        elif not self._code(value, label, own):
            self._object(value, label, own)

    def _note_origin(self, value: Any) -> None:
        if not self._found.may_draw:
            module, name = kinds.origin(value)
            self._found.may_draw = not self._own.has(module) and kinds.library_may_draw(module, name)

    def _tensor(self, tensor: torch.Tensor, label: str, own: bool) -> None:
        if tensor.device.type != "cpu":
            self._found.unshareable = self._found.unshareable or f"`{label}` is a tensor on {tensor.device}"
            return
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            self._found.complete = False
        elif tensor.is_shared():
            if self._watch_shared and not tensor.is_inference():  # Each process counts only its own writes.
                self._cells.append(Cell(label, False, lambda: tensor._version))
        else:
            if not tensor.is_inference():
                self._cells.append(Cell(label, own, lambda: tensor._version))
            self._contents(tensor, label, own)  # Writes through `.data` or `.numpy()` leave the version as it was.

    def _array(self, array: np.ndarray, label: str, own: bool) -> None:
        if array.dtype.hasobject:
            self._found.complete, self._found.may_draw = False, True
            for member in array.flat[:_SAMPLED_MEMBERS]:
                self._push(member, f"{label}[…]", own)
        elif not kinds.is_shared_mapping(array):
            self._contents(np.asarray(array), label, own)

    def _contents(self, array: np.ndarray | torch.Tensor, label: str, own: bool) -> None:
        if self._content_bytes + array.nbytes > MAX_CONTENT_BYTES:
            self._found.complete = False
        elif array.nbytes:
            self._content_bytes += array.nbytes
            self._cells.append(Contents(label, own, array))

    def _code(self, value: Any, label: str, own: bool) -> bool:
        """Visit a function, class or wrapper of one. False for anything else."""
        parts: tuple[Any, ...] = ()
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)):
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
        else:
            return False
        for part in parts:
            self._push(part, label, own)
        return True

    def _function(self, function: types.FunctionType) -> None:
        own = self._own.has(function.__globals__.get("__name__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._variable(name, own, functools.partial(kinds.cell_contents, cell))
        if not own:
            return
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
        code = isinstance(value, (types.FunctionType, type, types.ModuleType))  # Seldom replaced, so checked seldom.
        self._variable(label, True, functools.partial(namespace.get, name, MISSING), cost=1000 if code else Cell.cost)
        if not code and (text := kinds.plain_text(value)) is not None:
            self._found.settings[label] = text

    def _module_attribute(self, module: types.ModuleType, name: str) -> None:
        """Through the user's own modules, follow the attributes that the code names, or all if it computes names."""
        for attribute in list(vars(module)) if name in ("getattr", "vars", "__dict__") else [name]:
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
            self._note_origin(base)
            if self._own.has(base.__module__):
                for name, member in list(vars(base).items()):
                    special = name.startswith(("__", "_abc_")) and not isinstance(member, types.FunctionType)
                    if not special and name not in _NOT_LOADING:
                        self._member(vars(base), name, f"{base.__name__}.{name}")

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
            if not lightning.defines(getattr(defined, "fget", defined)):
                self._variable(label, True, functools.partial(inspect.getattr_static, type(hub), name, None))
        elif name in vars(hub) or (isinstance(hub, torch.nn.Module) and hasattr(hub, name)):
            self._variable(label, True, functools.partial(getattr, hub, name, None))

    def _object(self, value: Any, label: str, own: bool) -> None:
        kind: Any = type(value)
        if isinstance(value, Dataset):
            self._own.adopt(kind)
        if own and isinstance(value, Iterator) and kinds.hides_state(kind):
            self._found.iterator = self._found.iterator or label
        if isinstance(value, _CONTAINERS):
            self._container(value, label, own)
            if kind in _CONTAINERS:
                return
        else:
            own = isinstance(value, (Dataset, types.SimpleNamespace)) or self._own.has(kind.__module__)
            if kinds.hides_state(kind) and kind is not types.SimpleNamespace:
                self._found.complete = False
                for referent in gc.get_referents(value)[:MAX_OBJECTS]:
                    if referent is not getattr(value, "__dict__", None):
                        self._push(referent, label, False)
        self._push(kind, kind.__name__, own)
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            self._cells.append(Items(label, own, attributes, attributes=True))
            for name, member in attributes.items():
                self._push(member, f"{label}.{name}", own)
        for name in slot_names(kind):
            self._variable(f"{label}.{name}", own, functools.partial(getattr, value, name, MISSING))

    def _container(self, container: Any, label: str, own: bool) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self._cells.append(Items(label, own, container))
        members = list(dict.values(container) if isinstance(container, dict) else container)
        self._found.members += len(members)
        if kinds.is_flat(members):
            return
        if len(members) > _SAMPLED_MEMBERS and not self._worth_walking(members, f"{label}[…]", own):
            self._found.complete, self._found.may_draw = False, True
            self._cells.append(Records(f"{label}[…]", own, members))
            return
        for member in members:
            self._push(member, f"{label}[…]", own)

    def _worth_walking(self, members: list[Any], label: str, own: bool) -> bool:
        """Walks a sample. The rest follow if they fit, or if they hold generators: we must find all of those."""
        waiting, self._queue = self._queue, collections.deque()
        self._push(members[0], label, own)
        self._empty_queue()  # What the members have in common is found here, and counts for none of the others.
        objects, generators = len(self._seen), len(self._found.generators)
        one_of_each_type = dict(zip(map(type, members), members, strict=True)).values()
        sample = [*members[1 :: len(members) // _SAMPLED_MEMBERS], *one_of_each_type]
        for member in sample:
            self._push(member, label, own)
        self._empty_queue()
        self._queue = waiting
        expected = (len(self._seen) - objects) * len(members) // len(sample)
        self._found.members += expected
        return len(self._seen) + expected <= MAX_OBJECTS or len(self._found.generators) > generators


def _position(file: Any) -> Any:
    def read() -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int(file.tell())
        return None

    return read
