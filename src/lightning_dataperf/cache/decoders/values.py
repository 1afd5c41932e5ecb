"""A call's result as an outline in JSON plus raw bytes, and back. Reading one imports nothing and is no unpickling.

Unlike a `CachedDataset`'s sample, it comes back with its exact strides, on which the last bit of a later sum depends.
And an object that it holds twice is still one object, as a `MetaTensor`'s metadata may be.
"""

import enum
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_PLAIN = frozenset({type(None), bool, int, float, str})
_DTYPE_KINDS = "buifcSU"


class Unstorable(Exception):
    """The result holds something that could not be rebuilt exactly."""


def flatten(value: Any, add_bytes: Callable[[np.ndarray], int], ids: Sequence[int]) -> Any:
    """`add_bytes` keeps a block, and returns its offset. A number in `ids` is stored as its index there."""
    return _Writer(add_bytes, ids).outline(value)


def rebuild(outline: Any, body: np.ndarray, ids: Sequence[int]) -> Any:
    return _Reader(body, ids).value(outline)


class _Writer:
    def __init__(self, add_bytes: Callable[[np.ndarray], int], ids: Sequence[int]) -> None:
        self._add_bytes, self._ids = add_bytes, {number: index for index, number in enumerate(ids)}
        self._seen: dict[int, tuple[int, Any, list[Any]]] = {}

    def outline(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return ["id", self._ids[value]] if type(value) is int and value in self._ids else value
        if id(value) in self._seen:
            number, _, first = self._seen[id(value)]
            if first[0] != "shared":
                first[:] = "shared", number, list(first)
            return ["shared", number]
        outline = self._new(value)
        self._seen[id(value)] = len(self._seen), value, outline  # With the value, so that its `id` is not used again.
        return outline

    def _new(self, value: Any) -> list[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return [kind.__name__, *map(self.outline, value)]
        if kind is dict:
            return ["dict", *(self.outline(part) for pair in value.items() for part in pair)]
        if kind is np.ndarray:
            return ["array", *self._array(value)]
        if isinstance(value, np.generic):
            return ["scalar", *self._array(np.asarray(value))]
        if kind is pathlib.PosixPath:
            return ["path", str(value)]
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return ["enum", kind.__module__, kind.__qualname__, value.name]
        if torch is not None and kind is torch.Size:
            return ["size", *value]
        if torch is not None and isinstance(value, torch.Tensor):
            try:
                array = torch.Tensor.as_subclass(value, torch.Tensor).numpy()
            except (TypeError, RuntimeError):  # On a GPU, with gradients, or of a type that NumPy lacks.
                raise Unstorable from None
            subclass = [] if kind is torch.Tensor else [kind.__module__, kind.__qualname__, self.outline(vars(value))]
            return ["tensor", self._array(array), *subclass]
        raise Unstorable

    def _array(self, array: np.ndarray) -> list[Any]:
        """Stores all the memory from its first element to its last, with any gaps."""
        size = array.itemsize
        if array.dtype.kind not in _DTYPE_KINDS or not size or any(step < 0 or step % size for step in array.strides):
            raise Unstorable
        if array.size > 1:
            count = (
                1 + sum((length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)) // size
            )
            memory = np.lib.stride_tricks.as_strided(array, (count,), (size,)).view(np.uint8)
        else:
            memory = np.frombuffer(array.tobytes(), np.uint8)
        return [array.dtype.str, self._add_bytes(memory), array.shape, array.strides]


class _Reader:
    def __init__(self, body: np.ndarray, ids: Sequence[int]) -> None:
        self._body, self._ids, self._shared = body, ids, dict[int, Any]()

    def value(self, outline: Any) -> Any:
        if type(outline) is not list:
            return outline
        tag, *parts = outline
        if tag == "array":
            return self._array(*parts)
        if tag in ("list", "tuple", "dict"):
            items = [self.value(part) if type(part) is list else part for part in parts]
            if tag == "dict":
                return dict(zip(items[::2], items[1::2], strict=True))
            return items if tag == "list" else tuple(items)
        if tag == "shared":
            if len(parts) > 1:
                self._shared[parts[0]] = self.value(parts[1])
            return self._shared[parts[0]]
        if tag == "id":
            return self._ids[parts[0]]
        if tag == "scalar":
            return self._array(*parts)[()]
        if tag == "path":
            return pathlib.PosixPath(parts[0])
        if tag == "enum":
            return _loaded_class(parts[0], parts[1], enum.Enum)[parts[2]]
        torch = sys.modules["torch"]
        if tag == "size":
            return torch.Size(parts)
        tensor = torch.from_numpy(self._array(*parts[0]))
        if len(parts) > 1:
            tensor = tensor.as_subclass(_loaded_class(parts[1], parts[2], torch.Tensor))
            vars(tensor).update(self.value(parts[3]))
        return tensor

    def _array(self, name: str, offset: int, shape: list[int], strides: list[int]) -> np.ndarray:
        if (dtype := np.dtype(name)).kind not in _DTYPE_KINDS:
            raise ValueError(f"an entry holds an array of {name}")
        return np.ndarray(shape, dtype, self._body, offset, strides)


def _loaded_class(module: str, name: str, base: type) -> Any:
    if not issubclass(kind := vars(sys.modules[module])[name], base):
        raise ValueError(f"{module}.{name} is no {base.__name__}")
    return kind
