"""Finding the DataLoaders inside a library's wrapper or subclass."""

import multiprocessing.context
import types
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_dataperf.compat import lightning

_MAX_DEPTH, _MAX_MEMBERS = 8, 64
_claimed: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def is_dataloader(loader: object) -> bool:
    """Unlike `isinstance`, this is false for a wrapper that only passes for one, as accelerate's does."""
    return issubclass(type(loader), DataLoader)


def is_bare(loader: object) -> bool:
    """Whether it is a DataLoader with no `__iter__` or `__len__` of a library's or the user's."""
    kind: Any = type(loader)
    return is_dataloader(loader) and kind.__iter__ is DataLoader.__iter__ and kind.__len__ is DataLoader.__len__


def has_own_context(loader: DataLoader[Any]) -> bool:
    """As MONAI's `ThreadDataLoader` can have, whose workers are threads."""
    context = loader.multiprocessing_context
    return context is not None and type(context).__module__ != multiprocessing.context.__name__


def inner_loaders(loader: object) -> list[DataLoader[Any]]:
    """The loader itself if it is a DataLoader, and else those that it holds, the nearest first."""
    found: list[Any] = []
    seen, level = {id(loader)}, [loader]
    for _ in range(_MAX_DEPTH):
        found += filter(is_dataloader, level)
        members = {id(member): member for holder in level for member in _members(holder)}
        level = [member for key, member in members.items() if key not in seen]
        seen.update(members)
    return found


def inner_name(name: str, number: int) -> str:
    """For messages and reports, where a wrapper holds several DataLoaders."""
    return f"{name}[inner {number}]" if number else name


def claim(loader: DataLoader[Any]) -> None:
    """Keep `dataperf run --tune` from tuning a loader that has a tuner already."""
    _claimed[id(loader)] = loader


def is_claimed(loader: DataLoader[Any]) -> bool:
    return id(loader) in _claimed


def _members(holder: object) -> list[Any]:
    """Only what can be iterated can pass batches on, so a model or a config that the wrapper holds is not entered."""
    kind = type(holder)
    if issubclass(kind, (list, tuple, dict)):
        members: Any = holder.values() if isinstance(holder, dict) else holder
        return list(members) if len(members) <= _MAX_MEMBERS else []
    closed = (DataLoader, torch.nn.Module, torch.Tensor, type, types.ModuleType, *lightning.hub_types())
    if issubclass(kind, closed) or (issubclass(kind, Dataset) and not issubclass(kind, IterableDataset)):
        return []
    return list(getattr(holder, "__dict__", {}).values()) if hasattr(kind, "__iter__") else []
