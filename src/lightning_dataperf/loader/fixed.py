"""The fixed placement: the stock iterator and the user's worker count, with our transport and allocator."""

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

from lightning_dataperf.compat.torch import MAKE_ITERATOR, has_received, worker_processes
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.placement import HANG_ADVICE
from lightning_dataperf.loader.planned import PlannedLoader
from lightning_dataperf.loader.transport.ring import Rings
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.process import child
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import garbage

_COPIED = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Fixed:
    """Chains our functions onto the loader's `collate_fn` and `worker_init_fn`, only while it starts its workers."""

    def __init__(self, loader: DataLoader[Any], tuner: Tuner) -> None:
        self._loader, self._tuner = loader, tuner
        self._rings: Rings | None = None
        self._workers: list[Any] | None = None
        self._hang_watch: _HangWatch | None = None

    def start(self) -> Iterator[Any]:
        if isinstance(self._loader, PlannedLoader):
            return self._loader.delivering(self._start)
        return self._start()

    def close(self) -> None:
        self._rings = self._workers = None

    def _start(self) -> Iterator[Any]:
        with Patches() as patches:
            patches.wrap(self._loader, MAKE_ITERATOR, self.make_iterator)
            return DataLoader.__iter__(self._loader)

    def make_iterator(self, make: Callable[[], Any]) -> Any:
        """`make` is the loader's own `_get_iterator`."""
        loader = self._loader
        if self._tuner.failed or not loader.num_workers:
            return make()
        try:
            rings = self._free_rings()
        except Exception as error:
            self._tuner.fail(error)
            return make()
        users = loader.collate_fn, loader.worker_init_fn
        loader.collate_fn = partial(rings.collate, users[0])
        loader.worker_init_fn = partial(_set_up_worker, users[1], gc.isenabled())
        try:
            with garbage.paused():
                iterator = make()
        finally:
            loader.collate_fn, loader.worker_init_fn = users
        self._workers = worker_processes(iterator)
        if self._workers and self._hang_watch is None and not self._tuner.evidence.hangs:
            self._hang_watch = _HangWatch(iterator, self._workers, self._tuner)
        return iterator

    def _free_rings(self) -> Rings:
        """The last pass's, whose pages are already there, if its workers have ended."""
        shape = (self._loader.num_workers, self._loader.prefetch_factor or 1)
        ended = self._workers is not None and not any(process.is_alive() for process in self._workers)
        if self._rings is None or self._rings.shape != shape or not ended:
            self._rings = Rings(*shape)
        self._rings.reclaim()
        return self._rings


def _set_up_worker(users: Callable[[int], None] | None, collects: bool, worker_id: int) -> None:
    """Nothing here may change a result, so the thread counts stay as the stock worker has them."""
    child.spare_inherited_objects(collects)
    child.keep_large_allocations()
    if users is not None:
        users(worker_id)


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


class _RelaySampler:
    """Yields whatever it was last given."""

    indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class Relay:
    """A stock loader with the user's settings, for indices that we have begun to draw: none is lost or repeated."""

    def __init__(self, loader: DataLoader[Any], tuner: Tuner) -> None:
        self._sampler, self._generator = _RelaySampler(), torch.Generator()
        settings = {name: getattr(loader, name) for name in _COPIED}
        if loader.batch_sampler is None:
            settings |= {"sampler": self._sampler, "batch_size": None}
        else:
            settings |= {"batch_sampler": self._sampler}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user has had these for their own loader.
            self._loader = DataLoader(loader.dataset, generator=self._generator, **settings)
        wrappers.claim(self._loader)
        self._users, self._fixed = loader, Fixed(self._loader, tuner)

    def start(self, indices: Iterator[Any], base_state: torch.Tensor | None) -> Iterator[Any]:
        """With `base_state`, its workers get the seeds that the user's own would have."""
        self._sampler.indices, self._loader.collate_fn = indices, self._users.collate_fn
        if base_state is not None:
            self._generator.set_state(base_state)
        return self._fixed.start()
