"""Every private API of torch that the loader touches."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

__all__ = ["collate_tensor_fn", "default_collate_fn_map"]

MAKE_ITERATOR = "_get_iterator"
"""The DataLoader method that starts its workers. Subclasses with their own `__iter__` reach it in the end."""

ITERATION_METHODS = (MAKE_ITERATOR, "_index_sampler", "_auto_collation")
"""A subclass that overrides none of these has a DataLoader's iterator beneath its own `__iter__`."""

_SETTINGS = (
    *("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "generator", "_dataset_kind", "pin_memory"),
    *("num_workers", "prefetch_factor", "persistent_workers", "timeout", "worker_init_fn"),
)
_CONTEXT = "_DataLoader__multiprocessing_context"


def plain_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A DataLoader with the same settings and the same dataset and sampler objects, and nothing of a subclass's."""
    plain: DataLoader[Any] = object.__new__(DataLoader)
    vars(plain).update({name: getattr(loader, name) for name in (*_SETTINGS, "collate_fn", _CONTEXT)})
    return plain


def same_settings(one: DataLoader[Any], other: DataLoader[Any]) -> bool:
    """Apart from `collate_fn`."""
    return all(getattr(one, name) is getattr(other, name) for name in (*_SETTINGS, _CONTEXT))


class LikeAStockIterator(Iterator[Any]):
    """The private parts of a DataLoader's iterator that torch and the libraries which subclass it use."""

    yielded = 0
    _workers = ()

    def restart(self, loader: DataLoader[Any]) -> None:
        raise NotImplementedError

    def stop_workers(self) -> None:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return True  # Without this, Python would ask an endless sampler for its length.

    @property
    def _num_yielded(self) -> int:
        return self.yielded

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self.restart(loader)

    def _shutdown_workers(self) -> None:
        self.stop_workers()


LOADER_ITERATORS = (dataloader._BaseDataLoaderIter, LikeAStockIterator)


def an_optimiser_exists() -> bool:
    """torch marks an optimiser class's `step` when the first of that class is made."""
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(getattr(kind.step, "hooked", False) for kind in kinds)


def has_persistent_iterator(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers and getattr(loader, "_iterator", None) is not None


def forget_persistent_iterator(loader: DataLoader[Any], kind: type) -> None:
    if isinstance(getattr(loader, "_iterator", None), kind):
        loader._iterator = None


def tap_indices(iterator: Any, tap: Callable[[Callable[[], Any]], Any]) -> Iterator[Any]:
    """Have a stock iterator take each batch's indices from `tap`, which is given the function that draws them."""
    tapped: Iterator[Any] = map(tap, itertools.repeat(iterator._sampler_iter.__next__))
    iterator._sampler_iter = tapped
    return tapped


def collates_tensors_as_stock() -> bool:
    """False if the user has registered a function of their own for tensors with `default_collate`."""
    return default_collate_fn_map[torch.Tensor] is collate_tensor_fn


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


CUDA_INIT = "_lazy_init"
"""The function of `torch.cuda` that a process's first use of CUDA goes through."""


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


def is_plain_eager() -> bool:
    """Whether operations simply run here, in single precision: nothing compiles, traces or transforms them."""
    if torch.compiler.is_compiling():
        return False
    try:
        modes = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
        transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
        is_traced = torch.jit.is_tracing()
    except AttributeError:
        return False
    return not (modes or transformed or is_traced) and torch.get_default_dtype() is torch.float32
