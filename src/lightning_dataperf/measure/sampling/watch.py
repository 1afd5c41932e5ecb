"""Sampling a run from its main process: the waits that happen here, and what the workers send."""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from lightning_dataperf.compat import lightning
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.records import Profile
from lightning_dataperf.measure.sampling import sampler, source
from lightning_dataperf.measure.sampling.activity import Known, stack_of
from lightning_dataperf.measure.sampling.observer import Observer
from lightning_dataperf.measure.sampling.sampler import Sampler
from lightning_dataperf.measure.sampling.source import Frame
from lightning_dataperf.measure.sampling.tally import Tally
from lightning_dataperf.measure.sampling.workers import Post, Roll

_RESTING_S = 0.05
_SYNCING = ("torch.autograd", "torch.distributed", "torch.nn.parallel")


class Clock(Protocol):
    @property
    def waiting(self) -> bool: ...
    @property
    def stepping(self) -> bool: ...
    @property
    def starting_epoch(self) -> bool: ...


class Watched(NamedTuple):
    clock: Clock
    wait_matters: Callable[[], bool]


@dataclass
class LoopEvidence:
    tally: Tally = field(default_factory=Tally)
    roll: Roll = field(default_factory=Roll)
    close_looks: int = 0
    lengths: dict[int, int] = field(default_factory=dict)
    """Of each loader's dataset."""
    datamodule: str = ""

    def note_loader(self, number: int, loader: Any) -> None:
        with contextlib.suppress(Exception):  # It need not have a dataset, nor that a length.
            self.datamodule = labels.datamodule_of(getattr(loader, "sampler", loader)) or self.datamodule
            self.lengths[number] = len(loader.dataset)

    def profile(self, steps: int) -> Profile:
        profile = self.tally.profile(steps, self.roll.workers(), sum(self.lengths.values()))
        return replace(profile, datamodule=self.datamodule)


@dataclass
class Evidence:
    """Everything that sampling has found. It can outlive one `Watch`, and go on with the next."""

    loops: dict[str, LoopEvidence] = field(default_factory=dict)
    steps: dict[str | None, int] = field(default_factory=dict)
    """Among several ranks: stacks from outside the waits, by the user's line."""
    syncing: int = 0
    """Stacks from outside the waits that were in the backward pass or a collective, where a rank waits for others."""

    def of(self, loop: str) -> LoopEvidence:
        return self.loops.setdefault(loop, LoopEvidence())


class Watch:
    def __init__(
        self,
        evidence: Evidence,
        loops: dict[str, Watched],
        current_loop: Callable[[], str | None],
        cores: float,
        among_ranks: bool,
        fail: Callable[[Exception], None],
    ) -> None:
        """`loops` may gain entries later. `current_loop` says whose a worker is, if one starts now."""
        self._evidence, self._loops, self._current_loop = evidence, loops, current_loop
        self._cores, self._among_ranks, self._fail = cores, among_ranks, fail
        self._lock = threading.Lock()
        self._last: Tally | None = None
        self._in_step = Known(_in_step)
        self._sampler = Sampler(self._tick, fail)
        self._observer = Observer(self._sampler, in_worker=False)
        self._post = Post(self._terms) if hasattr(socket, "AF_UNIX") else None
        try:
            self._sampler.start()
        except BaseException:
            self.stop()
            raise

    def profiles(self, steps: dict[str, int]) -> dict[str, Profile]:
        with self._lock:
            self._read_letters()
            return {name: self._evidence.of(name).profile(count) for name, count in steps.items()}

    def stop(self) -> None:
        self._sampler.stop()
        with self._lock:
            self._pause()
            self._read_letters()
            if self._post is not None:
                self._post.close()
                self._post = None

    def _terms(self) -> tuple[str, int, float] | None:
        try:
            name = self._current_loop()
            if name is None or name not in self._loops:
                return None
            close_looks = self._evidence.of(name).close_looks
            return name, close_looks if self._loops[name].wait_matters() else sampler.SETTLED_TICKS, self._cores
        except Exception as error:
            self._fail(error)
            return None

    def _tick(self) -> float:
        with self._lock:
            loops = list(self._loops.items())
            name, loop = next((item for item in loops if item[1].clock.waiting), (None, None))
            if name is None or loop is None:
                name, loop = next((item for item in loops if item[1].clock.stepping), (None, None))
                self._look_away(stepping=loop is not None)
                parked, resting_s = False, _RESTING_S
            else:
                tally = self._evidence.of(name).tally
                if tally is not self._last:
                    self._pause()
                self._last = tally
                parked, resting_s = self._observer.look(tally, loop.clock.starting_epoch).parked, sampler.SPARSE_S
            self._read_letters()
        if name is None or loop is None:  # Between two steps, or before the first.
            return min(self._sampler.planned_s * 2, sampler.SPARSE_S)
        matters = loop.wait_matters()
        self._sampler.sharpen(matters and not parked)
        if not matters:
            return resting_s
        evidence = self._evidence.of(name)
        evidence.close_looks += 1
        return sampler.interval_s(evidence.close_looks)

    def _look_away(self, stepping: bool) -> None:
        stack = stack_of(self._sampler.target) if stepping and self._among_ranks else None
        self._sampler.meter.read()
        self._sampler.meter.cost()
        self._pause()
        if stack:
            syncing, where = self._in_step(stack)
            if syncing:
                self._evidence.syncing += 1
            else:
                self._evidence.steps[where] = self._evidence.steps.get(where, 0) + 1

    def _pause(self) -> None:
        if self._last is not None:
            self._observer.pause(self._last)
            self._last = None

    def _read_letters(self) -> None:
        for letter in self._post.letters() if self._post else ():
            loop = self._evidence.of(letter.loop)
            loop.tally.merge(letter.tally)
            loop.roll.hear(letter)
            if letter.failure:
                self._fail(RuntimeError(f"in a worker: {letter.failure}"))


def _in_step(stack: list[Frame]) -> tuple[bool, str | None]:
    inside = max((number for number, frame in enumerate(stack) if frame.function == lightning.RUN_FUNCTION), default=0)
    return stack[-1].module.startswith(_SYNCING), source.place(stack[inside:]).where
