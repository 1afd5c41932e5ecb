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
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from lightning_dataperf.cache.samples import hints, name_uses
from lightning_dataperf.cache.samples.usage import CountersAndLogs, NameUsage
from lightning_dataperf.compat import lightning
from lightning_dataperf.introspect import bytecode, kinds
from lightning_dataperf.introspect.watch import MISSING, SCALARS, Bindings, Cell, Contents, Digest, Items
from lightning_dataperf.process.patches import unpatched
from lightning_dataperf.util import generators
from lightning_dataperf.util.batch import bytes_of, slot_names

_LONG = 64
_CODE = (type, types.ModuleType, types.FunctionType)
_MAX_CELLS, _MAX_WATCHED_BYTES = 2000, 32 << 20
_SYNCHRONISERS = ("threading", "_thread", "multiprocessing")
_NOT_SETTINGS = ("logging", "loguru", "tqdm", *_SYNCHRONISERS)
_MANAGED_STATE = ("ValueProxy", "NamespaceProxy", "DictProxy", "ListProxy", "ArrayProxy")
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_BOOKKEEPING = ("__repr__", "__str__", "__del__", "__annotate_func__")
_DEFINITION = ("__code__", "__defaults__", "__kwdefaults__")
_STORED_NAMES = {f"{__package__}.dataset:CachedDataset": "lightning_dataperf.cache.dataset:CachedDataset"}
"""Part of format 1: the digest of a dataset that holds a `CachedDataset` has this name for it."""


class NoSetting:
    """The base of our own objects that a dataset may hold, and whose state decides no sample."""


@dataclass
class Fingerprint:
    """The digest, with what the cache needs to watch the dataset and to explain a difference."""

    digest: bytes = b""
    parts: dict[str, str] = field(default_factory=dict)
    """A digest for each of the dataset's attributes, to tell the user which one differs."""
    cells: list[Cell] = field(default_factory=list)
    hints: list[Callable[[], object]] = field(default_factory=list)
    """Each reads some state that is outside the digest, and that samples may depend on."""
    generators: list[Any] = field(default_factory=list)
    read: frozenset[str] = frozenset()
    called_bare: frozenset[str] = frozenset()
    left_out: CountersAndLogs = field(default_factory=CountersAndLogs)
    opaque: dict[str, Any] = field(default_factory=dict)
    """Objects whose settings cannot be seen, by label."""
    unshareable: bool = False
    chances: list[tuple[Any, float]] = field(default_factory=list)
    """Generators that sit beside a probability `p` or `prob`, with that."""


def fingerprint(dataset: object) -> Fingerprint:
    """What to leave out, and what to follow, depends on all the code. So we walk again until that is settled."""
    before, usage = Fingerprint(), NameUsage()
    while True:
        hasher = _Hasher(dataset, before, usage)
        found = hasher.run()
        # `places` go by identity, and pickle's recipes may make new objects in each walk.
        same_rules = found.left_out._replace(places=before.left_out.places) == before.left_out
        if (same_rules and found.read == before.read) or not hasher.depends_on_names():
            return found
        before = found


class _Hasher:
    """Depth first and with no limit, unlike the scan: leaving a part out could mean stale samples."""

    def __init__(self, dataset: object, before: Fingerprint, usage: NameUsage) -> None:
        self.found = Fingerprint()
        self._followed, self._usage = sorted(before.read), usage
        self._known: dict[Any, tuple[bytes, Any]] = {}
        self._hub_types, self._follows_names = lightning.hub_types(), False
        self._met: set[str] = set()
        self._own = kinds.OwnCode()
        self._code_reads: list[Callable[[], Any]] = []
        self._watched_bytes, self._sets, self._unseen, self._watching = 0, 0, 0, True
        self._dataset, self._before = dataset, before

    def run(self) -> Fingerprint:
        found, usage, name = self.found, self._usage, type(self._dataset).__name__
        found.digest = self._digest(self._dataset, name)
        found.read, found.called_bare = frozenset(usage.read), frozenset(usage.called_bare)
        found.left_out = usage.left_out()
        if len(found.cells) >= _MAX_CELLS:
            found.cells.append(self._digest_cell(self._dataset, name))
        found.cells.insert(0, Bindings(f"{name}'s code", True, self._code_reads))
        return found

    def depends_on_names(self) -> bool:
        return self._follows_names or bool((self.found.left_out.names | self._before.left_out.names) & self._met)

    def _digest(self, value: Any, label: str) -> bytes:
        if type(value) in SCALARS:
            return _hash(type(value).__name__, value if type(value) is bytes else repr(value))
        value = unpatched(value)  # As `imread` is while the decode cache is on.
        if type(value) is types.FunctionType:
            self._usage.add_reference(value, label)
        if id(value) not in self._known:
            self._known[id(value)] = (b"itself", value)
            self._known[id(value)] = (_hash(*self._describe(value, label)), value)
        return self._known[id(value)][0]

    def _describe(self, value: Any, label: str) -> Iterable[Any]:
        kind = type(value)
        if isinstance(value, type):
            return [self._class(value, constructed=True)]
        if isinstance(value, generators.TYPES):
            if generators.is_held(value):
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
            self.found.hints.append(functools.partial(hints.cached_results, value))
            return self._each([value.__wrapped__], label)
        if kind in (list, tuple, dict, set, frozenset):
            return self._container(value, label)
        if isinstance(value, (np.ndarray, torch.Tensor)) and (described := self._array(value, label)):
            return described
        if isinstance(value, (pathlib.PurePath, logging.Logger)) or value is MISSING:
            return [kind.__name__, os.fspath(value) if isinstance(value, os.PathLike) else ""]
        if kinds.is_picture(value):  # One that was only opened must not be decoded here.
            self._watch(lambda: self._digest_cell(value, label))
            return [value.mode, value.size, getattr(value, "filename", None) or value.tobytes()]
        self.found.unshareable |= kinds.unshareable(value) is not None
        package = kind.__module__.partition(".")[0]
        if package in _SYNCHRONISERS and (shared := self._shared(value, label)) is not None:
            return shared
        if isinstance(value, NoSetting) or (package in _NOT_SETTINGS and not hasattr(kind, "__getitem__")):
            return [kind.__name__]
        unseen = self._unseen
        parts = [self._class(kind, constructed=False), *self._object(value, label)]
        if self._unseen > unseen and not self._own.has(kind.__module__):
            parts += _names_of(value)  # As for an HDF5 dataset, which is a handle inside.
        return parts

    def _shared(self, value: Any, label: str) -> list[Any] | None:
        """Users put a setting in a shared value or an event so that it reaches persistent workers."""
        if isinstance(value, Synchronized):
            self._follows_names = True
            if "value" not in self._followed or label.rpartition(".")[2] in self._before.left_out.shared:
                return []
            return [self._member("", f"{label}.value", _reader(value.get_obj(), "value"))]
        if hasattr(type(value), "is_set"):
            self._follows_names = True
            return [self._member("", f"{label}.is_set()", value.is_set)] if "is_set" in self._followed else None
        if type(value).__name__ not in _MANAGED_STATE:
            return None
        self._cannot_see(value, label)
        if label.rpartition(".")[2] not in self._before.left_out.shared:
            self._follows_names = True
            self.found.hints.append(functools.partial(hints.managed_value, value))
        return [type(value).__name__]  # Its attributes are a connection's, and differ in each worker.

    def _cannot_see(self, value: Any, label: str) -> None:
        self._unseen += 1
        while label in self.found.opaque:  # The members of a container share a label.
            label = f"{label} ({self._unseen})"
        self.found.opaque[label] = value

    def _each(self, values: Iterable[Any], label: str) -> list[bytes]:
        return [self._digest(value, label) for value in values]

    def _container(self, container: Any, label: str) -> list[Any]:
        kind, whole, label = type(container), label, f"{label}[…]"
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
        if self._watching and not kinds.is_flat(list(container.values()) if kind is dict else container):
            self._watch(lambda: self._digest_cell(container, whole))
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
            self._watch(lambda: self._digest_cell(array, label))
            return [*about, self._digest(array.tolist(), label)]
        elif isinstance(array, np.memmap) and array.filename and array._mmap is not None:  # type: ignore[attr-defined]
            start = array.ctypes.data - np.frombuffer(array._mmap, np.uint8).ctypes.data  # type: ignore[attr-defined]
            return [*about, str(array.filename), array.offset, start, array.strides]  # Its file is for `files`.
        data = bytes_of(array)
        if 0 < len(data) <= _MAX_WATCHED_BYTES - self._watched_bytes and getattr(array, "is_cpu", True):
            self._watched_bytes += len(data)
            self._watch(lambda: Contents(label, True, array))
        elif len(data):
            self._watch(lambda: self._digest_cell(array, label))
        return [*about, data.data]

    def _object(self, value: Any, label: str) -> list[Any]:
        kind: Any = type(value)
        if kind.__module__.startswith("datasets.") and isinstance(getattr(value, "_fingerprint", None), str):
            # Hugging Face has done most of this work.
            names = [name for name in sorted(vars(value)) if name.startswith(("_fingerprint", "_format", "_output"))]
            return [self._member("", f"{label}.{name}", _reader(value, name)) for name in names]
        if (pandas := sys.modules.get("pandas")) and isinstance(value, (pandas.DataFrame, pandas.Series, pandas.Index)):
            self._watch(lambda: self._digest_cell(value, label))
            if isinstance(value, pandas.DataFrame):
                return self._each([value.columns, *(column for _, column in value.items())], label)
            return self._each([str(value.dtype), value.to_numpy(), getattr(value, "index", None)], label)
        if kinds.hides_state(kind) and kind is not types.SimpleNamespace:
            return self._reduced(value, label)
        names = [*getattr(value, "__dict__", ()), *slot_names(kind)]
        if hasattr(value, "__dict__"):
            if type(chance := vars(value).get("p", vars(value).get("prob"))) in (int, float):
                held = [member for member in vars(value).values() if isinstance(member, generators.TYPES)]
                self.found.chances += [(generator, chance) for generator in held]
            self._watch(lambda: Cell(f"{label}'s attributes", True, value.__dict__.__len__))
        self._usage.add_instance(value)
        if self._watching:  # A notebook's reload moves instances to the new class.
            self._code_reads.append(functools.partial(type, value))
        parts = {name: self._attribute(value, name, label) for name in sorted(names, key=str)}
        parts = {name: digest for name, digest in parts.items() if digest}
        if value is self._dataset:
            self.found.parts["its code or globals"] = self._class(kind, False).hex()[:12]
            self.found.parts |= {f"`{name}`": digest.hex()[:12] for name, digest in parts.items()}
        return list(parts.values())

    def _reduced(self, value: Any, label: str) -> list[Any]:
        """An object that keeps its state in C tells it to pickle, if to anyone. Nothing is pickled."""
        if type(value) is weakref.ReferenceType:  # Most lead back to an owner, which is in the digest already.
            return [] if value() is None or id(value()) in self._known else self._each([value()], label)
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(recipe, str):
                return [recipe]
            if isinstance(value, (list, dict)):
                self._watch(lambda: Items(f"{label}[…]", True, value))
            elif not isinstance(value, (*kinds.IMMUTABLE, tuple, frozenset, str, int, functools.partial)):
                self._watch(lambda: self._digest_cell(value, label))
            return self._each([*recipe[1:3], *(list(rest or ()) for rest in recipe[3:5])], label)
        except Exception:
            if not (isinstance(value, (io.IOBase, weakref.ReferenceType)) or inspect.isroutine(value)):
                self._cannot_see(value, label)
            return _names_of(value)

    def _attribute(self, owner: Any, name: str, owners_label: str) -> bytes:
        return self._member(name, f"{owners_label}.{name}", _reader(owner, name), owner)

    def _member(self, name: str, label: str, read: Callable[[], Any], owner: Any = None) -> bytes:
        self._met.add(name)
        value = read()
        if self._before.left_out.has(owner, name, value, is_root=owner is self._dataset):
            return b""
        if "." in label or not (value is MISSING or isinstance(value, _CODE)):
            self._watch(lambda: Cell(label, True, read))
        else:
            self._code_reads.append(read)
        return _hash(name, self._digest(value, label))

    def _class(self, kind: type, constructed: bool) -> bytes:
        """An instance's constructor has left its mark on the attributes, so its code does not count."""
        if (kind, constructed) not in self._known:
            self._known[kind, constructed] = (b"itself", None)
            self._own.adopt(kind)
            parts: list[Any] = [_STORED_NAMES.get(name := kinds.full_name(kind), name)]
            for base in kind.__mro__[:-1] if not issubclass(kind, self._hub_types) else ():
                if own := self._own.has(base.__module__):
                    self._code_reads.append(vars(base).__len__)
                for name, member in sorted(vars(base).items()):
                    code = isinstance(member, (types.FunctionType, staticmethod, classmethod, property))
                    if name in _BOOKKEEPING or (name in _CONSTRUCTORS and not constructed):
                        continue
                    if not own:
                        if inner := getattr(getattr(member, "fget", member), "__code__", None):
                            self._usage.add_library_method(inner)
                    elif code:
                        self._code_reads.append(_reader(base, name))
                        parts += [name, self._digest(member, name)]
                    elif not name.startswith(("__", "_abc_")):
                        parts.append(self._attribute(base, name, base.__name__))
            self._known[kind, constructed] = (_hash(*filter(None, parts)), None)
        return self._known[kind, constructed][0]

    def _function(self, function: types.FunctionType) -> list[Any]:
        code, scope = function.__code__, function.__globals__
        closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure.pop("__class__", None)
        own = self._own.has(scope.get("__name__"))
        prefix = "" if own else f"{function.__name__}."  # We do not read a library's code, so it may call any of them.
        parts: list[Any] = [
            self._member(name, prefix + name, functools.partial(kinds.cell_contents, cell), None if own else function)
            for name, cell in closure.items()
        ]
        if not own:
            return [kinds.full_name(function), *parts]
        used, (global_names, _, imports) = name_uses.uses(code), bytecode.names(code)
        self._usage.add_function(function)
        if used.read & {"environ", "getenv", "expandvars"}:
            self.found.hints.append(hints.environment)
        self._code_reads += [functools.partial(getattr, function, name) for name in _DEFINITION]
        for name in (*global_names, *(_code_and_constants(scope) if "globals" in global_names else ())):
            parts.append(self._member(name, name, functools.partial(scope.get, name, MISSING)))
            if not isinstance(scope.get(name, type), _CODE) and parts[-1]:
                self.found.parts[f"the global `{name}`"] = parts[-1].hex()[:12]
        parts += [self._attribute(function, name, code.co_name) for name in vars(function)]
        if "import_module" in used.read:
            imports += tuple(name for name in code.co_consts if isinstance(name, str))
        self._code_reads += [functools.partial(_spec_of, name) for name in imports]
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
                read = functools.partial(getattr, hub, attribute)
                parts.append(self._member(attribute, f"{name}.{attribute}", read, hub))
            elif not (defined is MISSING or attribute.startswith("__") or lightning.defines(defined)):
                read = functools.partial(inspect.getattr_static, hub, attribute, MISSING)
                parts.append(self._member(attribute, f"{name}.{attribute}", read, hub))
        return parts

    def _digest_cell(self, part: Any, label: str) -> Digest:
        """For a part whose insides have no cells of their own."""
        return Digest(label, True, functools.partial(self._digest_of, part, self._dataset, self._before))

    @classmethod
    def _digest_of(cls, part: Any, dataset: object, before: Fingerprint) -> bytes:
        hasher = cls(dataset, before, NameUsage())
        hasher._watching = False
        if part is not dataset:
            hasher._known[id(dataset)] = (b"itself", dataset)
        return hasher._digest(part, "")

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


def _spec_of(name: str) -> Any:
    """`importlib.reload` gives a module a new one."""
    return getattr(sys.modules.get(name), "__spec__", None)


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
