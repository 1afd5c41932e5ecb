"""The sampler inside a worker process, the stock DataLoader's or ours."""

import os
import pickle
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_dataperf.measure.sampling import sampler
from lightning_dataperf.measure.sampling.observer import Observer
from lightning_dataperf.measure.sampling.sampler import Sampler
from lightning_dataperf.measure.sampling.tally import Tally
from lightning_dataperf.measure.sampling.vitals import Checkup, Vitals, worker_count
from lightning_dataperf.util.log import describe

MAX_LETTER_BYTES = 1 << 17
_TICKS_A_LETTER = 25
_THREAD_COUNTS_AT = (4, 16, 64, 256)
_THRIFT = 20


class Letter(NamedTuple):
    """What a worker has seen since it last wrote."""

    loop: str
    pid: int
    tally: Tally
    vitals: Vitals
    start_s: float | None
    failure: str | None = None


@dataclass
class Sampled:
    """Takes the place of a worker process's target."""

    target: Callable[..., Any]
    outbox: socket.socket
    asked_at: float
    loop: str
    ticks: int
    """How many samples the run has of this loop already."""
    cores: float
    """With more workers than this, each is sampled less often."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            watch: _Watch | None = _Watch(self)
        except Exception:  # Out of threads or descriptors. The main process then reports the wait without a line.
            watch = None
        try:
            return self.target(*args, **kwargs)
        finally:
            if watch is not None:
                watch.finish()


class _Watch:
    def __init__(self, brief: Sampled) -> None:
        self._brief, self._tally = brief, Tally()
        self._ticks = 0
        self._start_s: float | None = None
        self._sampler = Sampler(self._tick, lambda error: self._write(describe(error)))
        self._observer, self._checkup = Observer(self._sampler, in_worker=True), Checkup(self._sampler.meter)
        self._starting_until = time.time()
        self._sampler.start()

    def finish(self) -> None:
        self._sampler.stop()
        self._observer.pause(self._tally)
        self._write()

    def _tick(self) -> float:
        doing = self._observer.look(self._tally)
        self._sampler.sharpen(not doing.parked or doing.stage == "idle")
        if self._start_s is None:
            if doing.stage in ("start", "other"):
                self._starting_until = time.time()
            elif doing.stage != "transport":  # Some lines of the stock worker's start look like that.
                self._start_s = self._starting_until - self._brief.asked_at
        self._ticks += 1
        interval_s = sampler.interval_s(self._brief.ticks + self._ticks)
        self._checkup.watch_memory(_THRIFT * interval_s / sampler.DENSE_S)
        if self._ticks % _TICKS_A_LETTER == 0 and self._tally.stacks:
            self._write()
        return interval_s * max(worker_count() / self._brief.cores, 1.0)

    def _write(self, failure: str | None = None) -> None:
        try:
            vitals = self._checkup.vitals(self._ticks // _TICKS_A_LETTER in _THREAD_COUNTS_AT or self._ticks <= 50)
            letter = Letter(self._brief.loop, os.getpid(), self._tally, vitals, self._start_s, failure)
            self._brief.outbox.send(pickle.dumps(letter), socket.MSG_DONTWAIT)
        except Exception:  # The inbox is full, or the run is over. What we have goes with the next letter.
            return
        self._tally = Tally()
