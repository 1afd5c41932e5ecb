"""A DataLoader whose sampler plans whole batches, and hears of each one as it is handed to the loop."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler


class PlannedSampler(DistributedSampler[Any], SequentialSampler):
    """It may be asked any distance ahead. Its bases stop Lightning from replacing it, to shard or to overfit."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.num_replicas, self.epoch, self.shuffle = rank, world_size, 0, False

    def deliver(self, loaded: Iterator[Any]) -> Iterator[Any]:
        raise NotImplementedError


class PlannedLoader(DataLoader[Any]):
    """Passes its batches through its sampler's `deliver`."""

    def __iter__(self) -> Any:
        """Nothing begins before the first batch is asked for: Lightning calls `iter()` before it restores state."""
        assert isinstance(self.sampler, PlannedSampler)
        yield from self.sampler.deliver(super().__iter__())
