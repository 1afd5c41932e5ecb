"""The one route to a DataLoader: an `Attachment` makes its iterators in place of its `_get_iterator`.

A wrapper's or subclass's own code thus runs as it is, around our iterator.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import torch as torch_api
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.pinning import Mode, Pinner
from lightning_dataperf.loader.placement import Kind, Placement, place
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.loader.seeds import EpochPosition
from lightning_dataperf.loader.sources.base import BatchSource, StepDown
from lightning_dataperf.loader.sources.elastic import ElasticLoader
from lightning_dataperf.loader.sources.indices import IndexStream, Pace
from lightning_dataperf.loader.sources.no_workers import NoWorkersSource
from lightning_dataperf.loader.sources.stock import StockFallback, StockSource, with_our_transport
from lightning_dataperf.loader.sources.with_workers import WithWorkers
from lightning_dataperf.loader.tuning.budget import Budget
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.process import host
from lightning_dataperf.process.patches import Patches

_OTHER_THREAD = "a background thread reads it, and seeding a batch there would disturb the loop's random numbers"


class Attachment:
    """Places one DataLoader, and starts its passes. It does not keep that loader alive."""

    def __init__(self, tuner: Tuner, position: Callable[[], EpochPosition]) -> None:
        self.tuner, self._position, self.thread = tuner, position, threading.get_ident()
        self.settings: DataLoader[Any] | None = None
        """A plain copy of the loader, as it was when it was placed."""
        self.pace: Pace | None = None
        """Of the loader whose run this one resumes, so that another `num_workers` leaves the order as it was."""
        self.first_pass, self.will_skip, self.pins = True, False, True
        self._elastic: ElasticLoader | None = None
        self._fallback: StockFallback | None = None
        self._pinner: Pinner | None = None
        self._sources: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def is_elastic(self) -> bool | None:
        """`None` until the loader has started."""
        return None if self.settings is None else self._elastic is not None and self._fallback is None

    @property
    def stepped_down(self) -> bool:
        return self._fallback is not None

    def make_iterator(self, loader: DataLoader[Any], make_stock: Callable[[], Any]) -> Any:
        self.place(loader)
        return (
            with_our_transport(loader, make_stock, self.tuner)
            if self._elastic is None
            else LoaderIterator(self, loader)
        )

    def place(self, loader: DataLoader[Any]) -> None:
        """Scan the dataset and decide, unless that has been done for these settings."""
        try:
            if self.settings is not None and torch_api.same_settings(loader, self.settings):
                return
            if self.settings is not None:
                self.close()
            self.settings, self._elastic, self._fallback = torch_api.plain_copy(loader), None, None
            self.first_pass &= not torch_api.has_persistent_iterator(loader)
            evidence = Evidence(obstacle=None if threading.get_ident() == self.thread else _OTHER_THREAD)
            placement = place(loader, None, evidence, self.tuner.max_workers)
            if placement.kind is Kind.ELASTIC and not self.tuner.failed:
                placement = self._place_by_its_dataset(loader, self.settings)
            if placement.kind is not Kind.ELASTIC and not self.tuner.failed:
                self.tuner.place(placement)
        except Exception as error:
            self._elastic = None
            self.tuner.fail(error)

    def start_pass(self, loader: DataLoader[Any]) -> BatchSource:
        elastic, first_pass, self.first_pass = self._elastic, self.first_pass, False
        assert elastic is not None
        elastic.settings.collate_fn = loader.collate_fn
        if type(loader).__len__ is not DataLoader.__len__ and not loader.num_workers:
            with contextlib.suppress(TypeError):
                elastic.epoch_length = len(loader)
        source = self._new_source(elastic)
        indices = IndexStream(elastic.settings, self.pace or Pace.of(loader), first_pass)
        try:
            source.start(indices)
        except StepDown as reason:
            return self.step_down(reason, source)
        return source

    def step_down(self, reason: StepDown, source: BatchSource) -> BatchSource:
        """The stock loader goes on with the pass of `source`, and makes all later ones."""
        source.close()
        stock = self._stock_source(reason)
        stock.start(source.state())
        return stock

    def pinned(self, batches: Iterator[Any], loader: DataLoader[Any]) -> Iterator[Any]:
        if self._pinner is None and self.pins and loader.pin_memory and (cuda := cuda_api.cuda()):
            self._pinner = Pinner(cuda, lambda starts_pass: Mode.PINNED, as_stock=True)
        return self._pinner.over(batches) if self._pinner and self.pins else batches

    def close(self) -> None:
        """End all workers. As after the stock loader's end, its next pass is a first one."""
        for source in list(self._sources):
            source.close()
        if self._elastic is not None:
            _end_persistent_workers(self._elastic)
        for part in (self._fallback, self._pinner):
            if part is not None:
                part.close()
        self.first_pass = True

    def _place_by_its_dataset(self, loader: DataLoader[Any], settings: DataLoader[Any]) -> Placement:
        tuner, fetcher = self.tuner, Fetcher.of(loader)
        tuner.adopt(loader, fetcher.scan.code)
        placement = place(loader, fetcher.scan, None, tuner.max_workers)
        if placement.kind is Kind.ELASTIC:
            budget = Budget(host.Host(tuner.local_ranks), loader.num_workers)
            self._elastic = ElasticLoader(settings, fetcher, tuner, self._position, budget)
            weakref.finalize(self, _end_persistent_workers, self._elastic)
            tuner.attach(weakref.WeakMethod(self._elastic.limits))
        return placement

    def _new_source(self, elastic: ElasticLoader) -> BatchSource:
        if self._fallback is not None:
            return self._stock_source(None)
        try:
            source = WithWorkers(elastic, self.will_skip) if elastic.settings.num_workers else NoWorkersSource(elastic)
        except StepDown as reason:
            return self._stock_source(reason)
        except Exception as error:
            self.tuner.fail(error)
            return self._stock_source(StepDown())
        self._sources.add(source)
        return source

    def _stock_source(self, reason: StepDown | None) -> StockSource:
        assert self._elastic is not None
        if self._fallback is None:
            placement = reason and reason.placement
            workers = 0 if placement and placement.kind is Kind.MAIN_PROCESS else self._elastic.settings.num_workers
            if placement:
                self.tuner.place(placement)
            self.tuner.stop(workers)
            _end_persistent_workers(self._elastic)
            self._fallback = StockFallback(self._elastic.settings, workers, self.tuner)
        return StockSource(self._fallback)


def _end_persistent_workers(elastic: ElasticLoader) -> None:
    if elastic.kept is not None:
        elastic.kept.stop_keeping()


class _SourceIterator(Iterator[Any]):
    """One pass, which goes from source to source if it must. Its processes end when it is dropped."""

    def __init__(self, attachment: Attachment, source: BatchSource) -> None:
        self._attachment, self.source = attachment, source

    def __next__(self) -> Any:
        try:
            return self.source.next()
        except StepDown as reason:
            self.step_down(reason)
        return self.source.next()

    def peek(self) -> Any:
        return self.source.peek()

    def step_down(self, reason: StepDown) -> None:
        self.source = self._attachment.step_down(reason, self.source)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then modules have lost their globals, and our processes end with this one.
            self.source.close()


class LoaderIterator(torch_api.LikeAStockIterator):
    """A pass of ours, for code that expects what `_get_iterator` returns."""

    def __init__(self, attachment: Attachment, loader: DataLoader[Any]) -> None:
        self._attachment = attachment
        self.restart(loader)

    @property
    def indices(self) -> IndexStream:
        return self._pass.source.state()

    @property
    def can_skip(self) -> bool:
        """Whether a batch can be passed over by its indices. Stock workers' random numbers depend on all before it."""
        return not (self._attachment.stepped_down and self._settings.num_workers)

    def restart(self, loader: DataLoader[Any]) -> None:
        attachment = self._attachment
        assert attachment.settings is not None
        self._pass, self._settings = _SourceIterator(attachment, attachment.start_pass(loader)), attachment.settings
        self._batches, self.yielded = attachment.pinned(self._pass, loader), 0

    def stop_workers(self) -> None:
        self._attachment.close()

    def peek(self) -> Any:
        return self._pass.peek()

    def leave_to_the_stock_loader(self, reason: str | None) -> None:
        """With no `reason`, nothing is said."""
        if not self._attachment.stepped_down:
            placement = place(self._settings, None, Evidence(obstacle=reason), None) if reason else None
            self._pass.step_down(StepDown(placement))

    def __next__(self) -> Any:
        if threading.get_ident() != self._attachment.thread:
            self.leave_to_the_stock_loader(_OTHER_THREAD)
        batch = next(self._batches)
        self.yielded += 1
        return batch

    def __len__(self) -> int:
        return len(self._settings)


class AttachedLoader:
    """A loader or wrapper, with an `Attachment` for each DataLoader in it."""

    def __init__(self, loader: Any, attach: Callable[[int], Attachment]) -> None:
        """`attach` is given the number of each DataLoader."""
        self._loader, self._inner, self.attachments = loader, list[DataLoader[Any]](), [attach(0)]
        self._detach: weakref.finalize[Any, Any] | None = None
        try:
            self._inner = wrappers.inner_loaders(loader)
            self.attachments += map(attach, range(1, len(self._inner)))
            for each in self._inner:
                wrappers.claim(each)
            if not self._inner:
                self.attachments[0].tuner.place(place(loader, None, None, None))
        except Exception as error:
            self._inner = []
            self.attachments[0].tuner.fail(error)
        self.is_bare = bool(self._inner) and wrappers.is_bare(loader)

    @property
    def holds_a_loader(self) -> bool:
        return bool(self._inner)

    def start(self) -> Iterator[Any]:
        if self.is_bare:  # Nothing need be patched, so the loader stays a stock one for whoever else has it.
            return self.attachments[0].make_iterator(self._loader, partial(iter, self._loader))  # type: ignore[no-any-return]
        self._attach()
        batches = iter(self._loader)
        return self._checking_reach(batches) if self._inner and self._unreached() else batches

    def skip_first_pass(self) -> None:
        """Persistent workers draw a base seed in their first pass alone, and that pass came before the checkpoint."""
        for loader, attachment in zip(self._inner, self.attachments, strict=False):
            if loader.persistent_workers or (attachment.pace and attachment.pace.persistent):
                attachment.place(loader)
                attachment.first_pass = False
                if not attachment.is_elastic and not torch_api.has_persistent_iterator(loader):
                    with_our_transport(loader, partial(DataLoader.__iter__, loader), attachment.tuner)

    def close(self) -> None:
        detach, self._detach = self._detach, None
        if detach is not None:
            detach()
        for attachment in self.attachments:
            attachment.close()

    def _attach(self) -> None:
        """From the first pass until `close`, since a wrapper may start its DataLoader at any time."""
        if self._detach is None:
            patches = Patches()
            self._detach = weakref.finalize(self, patches.remove)
            for loader, attachment in zip(self._inner, self.attachments, strict=False):
                try:
                    patches.wrap(loader, torch_api.MAKE_ITERATOR, partial(attachment.make_iterator, loader))
                    patches.on_remove(partial(torch_api.forget_persistent_iterator, loader, LoaderIterator))
                except Exception as error:
                    attachment.tuner.fail(error)

    def _unreached(self) -> bool:
        return not any(each.settings is not None or each.tuner.placement for each in self.attachments)

    def _checking_reach(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A wrapper whose `__iter__` is a generator starts its DataLoader only at its first batch."""
        first = [batch for _, batch in zip(range(1), batches, strict=False)]
        if first and self._unreached():
            name, kind = type(self._loader).__name__, Kind.FIXED if self._inner[0].num_workers else Kind.MAIN_PROCESS
            reason = f"{name} makes an iterator of its own, or made one before it was given to us"
            self.attachments[0].tuner.place(Placement(kind, reason))
        while first:
            yield first.pop()
        yield from batches
