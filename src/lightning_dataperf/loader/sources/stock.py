"""The fixed placement: the stock iterator and the user's worker count, with our transport and allocator."""

import contextlib
import gc
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_dataperf.compat.torch import (
    forget_persistent_iterator,
    has_persistent_iterator,
    has_received,
    worker_processes,
)
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.placement import HANG_ADVICE
from lightning_dataperf.loader.sources.indices import IndexStream
from lightning_dataperf.loader.transport.ring import Rings
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.process import child
from lightning_dataperf.util import garbage

_OF_WORKERS = ("timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "persistent_workers")


def with_our_transport(loader: DataLoader[Any], make_stock: Callable[[], Any], tuner: Tuner) -> Any:
    """Chains our functions onto the loader's `collate_fn` and `worker_init_fn`, only while it starts its workers."""
    if tuner.failed or not tuner.is_fixed or has_persistent_iterator(loader):
        return make_stock()
    try:
        rings = Rings(loader.num_workers, loader.prefetch_factor or 1)
    except Exception as error:
        tuner.fail(error)
        return make_stock()
    users = loader.collate_fn, loader.worker_init_fn
    loader.collate_fn = partial(rings.collate, users[0])
    loader.worker_init_fn = partial(child.set_up_stock_worker, users[1], gc.isenabled())
    try:
        with garbage.paused():
            iterator = make_stock()
    finally:
        loader.collate_fn, loader.worker_init_fn = users
    with contextlib.suppress(TypeError):  # Not every iterator takes a weak reference.
        weakref.finalize(iterator, rings.free_pages).atexit = False
    if (workers := worker_processes(iterator)) and not tuner.passes and not tuner.evidence.hangs:
        _HangWatch(iterator, workers, tuner)
    tuner.passes += 1
    return iterator


class _HangWatch(threading.Thread):
    """Says so if the stock workers hang before their first batch, while the main thread waits for it."""

    def __init__(self, iterator: Any, workers: list[Any], tuner: Tuner) -> None:
        super().__init__(name="dataperf-hang-watch", daemon=True)
        self._iterator, self._tuner = weakref.ref(iterator), tuner
        self._detectors = [child.HangDetector(process.pid) for process in workers]
        self.start()

    def run(self) -> None:
        while not has_received(self._iterator()):
            if any(detector.hangs() for detector in self._detectors):
                self._tuner.tell_once("hang", f"{child.HANG_REASON}. {HANG_ADVICE}")
                return
            time.sleep(0.25)


class _GivenIndices:
    """A sampler that yields whatever it was last given."""

    indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class StockFallback:
    """A stock loader with the user's settings, for indices that we have begun to draw: none is lost or repeated."""

    def __init__(self, users: DataLoader[Any], workers: int, tuner: Tuner) -> None:
        self._users, self._tuner, self._sampler, self._generator = users, tuner, _GivenIndices(), torch.Generator()
        settings: dict[str, Any] = {name: getattr(users, name) for name in _OF_WORKERS if workers}
        if users.batch_sampler is None:
            settings |= {"sampler": self._sampler, "batch_size": None}
        else:
            settings |= {"batch_sampler": self._sampler}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user has had these for their own loader.
            self._loader = DataLoader(users.dataset, num_workers=workers, generator=self._generator, **settings)
        wrappers.claim(self._loader)

    def start(self, indices: IndexStream) -> Iterator[Any]:
        """Its workers get the seeds that the user's own would have."""
        self._sampler.indices, self._loader.collate_fn = indices.hand_over(), self._users.collate_fn
        if indices.base_state is not None:
            self._generator.set_state(indices.base_state)
        batches: Iterator[Any] = with_our_transport(self._loader, partial(iter, self._loader), self._tuner)
        return batches

    def close(self) -> None:
        forget_persistent_iterator(self._loader, object)


class StockSource:
    """One pass of a `StockFallback`."""

    def __init__(self, fallback: StockFallback) -> None:
        self._fallback = fallback

    def start(self, state: IndexStream) -> None:
        self._indices, self._batches = state, self._fallback.start(state)

    def next(self) -> Any:
        return next(self._batches)

    def peek(self) -> None:
        return None

    def state(self) -> IndexStream:
        return self._indices

    def close(self) -> None:
        self._batches = iter(())
