"""The private parts of torch and `multiprocessing` that our transport touches in a stock worker."""

import inspect
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data._utils.fetch import _IterableDatasetFetcher as IterableFetcher
from torch.utils.data._utils.fetch import _MapDatasetFetcher as MapFetcher

from lightning_dataperf.process.patches import unpatched

__all__ = ["IterableFetcher", "MapFetcher"]

COUNTS_REFERENCES = hasattr(torch._C, "_storage_Use_Count") and hasattr(torch.Tensor, "_use_count")
"""Whether `references` works. It does not in torch 2.5 without CUDA."""
_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")


def replace_worker_arguments(process: Any, replace: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """If `process` is to be a stock worker, passes its `collate_fn` and `worker_init_fn` through `replace`."""
    target = getattr(process, "_target", None)
    if inspect.isfunction(target) and target.__name__ == "_worker_loop" and target.__module__ in _WORKER_MODULES:
        bound = inspect.signature(target).bind(*process._args, **process._kwargs)
        named = bound.arguments
        named["collate_fn"], named["init_fn"] = replace(named["collate_fn"], named["init_fn"])
        process._args, process._kwargs = bound.args, bound.kwargs


def fetches_as_stock() -> bool:
    """False if other code has replaced the function that asks a dataset for a batch's samples."""
    return bool(getattr(unpatched(MapFetcher.fetch), "__globals__", {}).get("__name__") == MapFetcher.__module__)


def has_process_reducer(kind: type) -> bool:
    """Whether `multiprocessing` hands such objects over in a way of its own, as it does sockets. Storages apart."""
    return kind in ForkingPickler._extra_reducers and kind.__module__ != "torch.storage"  # type: ignore[attr-defined]


def stacks_as_plain(tensor: torch.Tensor) -> bool:
    """True of a plain tensor, and of torchvision's pictures unless `set_return_type` has been called."""
    kind = type(tensor)
    if kind is torch.Tensor:
        return True
    return kind.__module__.startswith("torchvision.tv_tensors.") and type(tensor.new_empty(0)) is torch.Tensor


def references(tensor: Any) -> tuple[int, ...]:
    """Counts of all that refers to a tensor or its memory. What they are for one owner depends on the release."""
    storage, base = tensor.untyped_storage(), tensor._base
    of_memory = sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata), storage.resizable()
    own = sys.getrefcount(tensor), weakref.getweakrefcount(tensor), tensor._use_count()
    if base is None:
        return *of_memory, *own
    return *of_memory, *own, sys.getrefcount(base), weakref.getweakrefcount(base), base._use_count()
