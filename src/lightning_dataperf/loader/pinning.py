"""Pinning batches and copying them to the device, one batch ahead of the step where that changes nothing."""

import enum
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.cuda import Cuda, Event, recordable_parts
from lightning_dataperf.loader.sources.forecast import can_ask_early
from lightning_dataperf.loader.sources.indices import index_sampler
from lightning_dataperf.measure import labels
from lightning_dataperf.util.batch import map_tensors
from lightning_dataperf.util.log import warn_fallback


class Mode(enum.IntEnum):
    """How a batch gets to the device."""

    PLAIN = 0
    PINNED = 1
    OVERLAPPED = 2
    """Pinned, and copied to the device on a second stream."""


class _Prepared(NamedTuple):
    """A batch, and the event that marks the end of its copy to the device."""

    batch: Any
    copied: Event | None = None


class Pinner:
    """Prepares batches in whichever mode `choose` returns, on one helper thread."""

    def __init__(self, device: Cuda, choose: Callable[[bool], Mode], as_stock: bool = False) -> None:
        """`choose` is called once for each batch, with whether that batch starts a pass.

        With `as_stock`, it stands in for the loader's own `pin_memory=True`.
        """
        self.failed, self._as_stock = False, as_stock
        self._device, self._choose = device, choose
        self._helper: ThreadPoolExecutor | None = None

    def over(self, batches: Iterator[Any]) -> Iterator[Any]:
        """`batches` may have a `peek()` that returns what `next` will, or `None`."""
        return _PinnedIterator(self, batches)

    def close(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
            self._helper = None

    def mode(self, starts_pass: bool) -> Mode:
        if not self.failed:
            try:
                return self._choose(starts_pass)
            except Exception as error:
                self._fail(error)
        return Mode.PLAIN

    def begin(self, batch: Any, mode: Mode) -> "Future[_Prepared]":
        if self._helper is None:
            self._helper = ThreadPoolExecutor(1, "dataperf-pin", torch.set_num_threads, (1,))  # As the stock one.
        return self._helper.submit(self._prepare, batch, mode)

    @labels.stage("transfer")
    def finish(self, batch: Any, mode: Mode, begun: "Future[_Prepared] | None") -> Any:
        try:
            prepared = begun.result() if begun else self._prepare(batch, mode)
            if prepared.copied is not None:
                self._device.claim(prepared.batch, prepared.copied)
        except Exception as error:
            self._fail(error)
            return batch
        return prepared.batch

    @labels.stage("transfer")
    def _prepare(self, batch: Any, mode: Mode) -> _Prepared:
        if mode == Mode.PLAIN:
            return _Prepared(batch)
        pinned = self._device.pin_as_stock(batch) if self._as_stock else batch
        pinned = map_tensors(pinned, self._pin, whole=_pins_itself)
        if mode == Mode.PINNED or recordable_parts(pinned) is None:
            return _Prepared(pinned)
        return _Prepared(*self._device.copy_aside(lambda: lightning.move_to_device(pinned, self._device.device)))

    def _pin(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            pinned = self._device.pin(value) if _can_pin(value) else value
            return pinned if type(pinned) is type(value) else value  # torchvision 0.20's boxes lose their class.
        pinned = None if self._as_stock else self._device.pin(value)  # torch's own has called that method already.
        return value if pinned is None else pinned  # A `pin_memory` that works in place may return nothing.

    def _fail(self, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            warn_fallback("pinning failed, so batches go to the device as they are", error)


class _PinnedIterator(Iterator[Any]):
    """Begins on the next batch, if that has arrived, before it returns this one."""

    def __init__(self, pinner: Pinner, batches: Iterator[Any]) -> None:
        self._pinner, self._batches = pinner, batches
        self._peek: Callable[[], Any] = getattr(batches, "peek", lambda: None)
        self._ahead: tuple[Any, Future[_Prepared] | None] = (None, None)
        self._started = False

    def __next__(self) -> Any:
        batch = next(self._batches)
        mode, self._started = self._pinner.mode(not self._started), True
        (peeked, begun), self._ahead = self._ahead, (None, None)
        prepared = self._pinner.finish(batch, mode, begun if peeked is batch else None)
        if mode != Mode.PLAIN and not self._pinner.failed and (upcoming := self._peek()) is not None:
            self._ahead = (upcoming, self._pinner.begin(upcoming, mode))
        return prepared


class _Lookahead(Iterator[Any]):
    """Gives a stock iterator a `peek`, by taking its next batch early."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._held: tuple[Any, Exception | None] | None = None

    def peek(self) -> Any:
        if self._held is None:
            try:
                self._held = (next(self._batches), None)
            except StopIteration:  # Not kept: its traceback would hold the last batch in a reference cycle.
                self._batches = iter(())
                return None
            except Exception as error:  # The user's own, to be raised in its turn.
                self._held = (None, error)
        return self._held[0]

    def __next__(self) -> Any:
        if self._held is None:
            return next(self._batches)
        (batch, error), self._held = self._held, None
        if error is not None:
            raise error
        return batch


def with_lookahead(batches: Iterator[Any], loader: Any) -> Iterator[Any]:
    """Only from workers: in the main process, a batch loaded early would draw its random numbers out of turn."""
    safe = (
        type(loader) is DataLoader
        and loader.num_workers > 0
        and (isinstance(loader.dataset, IterableDataset) or can_ask_early(index_sampler(loader)))
    )
    return _Lookahead(batches) if safe else batches


def _pins_itself(value: Any) -> bool:
    """As a PyG batch does. Copying such an object field by field can break it."""
    return callable(getattr(type(value), "pin_memory", None))


def _can_pin(tensor: torch.Tensor) -> bool:
    plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.requires_grad)
    return plain and (tensor.is_contiguous() or 0 not in tensor.stride())  # torch cannot pin an expanded tensor.
