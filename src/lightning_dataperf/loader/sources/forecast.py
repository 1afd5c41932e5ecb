"""Guessing what a sampler will yield, without asking it early.

Asking early could take random numbers out of turn, or miss what the loop feeds back to the sampler. So a copy runs
ahead instead. The real sampler is asked at the usual time, and has the last word.
"""

import contextlib
import copy
import itertools
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch.utils import data

from lightning_dataperf.compat import lightning
from lightning_dataperf.introspect.scan import scan_dataset
from lightning_dataperf.loader.planned import PlannedSampler
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child
from lightning_dataperf.process.descriptors import OpenFiles
from lightning_dataperf.process.side_effects import SideEffectGuard
from lightning_dataperf.util import garbage

_FIXED = (tuple, range, data.SequentialSampler, data.DistributedSampler)
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Forecast(Protocol):
    """The sampler's next indices, as far as a copy of it can tell."""

    @property
    def finished(self) -> bool:
        """Whether nothing more is on its way."""

    def take(self, wanted: int) -> list[Any]:
        """Those that are known by now, which may be fewer or more."""

    def close(self) -> None: ...


def can_be_repeated(sampler: Any) -> bool:
    """Whether it is torch's own, so that we know all that running a copy of it does."""
    return type(_innermost(sampler)) in (list, *_FIXED, *_RANDOM)


def can_ask_early(sampler: Any) -> bool:
    """Whether, once it has yielded one item, nothing depends on when this sampler is asked for the rest."""
    inner = _innermost(sampler)
    if type(inner) is data.RandomSampler:
        return inner.generator is None  # It goes on drawing from one that it is given.
    lightnings = isinstance(inner, data.DistributedSampler) and lightning.defines(type(inner))
    return type(inner) in (*_FIXED, data.WeightedRandomSampler) or isinstance(inner, PlannedSampler) or lightnings


def random_state(sampler: Any) -> Any:
    """For `RepeatedSampler`. Take it just before the sampler's first item."""
    inner = _innermost(sampler)
    return (inner.generator or torch.default_generator).get_state() if type(inner) in _RANDOM else None


def obstacle_to_forking(sampler: Any, iterator: Any, may_fork: bool) -> str | None:
    if not may_fork:
        return (
            "only a fork could foresee its sampler's next indices, and the start method is another. "
            "Pass `num_workers`, which makes the sampler run ahead"
        )
    shared = scan_dataset(sampler, iterator).shared
    return shared and f"{shared}, so no copy of its sampler may run ahead. Pass `num_workers=1`"


@labels.stage("sampler")
class RepeatedSampler:
    """One of torch's samplers, run again from its start with a generator of its own."""

    finished = True

    def __init__(self, sampler: Any, state: Any, skipped: int) -> None:
        self._iterator = itertools.islice(_private_copy(sampler, state), skipped, None)

    def take(self, wanted: int) -> list[Any]:
        with contextlib.suppress(Exception):  # The real one will raise it in its turn.
            return list(itertools.islice(self._iterator, wanted))
        return []

    def close(self) -> None:
        self._iterator = itertools.islice((), 0)


@labels.stage("sampler")
class ForkedSampler:
    """Any sampler's iterator, run on in a fork that can write to nothing."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._pid, files = 0, OpenFiles()
        self._channel, theirs = channel.pair()
        self._parent, state = child.Parent.here(), random.getstate()
        with child.ctrl_c_held(), garbage.paused(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            if (pid := os.fork()) == 0:
                _run_ahead(iterator, theirs, files, self._parent, state)
            self._pid = pid
        theirs.close()

    @property
    def finished(self) -> bool:
        return self._channel.closed

    def take(self, wanted: int) -> list[Any]:
        return [unpack(packed) for packed in self._channel.receive()]

    def close(self) -> None:
        if self._pid and os.getpid() == self._parent.pid:
            self._channel.close()
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
            self._pid = 0

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()


@labels.stage("sampler")
def _run_ahead(
    iterator: Iterator[Any], theirs: channel.Channel, files: OpenFiles, parent: child.Parent, state: Any
) -> NoReturn:
    try:
        child.attach(parent)
        files.cut_off()
        torch.set_num_threads(1)
        random.setstate(state)  # Python reseeds it in a child.
        with SideEffectGuard():
            while not theirs.closed:  # A `for` would call `iter()`, which restarts a sampler such as lhotse's.
                theirs.send(pack(next(iterator)), block=True)
    finally:
        os._exit(0)


def _innermost(sampler: Any) -> Any:
    sampler = lightning.inner_batch_sampler(sampler)
    return _innermost(sampler.sampler) if type(sampler) is data.BatchSampler else sampler


def _private_copy(sampler: Any, state: Any) -> Any:
    sampler = lightning.inner_batch_sampler(sampler)
    if type(sampler) is data.BatchSampler:
        return data.BatchSampler(_private_copy(sampler.sampler, state), sampler.batch_size, sampler.drop_last)
    if state is None:
        return sampler
    private, generator = copy.copy(sampler), torch.Generator((sampler.generator or torch.default_generator).device)
    private.generator = generator.set_state(state)
    if type(sampler) is data.RandomSampler and sampler.generator is None:  # It seeds a new one from the global one.
        generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_(generator=generator)))
    return private
