"""How a loader's samples are split among the ranks."""

from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_dataperf.compat import lightning


def data_rank(loader: Any, global_rank: int) -> int:
    """Under tensor parallelism several processes share one shard, and must draw the same augmentation for it."""
    samplers = _samplers(loader) if isinstance(loader, DataLoader) else []
    return next((sampler.rank for sampler in samplers if type(getattr(sampler, "rank", None)) is int), global_rank)


def is_sharded(loader: Any) -> bool | None:
    """Whether each rank gets its own samples from this loader; `None` if we cannot tell."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True  # No framework would have sharded it.
    samplers = _samplers(loader)
    if any(isinstance(sampler, DistributedSampler) or hasattr(sampler, "rank") for sampler in samplers):
        return True
    whole = type(samplers[-1]) in (SequentialSampler, RandomSampler, WeightedRandomSampler)
    return False if whole and not isinstance(loader.dataset, Subset) else None


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    batch_sampler = lightning.inner_batch_sampler(loader.batch_sampler)
    return [loader.sampler] if batch_sampler is None else [batch_sampler, getattr(batch_sampler, "sampler", None)]
