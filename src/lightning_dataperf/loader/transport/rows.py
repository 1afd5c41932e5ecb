"""Writing each sample into its batch as soon as it is loaded, while it is still in the CPU's cache.

The stock loader stacks the samples once all are loaded, so a dataset that changes an earlier sample changes the batch.
We therefore move only tensors that nothing else refers to. Nobody can change those, or see that they have moved.
"""

import functools
import operator
import sys
from typing import Any, NamedTuple

import torch

from lightning_dataperf.compat.torch import without_subclass_hooks
from lightning_dataperf.compat.workers import references, stacks_as_plain
from lightning_dataperf.loader.transport.collate import SMALL_BYTES, Allocate
from lightning_dataperf.measure import labels

_CONTAINERS = (tuple, list, dict)
_MAX_PARTS, _MAX_DEPTH = 64, 4  # A long list of tokens or boxes is not worth a look at each.
_Path = tuple[Any, ...]


class _Batch(NamedTuple):
    """One tensor of the batch, and the type, dtype and shape that its samples have."""

    tensor: torch.Tensor
    rows: tuple[torch.Tensor, ...]
    form: tuple[Any, ...]


@labels.stage("collate")
class Rows:
    """One batch's large tensors, for `default_collate` alone. The first sample says which there are."""

    def __init__(self, allocate: Allocate, length: int) -> None:
        self._allocate, self._length = allocate, length
        self._batches: dict[_Path, _Batch] = {}

    @property
    def is_empty(self) -> bool:
        return not self._batches

    def move_last(self, samples: list[Any]) -> None:
        """Replaces the latest sample's tensors by their rows of the batch. `samples` must be its only holder."""
        self._move(samples, len(samples) - 1, (), len(samples) - 1)

    def batch_of(self, samples: Any) -> torch.Tensor | None:
        """The batch whose rows these are, if they are."""
        for batch in self._batches.values():
            if len(samples) == self._length and all(map(operator.is_, samples, batch.rows)):
                return batch.tensor
        return None

    def _move(self, holder: Any, key: Any, path: _Path, position: int) -> None:
        kind = type(holder[key])
        if kind in _CONTAINERS:
            if len(path) < _MAX_DEPTH and len(holder[key]) <= _MAX_PARTS and _counts(holder, key) in _of_one_owner():
                parts = holder[key] = holder[key] if kind is not tuple else list(holder[key])
                try:
                    for part in parts if kind is dict else range(len(parts)):
                        self._move(parts, part, (*path, part), position)
                finally:
                    holder[key] = parts if kind is not tuple else tuple(parts)
        elif issubclass(kind, torch.Tensor) and (path in self._batches if position else stacks_as_plain(holder[key])):
            with without_subclass_hooks():
                if _is_plain(holder[key]) and _counts(holder, key) in _of_one_owner():
                    holder[key] = self._row(holder[key], path, position)

    def _row(self, tensor: torch.Tensor, path: _Path, position: int) -> torch.Tensor:
        form = type(tensor), tensor.dtype, tensor.shape
        if not position and (room := self._allocate(self._length * tensor.nbytes)) is not None:
            whole = torch.frombuffer(room, dtype=tensor.dtype).view(self._length, *tensor.shape)
            self._batches[path] = _Batch(whole, whole.unbind(), form)
        batch = self._batches.get(path)
        return batch.rows[position].copy_(tensor) if batch is not None and batch.form == form else tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    unusual = tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return not unusual and tensor.is_cpu and tensor.nbytes >= SMALL_BYTES and not tensor.untyped_storage().is_shared()


def _counts(holder: Any, key: Any) -> tuple[int, ...]:
    return (sys.getrefcount(holder[key]),) if type(holder[key]) in _CONTAINERS else references(holder[key])


@functools.cache
def _of_one_owner() -> frozenset[tuple[int, ...]]:
    """The `_counts` of a container, a tensor and a view that only their holder refers to, in this Python and torch."""
    probes = [[None], torch.empty(2, device="cpu"), torch.empty(2, device="cpu")[1:]]
    return frozenset(_counts(probes, number) for number in range(len(probes)))
