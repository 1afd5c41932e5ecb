"""A batch as a digest for each of its leaves, so that two processes can compare theirs."""

import contextlib
import math
import pickle
import re
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from lightning_dataperf.compat.torch import without_subclass_hooks
from lightning_dataperf.introspect import kinds
from lightning_dataperf.introspect.watch import SCALARS
from lightning_dataperf.util.batch import bytes_of

Leaves = dict[str, int]
"""By path, such as `batch[0]['image']`."""

_MAX_DEPTH = 64
_MAX_NUMBERED = 8  # The members of a longer list share one path.
_MIN_SAMPLES = 2


def digests(batch: Any) -> Leaves:
    """Checkpoints hold these, so the checksum cannot change."""
    walk = _Walk(zlib.crc32, tensor_attributes=True)
    walk.visit(batch, "batch", 0)
    return walk.leaves


def differing(one: Leaves, other: Leaves) -> set[str]:
    return {path for path in one | other if one.get(path) != other.get(path)}


def in_any_batch(paths: Iterable[str], seen: Iterable[str]) -> set[str]:
    """Patterns for these paths in a batch of any size. `seen` has all the paths of the loads that they come from.

    Those loads may have had one sample, so a list with no second member stands for a list of any length.
    """
    pairs = {path[: found.start()] for path in seen for found in re.finditer(r"\[1\]", path)}
    patterns = set()
    for path in paths:
        first, *others = path.split("[0]")
        before, pattern = first, re.escape(first)
        for part in others:
            pattern += (r"\[0\]" if before in pairs else r"(\[(\d|…)\])?") + re.escape(part)
            before += f"[0]{part}"
        patterns.add(pattern)
    return patterns


class LoadDigests:
    """Of one load: each sample as it left the dataset, and then the batch.

    It leaves out a tensor's attributes, which hold notes such as MONAI's history, with the addresses of objects.
    """

    def __init__(self, time_limit_s: float = math.inf) -> None:
        """It takes no more samples than load within `time_limit_s`, but two at least."""
        self._walk = _Walk(xxhash.xxh3_64_intdigest, tensor_attributes=False)
        self._deadline = time.monotonic() + time_limit_s
        self.leaves, self.samples, self.whole = self._walk.leaves, 0, True
        self.mutable: dict[int, tuple[str, Any]] = {}
        """What the loop could write to in the batch, by address, with its path."""

    def add_sample(self, sample: Any) -> None:
        self.whole &= self.samples < _MIN_SAMPLES or time.monotonic() < self._deadline
        if self.whole:
            self._walk.visit(sample, "sample", 0)
            self.samples += 1

    def add_batch(self, batch: Any) -> None:
        if self.whole:
            self._walk.mutable = self.mutable
            self._walk.visit(batch, "batch", 0)


class _Walk:
    """Goes where pickle would, but sees values alone: a pickle also records which equal objects are the same one."""

    def __init__(self, checksum: Callable[[Any, int], int], tensor_attributes: bool) -> None:
        self.leaves: Leaves = {}
        self.mutable: dict[int, tuple[str, Any]] | None = None
        self._checksum, self._tensor_attributes = checksum, tensor_attributes
        self._open: set[int] = set()

    def visit(self, value: Any, path: str, depth: int) -> None:
        if type(value) in SCALARS or isinstance(value, np.generic):
            self._add(path, repr(value).encode())
        elif isinstance(value, torch.Tensor):
            with contextlib.suppress(Exception), without_subclass_hooks():
                for part in value.unbind() if value.is_nested else [value]:
                    self._array(part.dequantize() if part.is_quantized else part.to_dense(), path)
                self._note_mutable(value.numel() and value.data_ptr(), path, value)
            self._fields(vars(value).items() if self._tensor_attributes else (), path, depth)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._array(value, path)
            self._note_mutable(value.size and value.flags.writeable and value.ctypes.data, path, value)
        elif id(value) not in self._open and depth < _MAX_DEPTH:
            self._open.add(id(value))
            self._parts(value, path, depth + 1)
            self._open.remove(id(value))

    def _parts(self, value: Any, path: str, depth: int) -> None:
        is_code = callable(value) and hasattr(value, "__qualname__")
        if not (is_code or isinstance(value, (tuple, frozenset, *kinds.IMMUTABLE))):
            self._note_mutable(id(value), path, value)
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
        elif not (is_code or kinds.unshareable(value)):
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
        self.leaves[path] = self._checksum(data, self.leaves.get(path, 0))

    def _note_mutable(self, address: int, path: str, value: Any) -> None:
        """The value is kept, so that no later one gets its address."""
        if address and self.mutable is not None:
            self.mutable.setdefault(address, (path, value))
