"""Which loaders we can stand in for, and whether one has been sharded."""

import sys
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    MapDataPipe,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.planned import PlannedLoader
from lightning_dataperf.loader.safety.survey import Survey

_LOADING_METHODS = ("__iter__", "__len__", "_get_iterator", "_index_sampler", "_auto_collation")


def loader_obstacle(loader: object) -> str | None:
    """Why we cannot tell what this loader would yield, if we cannot."""
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        return f"it is a {name}, not a torch DataLoader"
    if isinstance(loader.dataset, (IterableDataset, MapDataPipe)):
        return (
            f"{type(loader.dataset).__name__} is an IterableDataset or a data pipe, whose samples depend on the worker "
            "count. If it waits for data, split it among workers with `get_worker_info()`, then raise `num_workers`"
        )
    known = PlannedLoader if isinstance(loader, PlannedLoader) else DataLoader
    if hasattr(loader, "state_dict") and known is DataLoader:
        return f"{name} saves its own state, which holds for one worker count"
    for method in _LOADING_METHODS:
        if getattr(type(loader), method) is not getattr(known, method):
            return f"{name} has its own `{method}`"
    if sys.platform == "win32":
        return "our workers do not run on Windows"
    return None


def dataset_obstacle(survey: Survey, had_workers: bool) -> str | None:
    if survey.iterator:
        return f"`{survey.iterator}` is an iterator, and each worker would run through its own copy"
    if survey.unshareable and not had_workers:
        return (
            f"{survey.unshareable}, which workers cannot share. "
            "To have it tuned, create that inside a `worker_init_fn` and pass `num_workers=1`"
        )
    return None


def sharding(loader: Any) -> bool | None:
    """Whether each rank gets its own samples from this loader; `None` if we cannot tell."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True  # No framework would have sharded it.
    batch_sampler = lightning.inner_batch_sampler(loader.batch_sampler)
    samplers = [loader.sampler] if batch_sampler is None else [batch_sampler, getattr(batch_sampler, "sampler", None)]
    if any(isinstance(sampler, DistributedSampler) or hasattr(sampler, "rank") for sampler in samplers):
        return True
    whole = type(samplers[-1]) in (SequentialSampler, RandomSampler, WeightedRandomSampler)
    return False if whole and not isinstance(loader.dataset, Subset) else None
