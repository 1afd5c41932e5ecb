"""Making `default_collate` stack samples straight into memory that we supply."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lightning_dataperf.compat.torch import collate_tensor_fn, default_collate_fn_map
from lightning_dataperf.compat.workers import stacks_as_plain

Allocate = Callable[[int], np.ndarray | None]

SMALL_BYTES = 32 << 10
"""Smaller tensors get ordinary memory, so that keeping a batch's labels does not hold on to its images."""


def nowhere(size: int) -> None:
    """The `Allocate` that leaves a batch in ordinary memory."""


class Stacked(Protocol):
    """Knows the samples that were written into their batch as they were loaded."""

    def batch_of(self, samples: Any) -> torch.Tensor | None: ...


class CollatingInto:
    """Uses torch's table of collate functions, so it also serves a `collate_fn` that calls `default_collate`."""

    def __init__(self, allocate: Allocate, had_workers: bool, rows: Stacked | None = None) -> None:
        self._allocate, self._had_workers, self._rows = allocate, had_workers, rows
        self._thread = threading.get_ident()

    def __enter__(self) -> None:
        if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:  # Else the user's, or another thread's.
            default_collate_fn_map[torch.Tensor] = self

    def __exit__(self, *exception: object) -> None:
        if default_collate_fn_map[torch.Tensor] is self:
            default_collate_fn_map[torch.Tensor] = collate_tensor_fn

    def __call__(self, samples: Any, *, collate_fn_map: Any = None) -> Any:
        if self._rows is not None and (batch := self._rows.batch_of(samples)) is not None:
            return batch
        first = samples[0]
        unusual = not stacks_as_plain(first) or first.is_quantized or first.requires_grad
        ours = threading.get_ident() == self._thread and first.layout == torch.strided and not first.is_nested
        if not ours or (unusual and self._had_workers and get_worker_info()):
            return collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
        try:
            return _stack(samples, self._allocate, self._had_workers)
        except Exception:
            if not (self._had_workers and get_worker_info()):
                raise
        return collate_tensor_fn(samples, collate_fn_map=collate_fn_map)  # For the stock worker's own error.


def _stack(samples: Any, allocate: Allocate, had_workers: bool) -> torch.Tensor:
    """Stock workers give a contiguous batch of the first sample's type. The main process lets `stack` choose both."""
    first = samples[0]
    shape, size = (len(samples), *first.shape), len(samples) * first.numel() * first.element_size()
    if size >= SMALL_BYTES and stacks_as_plain(first) and all(_plain(each, first, had_workers) for each in samples):
        room = allocate(size)
        if room is not None:
            return torch.stack(samples, out=torch.frombuffer(room, dtype=first.dtype).view(shape).detach())
    if had_workers and stacks_as_plain(first) and not first.is_quantized:
        return torch.stack(samples, out=first.new_empty(shape))
    return torch.stack(samples)


def _plain(sample: Any, first: torch.Tensor, had_workers: bool) -> bool:
    return (
        type(sample) is type(first)
        and sample.dtype == first.dtype
        and sample.is_cpu
        and not (sample.requires_grad or sample.is_quantized)
        # With four or five dimensions, `stack` passes a channels-last layout on to the batch.
        and (had_workers or sample.ndim not in (4, 5) or sample.is_contiguous())
    )
