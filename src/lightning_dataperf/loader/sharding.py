"""How a loader's samples are split among the ranks."""

from typing import Any

from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_dataperf.compat import lightning
from lightning_dataperf.loader import wrappers

_MAX_NESTING = 8


def data_rank(loader: Any, default: int) -> int:
    """Under tensor parallelism several processes share one shard, and must draw the same augmentation for it.

    With a `default` of 0, ranks whose samplers name no rank draw alike if torch is seeded alike, as stock workers do.
    """
    samplers = [sampler for inner in wrappers.inner_loaders(loader)[:1] for sampler in samplers_of(inner)]
    ranks = (getattr(sampler, name, None) for sampler in samplers for name in ("rank", "process_index"))
    return next((rank for rank in ranks if type(rank) is int), default)


def is_sharded(loader: Any) -> bool | None:
    """Whether each rank gets its own samples from this loader; `None` if we cannot tell."""
    if not wrappers.is_dataloader(loader) or isinstance(loader.dataset, IterableDataset):
        return True  # No framework would have sharded it, or one has.
    samplers = samplers_of(loader)
    if any(isinstance(sampler, DistributedSampler) or hasattr(sampler, "rank") for sampler in samplers):
        return True
    whole = len(samplers) <= 2 and type(samplers[-1]) in (SequentialSampler, RandomSampler, WeightedRandomSampler)
    return False if whole and not isinstance(loader.dataset, Subset) else None


def samplers_of(loader: Any) -> list[Any]:
    """A DataLoader's batch sampler or sampler, and then each sampler that the one before wraps."""
    batch_sampler = lightning.inner_batch_sampler(loader.batch_sampler)
    if batch_sampler is None:
        return [loader.sampler]
    found = [batch_sampler]
    while len(found) < _MAX_NESTING and (inner := getattr(found[-1], "sampler", None)) is not None:
        found.append(inner)
    return found
