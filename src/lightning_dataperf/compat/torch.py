"""Every private API of torch that the loader touches."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

__all__ = ["collate_tensor_fn", "default_collate_fn_map"]

MAKE_ITERATOR = "_get_iterator"
"""The DataLoader method that starts its workers. Subclasses with their own `__iter__` reach it in the end."""

ITERATION_METHODS = ("__iter__", "__len__", MAKE_ITERATOR, "_index_sampler", "_auto_collation")
"""A subclass that overrides none of these yields what a DataLoader would."""


def set_worker_info(worker_id: int, count: int, seed: int, dataset: Any) -> None:
    """What `get_worker_info()` returns in this process."""
    worker._worker_info = worker.WorkerInfo(id=worker_id, num_workers=count, seed=seed, dataset=dataset)


def worker_processes(iterator: Any) -> list[Any] | None:
    """Those of a stock iterator, or `None` for an iterator that we do not know."""
    return getattr(iterator, "_workers", None)


def has_received(iterator: Any) -> bool:
    """Whether a stock iterator has had a batch from its workers, or has ended."""
    return bool(getattr(iterator, "_rcvd_idx", 1) or getattr(iterator, "_shutdown", False))


def without_subclass_hooks() -> AbstractContextManager[Any]:
    """Inside it, a tensor subclass behaves as a plain tensor."""
    return torch._C.DisableTorchFunctionSubclass()


def write_count(tensor: torch.Tensor) -> int:
    """Goes up with each in-place operation in this process."""
    return tensor._version


def reduce_subclass(tensor: torch.Tensor) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """How to pickle a tensor subclass as a plain tensor plus its type and attributes, if torch would rebuild it so."""
    kind = type(tensor)
    if (
        kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__
        or kind.__torch_dispatch__ != torch.Tensor.__torch_dispatch__
    ):
        return None
    with without_subclass_hooks():
        plain = tensor.as_subclass(torch.Tensor)
    state = torch._utils._get_obj_state(tensor)
    return torch._tensor._rebuild_from_type_v2, (torch.as_tensor, kind, (plain,), state)
