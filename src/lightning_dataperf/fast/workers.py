"""Our transport and allocator in a stock DataLoader's worker.

They go in as the worker's process starts, so they reach every loader, and no loader or iterator is changed.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from lightning_dataperf.compat.torch import collates_tensors_as_stock
from lightning_dataperf.compat.workers import COUNTS_REFERENCES, MapFetcher, fetches_as_stock, replace_worker_arguments
from lightning_dataperf.kernels.status import Status
from lightning_dataperf.loader.transport.ring import Rings, Sent
from lightning_dataperf.loader.transport.rows import Rows
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import datasets
from lightning_dataperf.util.log import warn_fallback

_PREFETCH = 4  # A worker's arguments do not say. With a much deeper queue, some batches take the stock path.


def equip(process: Any, status: Status) -> Rings | None:
    """Before `process` starts. Batches can be received from it for as long as the result is kept."""
    made: list[Rings] = []

    def replace(collate_fn: Any, init_fn: Any) -> tuple[Any, Any]:
        made.append(Rings(1, _PREFETCH))
        return _Collator(collate_fn, made[0], status), partial(_set_up, init_fn)

    replace_worker_arguments(process, replace)
    return made[0] if made else None


def _set_up(users: Callable[[int], None] | None, worker_id: int) -> None:
    if COUNTS_REFERENCES and fetches_as_stock():
        Patches().wrap(MapFetcher, "fetch", _fetch)
    child.set_up_stock_worker(users, gc.isenabled(), worker_id)


def _fetch(inner: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
    """A loader that the dataset runs within this worker comes here too."""
    collator = fetcher.collate_fn
    if type(collator) is _Collator and fetcher.auto_collation and collator.can_write_rows(fetcher.dataset, indices):
        return collator.load(fetcher.dataset, indices)
    return inner(fetcher, indices)


class _Collator:
    """Stands in for the user's `collate_fn` in one worker."""

    def __init__(self, collate_fn: Callable[[Any], Any], rings: Rings, status: Status) -> None:
        self._collate_fn, self._rings, self._status = collate_fn, rings, status
        self._is_needed, self._writes_rows = True, collate_fn is default_collate

    @labels.stage("collate")
    def __call__(self, samples: Any) -> Any:
        if not self._is_needed or self._status.ended[0]:
            return self._collate_fn(samples)
        return self._rings.collate(self._collated, samples)

    def can_write_rows(self, dataset: Any, indices: Any) -> bool:
        """Whether the stock loader would load these samples one by one, and then only stack them."""
        if not self._writes_rows or self._status.ended[0] or not collates_tensors_as_stock():
            return False
        flat = type(indices) is list and not any(isinstance(index, list) for index in indices)
        return flat and datasets.loads_one_by_one(dataset)

    @labels.stage("dataset")
    def load(self, dataset: Any, indices: list[Any]) -> Any:
        claim, samples = self._rings.claim(), []
        rows = None if claim is None else Rows(claim.writer.allocate, len(indices))
        with labels.Fetch(dataset, indices) as fetch:
            for index in fetch.each():
                samples.append(dataset[index])
                if rows is not None and self._writes_rows and (len(samples) == 1 or not rows.is_empty):
                    fetch.index = None  # A slot's first use is slow, which is no fault of this sample.
                    self._move_last(rows, samples)
        return self(samples) if claim is None else self._rings.collate_into(claim, default_collate, samples, rows)

    def _move_last(self, rows: Rows, samples: list[Any]) -> None:
        try:
            rows.move_last(samples)
        except Exception as error:
            self._writes_rows = False
            warn_fallback("samples cannot be written into their batch one by one, so they are stacked", error)

    def _collated(self, samples: Any) -> Any:
        batch = self._collate_fn(samples)
        self._is_needed = not isinstance(batch, Sent)  # The tuner has given this loader our transport already.
        return batch
