"""Pinning batches and copying them to the device, one batch ahead of the step where that changes nothing."""

import enum
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.cuda import Cuda, Event
from lightning_dataperf.loader.feed import can_ask_early, index_sampler
from lightning_dataperf.loader.proxy import LoaderProxy
from lightning_dataperf.measure import labels
from lightning_dataperf.util.batch import map_tensors
from lightning_dataperf.util.log import warn_fallback


class Mode(enum.IntEnum):
    PLAIN = 0
    PINNED = 1
    OVERLAPPED = 2
    """Pinned, and copied to the device on a second stream."""


class _Staged(NamedTuple):
    batch: Any
    copied: Event | None = None


class Stager:
    """Prepares batches in whichever mode `choose` returns, on one helper thread."""

    def __init__(self, device: Cuda, choose: Callable[[bool], Mode]) -> None:
        """`choose` is called once for each batch, with whether that batch starts a pass."""
        self.failed = False
        self._device, self._choose = device, choose
        self._helper: ThreadPoolExecutor | None = None

    def over(self, batches: Iterator[Any]) -> Iterator[Any]:
        """`batches` may have a `peek()` that returns what `next` will, or `None`."""
        return _StagedPass(self, batches)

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

    def begin(self, batch: Any, mode: Mode) -> "Future[_Staged]":
        if self._helper is None:
            self._helper = ThreadPoolExecutor(1, thread_name_prefix="dataperf-pin")
        return self._helper.submit(self._stage, batch, mode)

    @labels.stage("transfer")
    def finish(self, batch: Any, mode: Mode, begun: "Future[_Staged] | None") -> Any:
        try:
            staged = begun.result() if begun else self._stage(batch, mode)
            if staged.copied is not None:
                self._device.claim(staged.batch, staged.copied)
        except Exception as error:
            self._fail(error)
            return batch
        return staged.batch

    @labels.stage("transfer")
    def _stage(self, batch: Any, mode: Mode) -> _Staged:
        if mode == Mode.PLAIN:
            return _Staged(batch)
        pinned = map_tensors(batch, self._pin, whole=_pins_itself)
        if mode == Mode.PINNED:
            return _Staged(pinned)
        return _Staged(*self._device.copy_aside(lambda: lightning.move_to_device(pinned, self._device.device)))

    def _pin(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not _can_pin(value):
            return value
        pinned = self._device.pin(value)
        return value if pinned is None else pinned  # A `pin_memory` that works in place may return nothing.

    def _fail(self, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            warn_fallback("pinning failed, so batches go to the device as they are", error)


class _StagedPass(Iterator[Any]):
    def __init__(self, stager: Stager, batches: Iterator[Any]) -> None:
        self._stager, self._batches = stager, batches
        self._peek: Callable[[], Any] = getattr(batches, "peek", lambda: None)
        self._ahead: tuple[Any, Future[_Staged] | None] = (None, None)
        self._started = False

    def __next__(self) -> Any:
        batch = next(self._batches)
        mode, self._started = self._stager.mode(not self._started), True
        (peeked, begun), self._ahead = self._ahead, (None, None)
        staged = self._stager.finish(batch, mode, begun if peeked is batch else None)
        if mode != Mode.PLAIN and not self._stager.failed and (upcoming := self._peek()) is not None:
            self._ahead = (upcoming, self._stager.begin(upcoming, mode))
        return staged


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


class StagedLoader(LoaderProxy):
    """Any loader of the user's, with its batches staged."""

    def __init__(self, loader: Any, stager: Stager) -> None:
        self.loader, self._stager = loader, stager
        self._expose_state()

    def __iter__(self) -> Iterator[Any]:
        if lightning.trainer_probing(sys._getframe(1)):
            return iter(())
        batches = iter(self.loader)
        return self._stager.over(_Lookahead(batches) if _can_take_early(self.loader) else batches)


def _pins_itself(value: Any) -> bool:
    """As a PyG batch does. Copying such an object field by field can break it."""
    return callable(getattr(type(value), "pin_memory", None))


def _can_pin(tensor: torch.Tensor) -> bool:
    plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.requires_grad)
    return plain and (tensor.is_contiguous() or 0 not in tensor.stride())  # torch cannot pin an expanded tensor.


def _can_take_early(loader: Any) -> bool:
    """Only from workers: in the main process, a batch loaded early would draw its random numbers out of turn."""
    return (
        type(loader) is DataLoader
        and loader.num_workers > 0
        and (isinstance(loader.dataset, IterableDataset) or can_ask_early(index_sampler(loader)))
    )
