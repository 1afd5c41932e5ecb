"""A batch as a digest for each of its leaves, so that two processes can compare theirs."""

import contextlib
import pickle
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_dataperf.compat.torch import without_subclass_hooks
from lightning_dataperf.introspect import kinds
from lightning_dataperf.introspect.watch import SCALARS
from lightning_dataperf.util.batch import bytes_of

Leaves = dict[str, int]
"""By path, such as `batch[0]['image']`."""

_MAX_DEPTH = 64
_MAX_NUMBERED = 8  # The members of a longer list share one path.


def digests(batch: Any) -> Leaves:
    walk = _Walk()
    walk.visit(batch, "batch", 0)
    return walk.leaves


def differing(one: Leaves, other: Leaves) -> set[str]:
    return {path for path in one | other if one.get(path) != other.get(path)}


class _Walk:
    """Goes where pickle would, but sees values alone: a pickle also records which equal objects are the same one."""

    def __init__(self) -> None:
        self.leaves: Leaves = {}
        self._open: set[int] = set()

    def visit(self, value: Any, path: str, depth: int) -> None:
        if type(value) in SCALARS or isinstance(value, np.generic):
            self._add(path, repr(value).encode())
        elif isinstance(value, torch.Tensor):
            with contextlib.suppress(Exception), without_subclass_hooks():
                for part in value.unbind() if value.is_nested else [value]:
                    self._array(part.dequantize() if part.is_quantized else part.to_dense(), path)
            self._fields(vars(value).items(), path, depth)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._array(value, path)
        elif id(value) not in self._open and depth < _MAX_DEPTH:
            self._open.add(id(value))
            self._parts(value, path, depth + 1)
            self._open.remove(id(value))

    def _parts(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, Mapping):
            self._fields(value.items(), path, depth)
        elif isinstance(value, (set, frozenset)):
            self._add(path, sum(sum(digests(member).values()) for member in value).to_bytes(16, "little"))
        elif isinstance(value, (list, tuple)):
            if len(value) > _MAX_NUMBERED and set(map(type, value)) <= SCALARS:
                self._add(path, repr(list(value)).encode())
                return
            for number, member in enumerate(value):
                self.visit(member, f"{path}[{number if len(value) <= _MAX_NUMBERED else '…'}]", depth)
        elif isinstance(value, (bytearray, memoryview, pickle.PickleBuffer)):
            self._add(path, bytes(value))
        elif not (callable(value) and hasattr(value, "__qualname__")) and not kinds.unshareable(value):
            with contextlib.suppress(Exception):  # What cannot be pickled cannot leave a worker either.
                _, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
                for part in (arguments, state, list(items or ()), dict(pairs or ())):
                    self.visit(part, path, depth)

    def _fields(self, pairs: Iterable[tuple[Any, Any]], path: str, depth: int) -> None:
        for key, member in pairs:
            self.visit(member, f"{path}[{repr(key) if type(key) in SCALARS else '…'}]", depth + 1)

    def _array(self, array: np.ndarray | torch.Tensor, path: str) -> None:
        self._add(path, f"{array.dtype}{tuple(array.shape)}".encode())
        self._add(path, bytes_of(array).data)

    def _add(self, path: str, data: bytes | memoryview) -> None:
        self.leaves[path] = zlib.crc32(data, self.leaves.get(path, 0))
