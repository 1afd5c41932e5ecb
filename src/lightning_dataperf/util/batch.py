"""Walking a nested batch."""

import copy
import enum
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, cast

import numpy as np
import torch

_MAX_DEPTH, _MAX_COUNTED_MEMBERS = 64, 256
_LEAVES = (str, bytes, int, float, np.ndarray, np.generic, type, enum.Enum, types.ModuleType, torch.nn.Module)


def batch_size(batch: Any, full: int = 0, last: int | None = None) -> int:
    """The length of the first tensor, array or list of strings in the batch; 0 if it has none.

    If its loader makes batches of `full` samples, it is that, unless the lengths show the `last`, shorter one.
    """
    try:
        first = batch[0] if type(batch) in (list, tuple) and batch else None
        if type(first) is torch.Tensor and first.ndim and full in (0, first.size(0)):
            return first.size(0)  # The usual batch, without the walk.
        lengths = []
        for length in filter(None, _lengths(batch, 0)):
            if full in (0, length):
                return length
            lengths.append(length)
    except Exception:  # An object of the user's that cannot be walked is no reason to stop measuring.
        return full
    if last is None:
        return max((length for length in lengths if length < full), default=full)
    return last if last in lengths else full


def _lengths(batch: Any, depth: int) -> Iterator[int]:
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        yield batch.shape[0] if batch.ndim else 1
    elif depth <= 8 and not isinstance(batch, _LEAVES):
        for _, member in itertools.islice(_members(batch, Mapping), _MAX_COUNTED_MEMBERS):
            yield from _lengths(member, depth + 1)
        if isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], (str, bytes)):
            yield len(batch)


def _members(value: Any, keyed: type) -> Iterable[tuple[Any, Any]]:
    """Each with its position, its key if `value` is of the class `keyed`, or else its attribute's name."""
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    named = value if isinstance(value, keyed) else attributes(value)
    return cast("Mapping[Any, Any]", named).items()


def map_tensors(batch: Any, function: Callable[[Any], Any], whole: Callable[[Any], bool] | None = None) -> Any:
    """Apply `function` to every tensor, inside custom objects too. The containers passed in are left as they were.

    An object for which `whole` is true goes to `function` as a tensor does, and is not looked into.
    """
    return _Mapper(function, whole).visit(batch, 0)


class _Mapper:
    """Not closures, which would call each other through a reference cycle that keeps the batch until a collection."""

    def __init__(self, function: Callable[[Any], Any], whole: Callable[[Any], bool] | None) -> None:
        self._function, self._whole = function, whole
        self._done: dict[int, tuple[Any, Any]] = {}
        """Each value beside its result, so that no other value can take its `id`."""

    def visit(self, value: Any, depth: int) -> Any:
        if isinstance(value, _LEAVES) or depth > _MAX_DEPTH:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = (value, value)  # What a cycle back to this value gets.
            is_leaf = isinstance(value, torch.Tensor) or (self._whole is not None and self._whole(value))
            self._done[id(value)] = (value, self._function(value) if is_leaf else self._rebuild(value, depth + 1))
        return self._done[id(value)][1]

    def _rebuild(self, value: Any, depth: int) -> Any:
        members = _members(value, MutableMapping)  # A read-only mapping can change through its attributes alone.
        changed = {key: new for key, old in members if (new := self.visit(old, depth)) is not old}
        if not changed:
            return value
        if isinstance(value, tuple):
            items = [changed.get(position, item) for position, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        clone = copy.copy(value)
        for key, new in changed.items():
            if isinstance(value, (list, MutableMapping)):
                clone[key] = new
            else:
                object.__setattr__(clone, key, new)  # Frozen data classes too.
        return clone


def bytes_of(array: np.ndarray | torch.Tensor) -> np.ndarray:
    """In C order, and with no copy if it is contiguous."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # `numpy()` would forbid the tensor's storage to be resized ever after.
    return np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))


def storage_bytes(storage: torch.UntypedStorage) -> np.ndarray:
    """A view of all of a CPU storage."""
    return bytes_of(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))


def slot_names(kind: type) -> list[str]:
    """The attributes that instances keep in `__slots__` rather than in a `__dict__`."""
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, types.FunctionType):
        return {}
    slots = {name: getattr(value, name) for name in slot_names(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}
