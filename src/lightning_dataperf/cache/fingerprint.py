"""A digest of a dataset's code and settings that is the same in every process and every run."""

import contextlib
import copyreg
import functools
import hashlib
import importlib.machinery
import inspect
import io
import logging
import os
import pathlib
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from lightning_dataperf.cache import pictures
from lightning_dataperf.core import generators, lightning
from lightning_dataperf.core.batch import bytes_of, slot_names
from lightning_dataperf.core.inspection import bytecode, kinds
from lightning_dataperf.core.inspection.watch import MISSING, SCALARS, Cell, Contents, Items

_LONG = 64
_CODE = (type, types.ModuleType, types.FunctionType)
_MAX_CELLS, _MAX_WATCHED_BYTES = 2000, 32 << 20
_NOT_SETTINGS = ("logging", "loguru", "tqdm", "threading", "_thread", "multiprocessing", "lightning_dataperf.cache")
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_BOOKKEEPING = ("__repr__", "__str__", "__del__", "__annotate_func__")
_COMPUTES_NAMES = frozenset({"vars", "__dict__", "globals", "eval", "asdict", "astuple"})


@dataclass
class Fingerprint:
    digest: bytes = b""
    parts: dict[str, str] = field(default_factory=dict)
    """A digest for each of the dataset's attributes, to tell the user which one differs."""
    cells: list[Cell] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)
    counters: set[str] = field(default_factory=set)
    """What `__getitem__` itself counts up."""
    called_bare: set[str] = field(default_factory=set)
    opaque: list[str] = field(default_factory=list)
    """Objects whose settings cannot be seen."""
    unshareable: bool = False
    chances: list[tuple[Any, float]] = field(default_factory=list)
    """Generators that sit beside a probability `p`, with that."""


def fingerprint(dataset: object) -> Fingerprint:
    """What to leave out, and what to follow, depends on all the code. So we walk again until that is settled."""
    before = Fingerprint()
    while True:
        walk = _Walk(dataset, before)
        if (walk.found.read, walk.found.written) == (before.read, before.written) or not walk.depends_on_names():
            return walk.found
        before = walk.found


class _Walk:
    def __init__(self, dataset: object, before: Fingerprint) -> None:
        self.found = Fingerprint(read=set(before.read), written=set(before.written), counters=set(before.counters))
        self._followed, self._ignored = sorted(before.read), _without_bearing(before)
        self._known: dict[Any, tuple[bytes, Any]] = {}
        self._hub_types, self._follows_names = lightning.hub_types(), False
        self._met: set[str] = set()
        self._own = kinds.OwnCode()
        self._watched_bytes, self._sets, self._watching = 0, 0, True
        self._dataset, self._before = dataset, before
        self.found.digest = self._digest(dataset, type(dataset).__name__)

    def depends_on_names(self) -> bool:
        return self._follows_names or bool((_without_bearing(self.found) ^ self._ignored) & self._met)

    def _digest(self, value: Any, label: str) -> bytes:
        if type(value) in SCALARS:
            return _hash(type(value).__name__, value if type(value) is bytes else repr(value))
        if id(value) not in self._known:
            self._known[id(value)] = (b"itself", value)
            self._known[id(value)] = (_hash(*self._describe(value, label)), value)
        return self._known[id(value)][0]

    def _describe(self, value: Any, label: str) -> Iterable[Any]:
        kind = type(value)
        if isinstance(value, type):
            return [self._class(value, constructed=True)]
        if isinstance(value, generators.TYPES):
            if not generators.is_global(value) and not isinstance(value, random.SystemRandom):
                self.found.generators.append(value)
            return [kind.__name__]
        if isinstance(value, (types.ModuleType, *self._hub_types)):
            return self._hub(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, (types.MethodType, types.BuiltinFunctionType)):
            return [value.__name__, *self._each([value.__self__, getattr(value, "__func__", None)], label)]
        if isinstance(value, (staticmethod, classmethod, property, functools.cached_property)):
            return self._each([getattr(value, name, None) for name in ("__func__", "fget", "func")], label)
        if hasattr(kind, "cache_info"):
            return self._each([value.__wrapped__], label)
        if kind in (list, tuple, dict, set, frozenset):
            return self._container(value, label)
        if isinstance(value, (np.ndarray, torch.Tensor)) and (described := self._array(value, label)):
            return described
        if isinstance(value, (pathlib.PurePath, logging.Logger)) or value is MISSING:
            return [kind.__name__, os.fspath(value) if isinstance(value, os.PathLike) else ""]
        if pictures.is_picture(value):  # One that was only opened must not be decoded here.
            return [value.mode, value.size, getattr(value, "filename", None) or value.tobytes()]
        self.found.unshareable |= kinds.unshareable(value) is not None
        if isinstance(value, Synchronized):  # Users put a setting in one so that it reaches persistent workers.
            self._follows_names = True
            if "value" not in self._followed or label.rpartition(".")[2] in self._before.counted:
                return []
            return [self._member("", f"{label}.value", _reader(value.get_obj(), "value"))]
        if kind.__module__.startswith(_NOT_SETTINGS) and not hasattr(kind, "__getitem__"):
            return [kind.__name__]
        unseen = len(self.found.opaque)
        parts = [self._class(kind, constructed=False), *self._object(value, label)]
        if len(self.found.opaque) > unseen and not self._own.has(kind.__module__):
            parts += _names_of(value)  # As for an HDF5 dataset, which is a handle inside.
        return parts

    def _each(self, values: Iterable[Any], label: str) -> list[bytes]:
        return [self._digest(value, label) for value in values]

    def _container(self, container: Any, label: str) -> list[Any]:
        kind, label = type(container), f"{label}[…]"
        if kind in (list, dict, set):
            self._watch(lambda: Items(label, True, container))
        if kind in (set, frozenset):
            self._sets += 1
            return ["set", *sorted(self._each(container, label))]
        if len(container) <= _LONG:
            if kind is dict and all(type(member) is types.MethodType for member in container.values()):
                container = dict(sorted(container.items(), key=lambda pair: str(pair[0])))  # Often built from a set.
            members = [part for pair in container.items() for part in pair] if kind is dict else container
            return [kind.__name__, *self._each(members, label)]
        watching, self._watching, sets = self._watching, False, self._sets
        try:
            self._digest(next(iter(container.values() if kind is dict else container)), label)
            if sets == self._sets:  # Pickle lists a set in an order that changes from run to run.
                with contextlib.suppress(ValueError, RecursionError):
                    return [_Quick.digest(container, lambda value: self._digest(value, label))]
            return self._each(container.items() if kind is dict else container, label)
        finally:
            self._watching = watching

    def _array(self, array: np.ndarray | torch.Tensor, label: str) -> list[Any] | None:
        about = [type(array).__name__, str(array.dtype), tuple(array.shape)]
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_nested or array.is_quantized or array.is_meta:
                return None
            self.found.unshareable |= not array.is_cpu
        elif array.dtype.hasobject:
            return [*about, self._digest(array.tolist(), label)]
        elif isinstance(array, np.memmap) and array.filename and array._mmap is not None:  # type: ignore[attr-defined]
            start = array.ctypes.data - np.frombuffer(array._mmap, np.uint8).ctypes.data  # type: ignore[attr-defined]
            return [*about, str(array.filename), array.offset, start, array.strides]  # Its file is for `files`.
        data = bytes_of(array)
        if 0 < len(data) <= _MAX_WATCHED_BYTES - self._watched_bytes and getattr(array, "is_cpu", True):
            self._watched_bytes += len(data)
            self._watch(lambda: Contents(label, True, array))
        return [*about, data.data]

    def _object(self, value: Any, label: str) -> list[Any]:
        kind: Any = type(value)
        if kind.__module__.startswith("datasets.") and isinstance(getattr(value, "_fingerprint", None), str):
            # Hugging Face has done most of this work.
            names = [name for name in sorted(vars(value)) if name.startswith(("_fingerprint", "_format", "_output"))]
            return [self._member("", f"{label}.{name}", _reader(value, name)) for name in names]
        if (pandas := sys.modules.get("pandas")) and isinstance(value, (pandas.DataFrame, pandas.Series, pandas.Index)):
            if isinstance(value, pandas.DataFrame):
                return self._each([value.columns, *(column for _, column in value.items())], label)
            return self._each([str(value.dtype), value.to_numpy(), getattr(value, "index", None)], label)
        if kinds.hides_state(kind) and kind is not types.SimpleNamespace:
            return self._reduced(value, label)
        names = [*getattr(value, "__dict__", ()), *slot_names(kind)]
        if hasattr(value, "__dict__"):
            if type(chance := vars(value).get("p")) in (int, float):
                held = [member for member in vars(value).values() if isinstance(member, generators.TYPES)]
                self.found.chances += [(generator, chance) for generator in held]
            self._watch(lambda: Cell(f"{label}'s attributes", True, value.__dict__.__len__))
        parts = {name: self._member(name, f"{label}.{name}", _reader(value, name)) for name in sorted(names, key=str)}
        parts = {name: digest for name, digest in parts.items() if digest}
        if value is self._dataset:
            self.found.parts["its code or globals"] = self._class(kind, False).hex()[:12]
            self.found.parts |= {f"`{name}`": digest.hex()[:12] for name, digest in parts.items()}
        return list(parts.values())

    def _reduced(self, value: Any, label: str) -> list[Any]:
        """An object that keeps its state in C tells it to pickle, if to anyone. Nothing is pickled."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(recipe, str):
                return [recipe]
            if isinstance(value, (list, dict)):
                self._watch(lambda: Items(f"{label}[…]", True, value))
            return self._each([*recipe[1:3], *(list(rest or ()) for rest in recipe[3:5])], label)
        except Exception:
            names = _names_of(value)
            if not (names or isinstance(value, (io.IOBase, weakref.ReferenceType))):
                self.found.opaque.append(label)
            return names

    def _member(self, name: str, label: str, read: Callable[[], Any]) -> bytes:
        self._met.add(name)
        if name in self._ignored:
            return b""
        value = read()
        if "." in label or not (value is MISSING or isinstance(value, _CODE)):
            self._watch(lambda: Cell(label, True, read))
        return _hash(name, self._digest(value, label))

    def _class(self, kind: type, constructed: bool) -> bytes:
        """An instance's constructor has left its mark on the attributes, so its code does not count."""
        if (kind, constructed) not in self._known:
            self._known[kind, constructed] = (b"itself", None)
            self._own.adopt(kind)
            parts: list[Any] = [kinds.full_name(kind)]
            for base in kind.__mro__[:-1] if not issubclass(kind, self._hub_types) else ():
                for name, member in sorted(vars(base).items()):
                    code = isinstance(member, (types.FunctionType, staticmethod, classmethod, property))
                    if name in _BOOKKEEPING or (name in _CONSTRUCTORS and not constructed):
                        continue
                    if not self._own.has(base.__module__):
                        if inner := getattr(getattr(member, "fget", member), "__code__", None):
                            self.found.read |= bytecode.uses(inner).read
                    elif code:
                        parts += [name, self._digest(member, name)]
                    elif not name.startswith(("__", "_abc_")):
                        parts.append(self._member(name, f"{base.__name__}.{name}", _reader(base, name)))
            self._known[kind, constructed] = (_hash(*filter(None, parts)), None)
        return self._known[kind, constructed][0]

    def _function(self, function: types.FunctionType) -> list[Any]:
        code, scope = function.__code__, function.__globals__
        closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure.pop("__class__", None)
        parts: list[Any] = [
            self._member(name, name, functools.partial(kinds.cell_contents, cell)) for name, cell in closure.items()
        ]
        if not self._own.has(scope.get("__name__")):
            return [kinds.full_name(function), *parts]
        used, (global_names, _, imports) = bytecode.uses(code), bytecode.names(code)
        self.found.read |= used.read
        self.found.written |= used.written
        self.found.counted |= used.counted
        self.found.called_bare |= used.called_bare
        if code.co_name == "__getitem__":
            self.found.counters |= used.counted - {"value"}
        for name in (*global_names, *(_code_and_constants(scope) if "globals" in global_names else ())):
            parts.append(self._member(name, name, functools.partial(scope.get, name, MISSING)))
            if not isinstance(scope.get(name, type), _CODE) and parts[-1]:
                self.found.parts[f"the global `{name}`"] = parts[-1].hex()[:12]
        parts += [self._member(name, f"{code.co_name}.{name}", _reader(function, name)) for name in vars(function)]
        if "import_module" in used.read:
            imports += tuple(name for name in code.co_consts if isinstance(name, str))
        parts += self._each([function.__defaults__, function.__kwdefaults__], function.__name__)
        return [self._code(code), *parts, *(_source_of(name, scope.get("__package__")) for name in imports)]

    def _code(self, code: types.CodeType) -> bytes:
        """With no line numbers, so a comment or a moved function changes nothing."""
        constants = [
            self._code(each) if isinstance(each, types.CodeType) else self._digest(each, "") for each in code.co_consts
        ]
        return _hash(code.co_code, code.co_names, code.co_varnames, *constants)

    def _hub(self, hub: Any) -> list[Any]:
        """A module, trainer or datamodule reaches nearly everything. Follow only the names that the code reads."""
        name = hub.__name__ if isinstance(hub, types.ModuleType) else type(hub).__name__
        if isinstance(hub, types.ModuleType) and not self._own.has(name):
            return [name]
        self._follows_names, parts = True, []
        by_name = _code_and_constants(vars(hub)) if isinstance(hub, types.ModuleType) else []
        for attribute in sorted({*self._followed, *by_name * ("getattr" in self._followed)}):
            defined = inspect.getattr_static(hub, attribute, MISSING)
            if attribute in (*lightning.PROGRESS_PROPERTIES, "hparams") and hasattr(hub, attribute):
                parts.append(self._member(attribute, f"{name}.{attribute}", functools.partial(getattr, hub, attribute)))
            elif not (
                defined is MISSING or attribute.startswith("__") or lightning.defines(getattr(defined, "fget", defined))
            ):
                read = functools.partial(inspect.getattr_static, hub, attribute, MISSING)
                parts.append(self._member(attribute, f"{name}.{attribute}", read))
        return parts

    def _watch(self, make: Callable[[], Cell]) -> None:
        if self._watching and len(self.found.cells) < _MAX_CELLS:
            self.found.cells.append(make())


class _Quick(pickle.Pickler):
    """Runs through a long list of plain records at the speed of C, into a hash. Other objects go to `other`."""

    other: Callable[[Any], bytes]

    @classmethod
    def digest(cls, container: Any, other: Callable[[Any], bytes]) -> bytes:
        digest = hashlib.sha256()
        pickler = cls(types.SimpleNamespace(write=digest.update), protocol=4)
        pickler.fast, pickler.other = True, other  # With no memo, equal values give equal bytes.
        pickler.dump(container)
        return digest.digest()

    def reducer_override(self, value: Any) -> Any:
        if value is str or value is bytes:
            return NotImplemented
        return (str, (str(value),)) if isinstance(value, pathlib.PurePath) else (bytes, (self.other(value),))


def _without_bearing(found: Fingerprint) -> set[str]:
    """Counters, logs and the like."""
    return found.counters | (set() if found.read & _COMPUTES_NAMES else found.written - found.read)


def _code_and_constants(scope: dict[str, Any]) -> list[str]:
    """What code may reach in a module when it computes the name."""
    found = [name for name, value in scope.items() if isinstance(value, _CODE) or type(value) in SCALARS]
    return sorted(name for name in found if not name.startswith("__"))


def _names_of(value: Any) -> list[str]:
    names = []
    for attribute in ("name", "filename", "__name__"):
        with contextlib.suppress(Exception):
            names.append(getattr(value, attribute))
    return [name for name in names if isinstance(name, str)]


def _hash(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, (bytes, memoryview)) else str(part).encode(errors="surrogatepass")
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.digest()


def _reader(owner: Any, name: str) -> Callable[[], Any]:
    """Past any descriptor or `__getattr__`."""
    if name in getattr(owner, "__dict__", ()):
        return functools.partial(vars(owner).get, name, MISSING)
    return functools.partial(getattr, owner, name, MISSING)


def _source_of(name: str, package: str | None) -> bytes:
    """Of a module of the user's that a function imports as it runs, and which may not be loaded yet."""
    for folders in (getattr(sys.modules.get(package or ""), "__path__", []), sys.path):
        spec = None
        for step in name.split("."):
            spec = importlib.machinery.PathFinder.find_spec(step, list(folders))
            folders = (spec and spec.submodule_search_locations) or []
        if spec and spec.origin and not kinds.is_library_file(spec.origin):
            with contextlib.suppress(OSError):
                return _hash(pathlib.Path(spec.origin).read_bytes())
    return b""
