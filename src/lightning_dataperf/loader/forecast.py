"""Seeing what a sampler will yield without asking it early."""

import contextlib
import os
import random
import signal
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child
from lightning_dataperf.util import garbage


@labels.stage("sampler")
class SamplerForecast:
    """A forked copy of the sampler's iterator that runs ahead.

    Asking the real one early could take random numbers out of turn, or miss what the model feeds back to it. What the
    copy yields is only a forecast: the real sampler is still asked at the usual time, and has the last word.
    """

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._channel, theirs = channel.pair()
        self._parent, state = child.Parent.here(), random.getstate()
        with garbage.paused(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            if (pid := os.fork()) == 0:
                _run_ahead(iterator, theirs, self._parent, state)
        self._pid = pid
        theirs.close()

    @property
    def finished(self) -> bool:
        return self._channel.closed

    def forecasts(self) -> list[Any]:
        return [unpack(packed) for packed in self._channel.receive()]

    def close(self) -> None:
        self._channel.close()
        if self._pid and os.getpid() == self._parent.pid:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
            self._pid = 0

    __del__ = close


@labels.stage("sampler")
def _run_ahead(iterator: Iterator[Any], theirs: channel.Channel, parent: child.Parent, state: Any) -> NoReturn:
    try:
        child.attach(parent)
        child.stop_sharing_descriptors(keep=theirs.fileno())
        torch.set_num_threads(1)
        random.setstate(state)  # Python reseeds it in a child.
        while not theirs.closed:  # A `for` would call `iter()`, which restarts a sampler such as lhotse's.
            theirs.send(pack(next(iterator)), block=True)
    finally:
        os._exit(0)
