"""Gathering a batch from an in-memory table with one operation for each column, and no call for each row."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from lightning_dataperf.compat.torch import collates_tensors_as_stock
from lightning_dataperf.loader.transport.collate import SMALL_BYTES, Allocate

_MIN_ROWS = 8
"""Fewer are as quick row by row."""
_READING = ("__getitem__", "__getitems__")

_Part = tuple[tuple[torch.Tensor, ...], np.ndarray, np.ndarray]
"""One table's columns, the rows to take from it, and their places in the batch."""


class _NotATable(Exception):
    """The batch must be loaded row by row, which also raises the user's own error for a bad index."""


def gather(dataset: Any, collate_fn: Any, indices: Any, allocate: Allocate) -> list[torch.Tensor] | None:
    """The batch that `collate_fn` would make of these rows, or `None` if this is no plain table."""
    if collate_fn is not default_collate or type(indices) is not list or len(indices) < _MIN_ROWS:
        return None
    try:
        parts = _parts(dataset, _numbers(indices), np.arange(len(indices)))
    except _NotATable:
        return None
    layouts = {tuple((column.dtype, column.shape[1:]) for column in columns) for columns, _, _ in parts}
    if len(layouts) != 1 or not collates_tensors_as_stock():
        return None
    batch = [_empty((len(indices), *shape), dtype, allocate) for dtype, shape in layouts.pop()]
    for columns, rows, places in parts:
        for column, out in zip(columns, batch, strict=True):
            if len(parts) == 1:
                torch.index_select(column, 0, torch.from_numpy(rows), out=out)
            else:
                out[torch.from_numpy(places)] = column.index_select(0, torch.from_numpy(rows))
    return batch


def is_table(dataset: Any) -> bool:
    """Whether `gather` is worth trying on it."""
    if _reads_as(dataset, Subset):
        return is_table(dataset.dataset)
    if _reads_as(dataset, ConcatDataset):
        return all(map(is_table, dataset.datasets))
    return _reads_as(dataset, TensorDataset)


def _parts(dataset: Any, rows: np.ndarray, places: np.ndarray) -> list[_Part]:
    if not any(_reads_as(dataset, kind) for kind in (TensorDataset, Subset, ConcatDataset)) or rows.min() < 0:
        raise _NotATable
    if isinstance(dataset, Subset):
        return _parts(dataset.dataset, _looked_up(dataset.indices, rows), places)
    if isinstance(dataset, ConcatDataset):
        starts, owners = [0, *dataset.cumulative_sizes], np.searchsorted(dataset.cumulative_sizes, rows, "right")
        used = np.unique(owners).tolist()
        if used[-1] >= len(dataset.datasets) or len(used) * _MIN_ROWS > len(rows):
            raise _NotATable
        chosen = ((number, owners == number) for number in used)
        return [
            part
            for number, mask in chosen
            for part in _parts(dataset.datasets[number], rows[mask] - starts[number], places[mask])
        ]
    last = rows.max()
    if not all(_is_plain(column) and last < len(column) for column in dataset.tensors):
        raise _NotATable
    return [(dataset.tensors, rows, places)]


def _reads_as(dataset: Any, kind: type) -> bool:
    own = type(dataset)
    return issubclass(own, kind) and all(getattr(own, name, None) is getattr(kind, name, None) for name in _READING)


def _numbers(indices: list[Any]) -> np.ndarray:
    if not set(map(type, indices)) <= {int, np.int64, np.int32}:
        raise _NotATable
    try:
        return np.fromiter(indices, np.int64, len(indices))
    except OverflowError:
        raise _NotATable from None


def _looked_up(indices: Any, rows: np.ndarray) -> np.ndarray:
    if type(indices) not in (list, tuple, range, np.ndarray, torch.Tensor) or rows.max() >= len(indices):
        raise _NotATable
    if isinstance(indices, torch.Tensor):
        return _numbers(indices[torch.from_numpy(rows)].tolist() if indices.dtype != torch.uint8 else [None])
    return _numbers(list(map(indices.__getitem__, rows.tolist())))


def _is_plain(column: Any) -> bool:
    return (
        type(column) is torch.Tensor
        and column.is_cpu
        and column.layout == torch.strided
        and not (column.requires_grad or column.is_quantized or column.is_nested)
        and column.dtype not in (torch.uint16, torch.uint32, torch.uint64)  # torch cannot index these.
        and column.ndim > 0
        and (column.ndim not in (5, 6) or column.is_contiguous())  # `stack` would keep a channels-last layout.
    )


def _empty(shape: tuple[int, ...], dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    room = allocate(size) if size >= SMALL_BYTES else None
    if room is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(room, dtype=dtype).view(shape).detach()
