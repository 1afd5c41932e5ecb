"""Placing a loader, and attaching beneath the `__iter__` of a wrapper or subclass, so that its own code still runs."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import torch as torch_api
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.check.evidence import Evidence
from lightning_dataperf.loader.elastic import Elastic
from lightning_dataperf.loader.epoch import Moment
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.fixed import Fixed
from lightning_dataperf.loader.pinning import Mode, Pinner
from lightning_dataperf.loader.placement import Kind, Placement, place
from lightning_dataperf.loader.scheduler import StepDown
from lightning_dataperf.loader.seeding import Seeds
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.process.patches import Patches

_OTHER_THREAD = "a background thread reads it, and seeding a batch there would disturb the loop's random numbers"


class Tuning(NamedTuple):
    """What one DataLoader is tuned with. `moment` is called at the first batch of each pass."""

    tuner: Tuner
    seeds: Seeds
    moment: Callable[[], Moment]


class Placed(Protocol):
    """`Elastic`, `Fixed` or `Wrapped`. The main-process placement needs no object: it is the user's loader as it is."""

    def start(self) -> Iterator[Any]: ...

    def close(self) -> None: ...


def set_up(loader: Any, tuning: Callable[[int], Tuning]) -> Placed | None:
    """`tuning` is given the number of each DataLoader in `loader`."""
    first = tuning(0)
    try:
        inner = wrappers.inner_loaders(loader)
        for each in inner:
            wrappers.claim(each)
        if inner and not wrappers.is_bare(loader):
            return Wrapped(loader, inner, [first, *map(tuning, range(1, len(inner)))])
    except Exception as error:
        first.tuner.fail(error)
    return _placed(loader, first, loader, loader)


def _placed(
    loader: Any, tuning: Tuning, if_elastic: Any, if_fixed: Any, obstacle: str | None = None
) -> Elastic | Fixed | None:
    """Scan the dataset and place `loader`. The placement works on `if_elastic` or `if_fixed`."""
    tuner = tuning.tuner
    try:
        placement = place(loader, None, Evidence(obstacle=obstacle), tuner.max_workers)
        if placement.kind is Kind.ELASTIC and not tuner.failed:
            fetcher = Fetcher(
                loader.dataset, loader.collate_fn, loader.batch_sampler is not None, loader.num_workers > 0
            )
            if not tuner.evidence.applies_to(fetcher.scan):
                tuner.evidence = Evidence()
            # What only running has shown is left to the scheduler, so that seeds do not depend on when it showed.
            placement = place(loader, fetcher.scan, Evidence(), tuner.max_workers)
            if placement.kind is Kind.ELASTIC:
                return Elastic(if_elastic, fetcher, *tuning)
        if not tuner.failed:
            tuner.place(placement)
            return Fixed(if_fixed, tuner) if placement.kind is Kind.FIXED else None
    except Exception as error:
        tuner.fail(error)
    return None


class Attachment:
    """Makes a DataLoader's iterators in place of its `_get_iterator`. It does not keep that loader alive."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.thread = tuning, threading.get_ident()
        self.settings: DataLoader[Any] | None = None
        """A plain copy of the loader, as it was when it was placed."""
        self._placed: Elastic | Fixed | None = None
        self._pinner: Pinner | None = None

    def make_iterator(self, loader: DataLoader[Any], make: Callable[[], Any]) -> Any:
        try:
            self._place(loader)
        except Exception as error:
            self.tuning.tuner.fail(error)
            return make()
        if isinstance(self._placed, Elastic):
            return AttachedIterator(self, self._placed, loader)
        return make() if self._placed is None else self._placed.make_iterator(make)

    def pinned(self, batches: Iterator[Any], loader: DataLoader[Any]) -> Iterator[Any]:
        if self._pinner is None and loader.pin_memory and (cuda := cuda_api.cuda()):
            self._pinner = Pinner(cuda, lambda starts_pass: Mode.PINNED, as_stock=True)
        return batches if self._pinner is None else self._pinner.over(batches)

    def close(self) -> None:
        for part in (self._placed, self._pinner):
            if part is not None:
                part.close()

    def detach(self, loader: DataLoader[Any]) -> None:
        self.close()
        torch_api.forget_persistent_iterator(loader, AttachedIterator)

    def _place(self, loader: DataLoader[Any]) -> None:
        if self.settings is not None and torch_api.same_settings(loader, self.settings):
            return
        self.close()
        self.settings = torch_api.plain_copy(loader)
        obstacle = None if threading.get_ident() == self.thread else _OTHER_THREAD
        self._placed = _placed(loader, self.tuning, self.settings, weakref.proxy(loader), obstacle)
        if isinstance(self._placed, Elastic) and not loader.num_workers:
            self._placed.checks_first = self._placed.runs_library_code


class AttachedIterator(torch_api.LikeAStockIterator):
    """An elastic pass, for code that expects what `_get_iterator` returns."""

    def __init__(self, attachment: Attachment, elastic: Elastic, loader: DataLoader[Any]) -> None:
        self._attachment, self._elastic = attachment, elastic
        self.restart(loader)

    def restart(self, loader: DataLoader[Any]) -> None:
        elastic = self._elastic
        elastic.loader.collate_fn = loader.collate_fn
        if type(loader).__len__ is not DataLoader.__len__ and not loader.num_workers:
            with contextlib.suppress(TypeError):  # timm and Ultralytics take all their epochs from one iterator.
                elastic.epoch_length = len(loader)
        self._batches, self.yielded = self._attachment.pinned(elastic.start(), loader), 0

    def stop_workers(self) -> None:
        self._attachment.close()

    def __next__(self) -> Any:
        elastic = self._elastic
        if threading.get_ident() != self._attachment.thread and elastic.relay is None:
            elastic.step_down(StepDown(place(elastic.loader, None, Evidence(obstacle=_OTHER_THREAD), None)))
        batch = next(self._batches)
        self.yielded += 1
        return batch

    def __len__(self) -> int:
        return len(self._elastic.loader)


class Wrapped:
    """Runs a wrapper or subclass as it is, attached to each DataLoader in it from the first pass until `close`."""

    def __init__(self, loader: Any, inner: list[DataLoader[Any]], tunings: list[Tuning]) -> None:
        self._loader, self._inner = loader, inner
        self._attachments = list(map(Attachment, tunings))
        self._detach: weakref.finalize[Any, Any] | None = None

    def start(self) -> Iterator[Any]:
        self.attach()
        batches = iter(self._loader)
        return self._checking_reach(batches) if self._unreached() else batches

    def attach(self) -> None:
        for attachment in self._attachments:
            attachment.thread = threading.get_ident()
        if self._detach is None:
            patches = Patches()
            self._detach = weakref.finalize(self, patches.remove)
            for loader, attachment in zip(self._inner, self._attachments, strict=True):
                try:
                    patches.wrap(loader, torch_api.MAKE_ITERATOR, partial(attachment.make_iterator, loader))
                    patches.on_remove(partial(attachment.detach, loader))
                except Exception as error:
                    attachment.tuning.tuner.fail(error)

    def close(self) -> None:
        detach, self._detach = self._detach, None
        if detach is not None:
            detach()

    def _unreached(self) -> bool:
        return not any(each.settings is not None or each.tuning.tuner.placement for each in self._attachments)

    def _checking_reach(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A wrapper whose `__iter__` is a generator starts its DataLoader only at its first batch."""
        first = [batch for _, batch in zip(range(1), batches, strict=False)]
        if first and self._unreached():
            name, kind = type(self._loader).__name__, Kind.FIXED if self._inner[0].num_workers else Kind.MAIN_PROCESS
            reason = f"{name} makes an iterator of its own, or made one before it was given to us"
            self._attachments[0].tuning.tuner.place(Placement(kind, reason))
        while first:
            yield first.pop()
        yield from batches
