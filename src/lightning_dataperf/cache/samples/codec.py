"""A sample as an outline in JSON plus raw bytes, and back. Reading one imports nothing and calls no user's code."""

import collections
import dataclasses
import enum
import math
import pathlib
import sys
from typing import Any

import numpy as np
import torch

from lightning_dataperf.cache.storage import pictures
from lightning_dataperf.cache.storage.entry import Body
from lightning_dataperf.introspect import kinds
from lightning_dataperf.introspect.kinds import is_picture
from lightning_dataperf.util.batch import attributes, bytes_of

MAX_DEPTH = 64
_PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_PATHS: dict[str, Any] = {"path": pathlib.PosixPath, "purepath": pathlib.PurePosixPath}
_TAGS = {kind: tag for table in (_SEQUENCES, _MAPPINGS, _BYTES, _PATHS) for tag, kind in table.items()}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class _Unstorable(Exception):
    """A value that the cache cannot store. `steps` gathers its path in the sample, innermost first."""

    def __init__(self, what: str) -> None:
        self.what, self.steps = what, list[str]()


class UnknownClass(Exception):
    """A stored sample's class cannot be found by its name. It is known once this process has loaded such a sample."""


class SampleCodec:
    """Turns a sample into a JSON outline of its structure and a `Body` of its arrays, and back."""

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def flatten(self, sample: Any, name: str) -> tuple[Any, Body]:
        """`name` is how an error refers to the sample."""
        body = Body()
        try:
            return self._outline(sample, body, 0), body
        except _Unstorable as error:
            raise TypeError(
                f"CachedDataset cannot store `{name}{''.join(error.steps[::-1][:8])}`, which is {error.what}. "
                "It stores dense CPU tensors, NumPy arrays, PIL images, numbers, strings, bytes, paths, enums and "
                "None, in tuples, named tuples, lists, dicts and data classes. "
                "Return those from the dataset, and make the rest in `transform`."
            ) from None

    def rebuild(self, outline: Any, body: np.ndarray) -> Any:
        if type(outline) is not list:
            return outline
        tag, *parts = outline
        if tag in _SEQUENCES:
            return _SEQUENCES[tag]([self.rebuild(part, body) for part in parts])
        if tag == "tensor":
            return _tensor(body, *parts)
        if tag in ("array", "scalar"):
            array = _array(body, np.lib.format.descr_to_dtype(self.rebuild(parts[0], body)), *parts[1:])
            return array if tag == "array" else array.copy()[()]
        if tag in _MAPPINGS:
            values = [self.rebuild(part, body) for part in parts]
            return _MAPPINGS[tag](zip(values[::2], values[1::2], strict=True))
        if tag == "picture":
            return pictures.rebuild(body, *parts[0], *self.rebuild(parts[1], body))
        if tag in _BYTES:
            return _BYTES[tag](body[parts[0] : parts[0] + parts[1]].data)
        if tag in _PATHS:
            return _PATHS[tag](parts[0])
        if tag in ("complex", "rational"):
            return complex(*parts) if tag == "complex" else pictures.rational(*parts)
        if tag == "dtype":
            return _DTYPES[parts[0]]
        if tag == "enum":
            return self._class(parts[0], enum.Enum)[parts[1]]
        if tag == "subclass":
            tensor = self.rebuild(parts[1], body).as_subclass(self._class(parts[0], torch.Tensor))
            vars(tensor).update(self.rebuild(parts[2], body))
            return tensor
        return self._record(tag, parts[0], parts[1], self.rebuild(parts[2], body))

    def _outline(self, value: Any, body: Body, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if depth > MAX_DEPTH:
            raise _Unstorable(f"nested more than {MAX_DEPTH} deep, or inside itself")
        tag = _TAGS.get(kind)
        if tag in _SEQUENCES:
            return [tag, *(self._part(part, body, depth, number) for number, part in enumerate(value))]
        if tag in _MAPPINGS:
            return [tag, *(self._part(part, body, depth, pair[0]) for pair in value.items() for part in pair)]
        if kind is torch.Tensor:
            return ["tensor", *_flatten_tensor(value, body)]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            if value.dtype.hasobject:
                raise _Unstorable("a NumPy array of Python objects")
            dtype = self._outline(np.lib.format.dtype_to_descr(np.asarray(value).dtype), body, depth + 1)
            return ["scalar" if isinstance(value, np.generic) else "array", dtype, *_flatten_array(value, body)]
        if tag in _BYTES:
            return [tag, body.add_bytes(np.frombuffer(bytes(value), np.uint8)), len(value)]
        if tag in _PATHS:
            return [tag, str(value)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if is_picture(value):
            return ["picture", pictures.flatten(value, body), self._outline(pictures.extras(value), body, depth + 1)]
        if pictures.is_rational(value):
            return ["rational", value.numerator, value.denominator]
        if kind is torch.dtype:
            return ["dtype", str(value)]
        name = kinds.full_name(kind)
        self._classes[name] = kind
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return ["enum", name, value.name]
        if _only_adds_attributes(kind):
            plain = self._outline(torch.Tensor.as_subclass(value, torch.Tensor), body, depth)
            return ["subclass", name, plain, self._outline(vars(value), body, depth)]
        if (fields := _fields(kind)) is None:
            raise _Unstorable(f"a {name}")
        named = dict(zip(fields, value, strict=True)) if isinstance(value, tuple) else attributes(value)
        return ["record", name, fields, self._outline(named, body, depth)]

    def _part(self, value: Any, body: Body, depth: int, key: object) -> Any:
        try:
            return self._outline(value, body, depth + 1)
        except _Unstorable as error:
            error.steps.append(f"[{key!r}]")
            raise

    def _class(self, name: str, base: type) -> Any:
        kind = self._classes.get(name) or _loaded_class(name)
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise UnknownClass(name)
        return kind

    def _record(self, tag: str, name: str, fields: list[str], values: dict[str, Any]) -> Any:
        kind = self._class(name, object)
        if tag != "record" or _fields(kind) != fields:
            raise UnknownClass(name)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, values.values())
        record: Any = object.__new__(kind)  # Skips `__post_init__`, whose results are among the values.
        for field, value in values.items():
            object.__setattr__(record, field, value)
        return record


def _only_adds_attributes(kind: Any) -> bool:
    """Whether it is a tensor subclass that is an ordinary tensor and a `__dict__`, as tv_tensors and MetaTensor are."""
    ordinary = issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return ordinary and kind.__basicsize__ == torch.Tensor.__basicsize__


def _fields(kind: Any) -> list[str] | None:
    """The field names of a named tuple or a data class. `None` for any other class."""
    if issubclass(kind, tuple):
        return list(kind._fields) if hasattr(kind, "_fields") else None
    if dataclasses.is_dataclass(kind) and not kinds.hides_state(kind):  # type: ignore[arg-type]
        return [field.name for field in dataclasses.fields(kind)]
    return None


def _loaded_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found


def _memory_order(strides: tuple[int, ...]) -> list[int]:
    """Axes are stored as they lie in memory, so a transposed image needs no copy and comes back with its strides."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _flatten_array(value: Any, body: Body) -> list[Any]:
    array = np.asarray(value)
    order = list(range(array.ndim)) if array.flags.c_contiguous else _memory_order(array.strides)
    stored = array.transpose(order)
    return [body.add_bytes(bytes_of(stored)), list(stored.shape), _inverse(order)]


def _array(body: np.ndarray, dtype: np.dtype[Any], offset: int, shape: list[int], axes: list[int]) -> np.ndarray:
    if dtype.hasobject:
        raise ValueError("an entry holds Python objects")
    return np.ndarray(shape, dtype, body, offset).transpose(axes)


def _flatten_tensor(tensor: torch.Tensor, body: Body) -> list[Any]:
    if not tensor.is_cpu:
        raise _Unstorable(f"a tensor on {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _Unstorable("a sparse, nested or quantised tensor")
    if tensor.requires_grad:
        raise _Unstorable("a tensor that requires gradients")
    order = list(range(tensor.ndim)) if tensor.is_contiguous() else _memory_order(tensor.stride())
    stored = tensor.permute(order)
    return [str(tensor.dtype), body.add_bytes(bytes_of(stored)), list(stored.shape), _inverse(order)]


def _tensor(body: np.ndarray, name: str, offset: int, shape: list[int], axes: list[int]) -> torch.Tensor:
    dtype, count = _DTYPES[name], math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu").permute(axes)
    return torch.frombuffer(body, dtype=dtype, count=count, offset=offset).view(shape).permute(axes)
