"""Carrying on with stock loading from the middle of a pass."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_dataperf.loader.seeding import integer_seed

_COPIED = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class _Relay:
    """A sampler that yields whatever it was last given."""

    indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class StockLoading:
    """A DataLoader with the user's settings that reads our feed, so that no sample is lost or repeated."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._relay = _Relay()
        sampling: dict[str, Any] = (
            {"sampler": self._relay, "batch_size": None}
            if loader.batch_sampler is None
            else {"batch_sampler": self._relay}
        )
        self._generator = torch.Generator()  # Its base seed must not come from the main random state again.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user has had these for their own loader.
            settings = {name: getattr(loader, name) for name in _COPIED}
            self._loader = DataLoader(loader.dataset, generator=self._generator, **sampling, **settings)

    def batches(self, replay: list[Any], indices: Iterator[Any], key: bytes) -> Iterator[Any]:
        """The batches for `indices`. Those for `replay` come first and are dropped: workers may keep state."""
        self._relay.indices = itertools.chain(replay, indices)
        self._generator.manual_seed(integer_seed(key))
        batches = iter(self._loader)
        for _ in replay:
            next(batches)
        return batches
