"""The attributes that an epoch's opening hooks can change: finding them, seeing a change, saving and setting them."""

import argparse
import contextlib
import enum
import functools
import math
import pathlib
import pickle
import types
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset, Sampler

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.torch import write_count
from lightning_dataperf.loader.resume import encoding
from lightning_dataperf.util.batch import bytes_of

MAX_BYTES = 8 << 20
_MAX_NUMBERS, _MAX_MEMBERS, _MAX_OWNERS, _SAMPLED, _OBJECT_BYTES = 64, 64, 10_000, 4096, 512
_SCALARS = (bool, int, float, str, type(None))
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_CODE = (type, types.FunctionType, types.MethodType)
_encoded_scalar = functools.lru_cache(256, typed=True)(encoding.encode)

Saved = Mapping[str, Mapping[str, Any]]
"""Attributes by their owner and name, each as `Reading.saved` gives it, with `in_place` and `epoch` added."""


class Attribute(NamedTuple):
    """Where an attribute is kept."""

    table: MutableMapping[str, Any]
    name: str

    @property
    def value(self) -> Any:
        return self.table.get(self.name)


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("lightning_dataperf.")


def tables(roots: Mapping[str, Any]) -> dict[str, MutableMapping[str, Any]]:
    """Of the roots, and of the layers, datasets, samplers, transforms and settings in them, by their paths."""
    pending, seen, found = list(roots.items()), set(), dict[str, MutableMapping[str, Any]]()
    for label, owner in pending:
        table = owner if isinstance(owner, dict) else getattr(owner, "__dict__", None)
        if table is None or id(owner) in seen or len(found) >= _MAX_OWNERS:
            continue
        seen.add(id(owner))
        if label in roots or not is_ours(type(owner)):
            found[label] = table
        for name, value in (*table.items(), *table.get("_modules", {}).items()):
            if name in _OF_EVERY_MODULE:
                continue
            members: Iterable[tuple[Any, Any]] = ()
            if type(value) in (list, tuple, dict) and len(value) <= _MAX_MEMBERS:
                members = value.items() if type(value) is dict else enumerate(value)
            inside = [(name, value), *((f"{name}[{key}]", member) for key, member in members)]
            pending += [(f"{label}.{step}", each) for step, each in inside if _holds_settings(each)]
    return found


def _holds_settings(value: Any) -> bool:
    """Not a logger or a connection, whose state is this process's. A metric's state is saved elsewhere."""
    kind = type(value)
    if issubclass(kind, _CODE) or hasattr(kind, "metric_state"):
        return False
    is_hparams = issubclass(kind, dict) and lightning.defines(kind)
    is_part = issubclass(kind, (Dataset, Sampler, types.SimpleNamespace, argparse.Namespace))
    return is_hparams or is_part or callable(value)


def places(by_label: Mapping[str, MutableMapping[str, Any]]) -> dict[str, Attribute]:
    """A buffer that checkpoints leave out is an attribute like any other."""
    found: dict[str, Attribute] = {}
    for label, table in by_label.items():
        names = [name for name in table if name not in _OF_EVERY_MODULE]
        found |= {
            f"{label}/{name}": Attribute(table, name) for name in names if not lightning.defines(type(table[name]))
        }
        for name in table.get("_non_persistent_buffers_set", ()):
            found[f"{label}/{name}"] = Attribute(table["_buffers"], name)
    return found


class Reading:
    """One value at one moment. Of a large one it reads the first `MAX_BYTES`, or a sample if it is an array."""

    def __init__(self, value: Any, weights: frozenset[int]) -> None:
        """`weights` has the `id` of the model's layers and tensors, which a value may refer to."""
        self.value, self._weights = value, weights
        self.digest = self.size = self._writes = 0
        self._on_device = self._opaque = False
        pickler = _ValuePickler(types.SimpleNamespace(write=self._write), protocol=4)
        pickler.fast, pickler.stand_in = True, self._stand_in  # With no memo, equal values give equal bytes.
        try:
            pickler.dump(value)
        except Exception:  # It is too large, holds itself, or has no values to read.
            self._opaque = True

    def same(self, earlier: "Reading") -> bool:
        """A write counts even if it left equal values, since with later weights it would not."""
        return self.value is earlier.value and (self.digest, self._writes) == (earlier.digest, earlier._writes)

    def saved(self, room: int) -> dict[str, Any]:
        """It has a `text` if it is plain data that fits."""
        saved: dict[str, Any] = {
            "digest": self.digest,
            "on_device": self._on_device,
            "scalar": type(self.value) in _SCALARS,
        }
        if self.size <= room and not self._opaque:
            with contextlib.suppress(TypeError):
                saved["text"] = encoding.encode(_moved(self.value, "cpu"))
        return saved

    def _write(self, data: bytes) -> None:
        self.digest = zlib.crc32(data, self.digest)
        self._count(len(data))

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > MAX_BYTES:
            raise OverflowError

    def _stand_in(self, value: Any) -> Any:
        """Plain data for what pickle does not know by itself. None of the user's code is called."""
        self._count(_OBJECT_BYTES)
        kind = type(value)
        if id(value) not in self._weights:
            if kind in (np.ndarray, torch.Tensor, torch.nn.Parameter):
                return self._numbers(value)
            if issubclass(kind, np.generic):
                return value.tobytes()
            if issubclass(kind, torch.nn.Module):
                return kind.__name__, dict(value._parameters), dict(value._buffers), dict(value._modules)
            if issubclass(kind, dict):
                return list(dict.items(value))
        self._opaque = True
        if issubclass(kind, (enum.Enum, pathlib.PurePath)):
            return str(value)
        return getattr(value, "__qualname__", "") if issubclass(kind, _CODE) else kind.__name__

    def _numbers(self, array: Any) -> Any:
        shape, count = tuple(array.shape), math.prod(array.shape)
        if is_tensor := isinstance(array, torch.Tensor):
            self._writes += 0 if array.is_inference() else write_count(array)
            self._on_device |= not array.is_cpu
            array = array.detach()
        if count * array.itemsize > MAX_BYTES:
            self._opaque = True
            array = array[np.unravel_index(np.linspace(0, count - 1, _SAMPLED, dtype=np.int64), shape)]
        if is_tensor:
            return shape, bytes_of(array).tobytes()
        return shape, array.tolist() if array.dtype.hasobject else array.tobytes()


class _ValuePickler(pickle.Pickler):
    """Runs through plain data at the speed of C. Nothing is ever unpickled."""

    stand_in: Callable[[Any], Any]

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is tuple else (tuple, ([self.stand_in(value)],))


def load(place: Attribute, saved: Mapping[str, Any], device: torch.device) -> None:
    """What the hooks changed in place is set in place, since other objects or workers may hold it too."""
    old, value = place.value, _moved(encoding.decode(saved["text"]), device if saved["on_device"] else "cpu")
    if not saved["in_place"] or type(old) is not type(value):
        place.table[place.name] = value
    elif isinstance(old, (torch.Tensor, np.ndarray)) and old.shape == value.shape:
        (old.data if isinstance(old, torch.Tensor) else old)[...] = value
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, (dict, set)):
        old.clear()
        old.update(value)
    else:
        place.table[place.name] = value


def _moved(value: Any, device: torch.device | str) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(each, device) for each in value)
    if type(value) is dict:
        return {key: _moved(each, device) for key, each in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value


def small_values(found: Mapping[str, Attribute]) -> dict[str, str]:
    """As texts. It leaves out what is no plain data, or has more than a few numbers."""
    texts = {}
    for key, place in found.items():
        if _size(value := place.value) <= _MAX_NUMBERS:
            with contextlib.suppress(TypeError, RuntimeError):
                plain = value.detach().cpu() if isinstance(value, torch.Tensor) else value
                texts[key] = _encoded_scalar(plain) if type(plain) in _SCALARS else encoding.encode(plain)
    return texts


def set_small_values(
    found: Mapping[str, Attribute], texts: Mapping[str, str], saved: Saved, device: torch.device
) -> None:
    """`saved` tells which of them the hooks change in place."""
    now = small_values(wanted := {key: found[key] for key in texts if key in found})
    for key, place in wanted.items():
        if now.get(key) != texts[key]:
            old, value = place.value, encoding.decode(texts[key])
            if key in saved and saved[key]["in_place"]:
                load(place, {**saved[key], "text": texts[key]}, device)
            elif isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor):
                old.data = value.to(old.device)
            else:
                place.table[place.name] = value


def _size(value: Any, depth: int = 0) -> int:
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and not is_lazy(value)):
        return math.prod(value.shape)
    if type(value) in (dict, list, tuple, set) and len(value) <= _MAX_NUMBERS and depth < 4:
        return sum(_size(each, depth + 1) for each in (value.values() if type(value) is dict else value))
    return 1 if type(value) in _SCALARS or isinstance(value, np.generic) else _MAX_NUMBERS + 1
