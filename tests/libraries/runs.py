"""Runs a case for two epochs, stock or tuned, and records what can be seen of it from outside."""

import logging
import time
from dataclasses import dataclass, field

import lightning.pytorch as pl
import psutil
import torch

from lightning_dataperf import FastLoading, TunedLoader, WorkerTuner
from tests import support
from tests.libraries import leaves
from tests.libraries.calls import STALL, CallCounter

FORCED_WORKERS = 3
"""No case has this many, so a loader that ends up with them had its count chosen by the tuner."""


@dataclass
class Run:
    batches: list[list[leaves.Leaf]] = field(default_factory=list)
    sample_ids: list[list[leaves.Leaf]] = field(default_factory=list)
    next_random_number: float = 0.0
    """From torch's generator in the main process, after the run."""
    calls: int = 0
    children: list[int] = field(default_factory=list)
    """The number of workers at each batch. A template is none."""
    torch_shared: list[bool] = field(default_factory=list)
    """Whether each batch has a tensor in torch's shared memory, which is how stock workers deliver it."""
    decided_workers: int | None = None
    refusal: str | None = None
    """The error's message, for a case that may be refused."""
    log: list[str] = field(default_factory=list)
    kernels_turned_off: list[str] = field(default_factory=list)


class Runs:
    """One case's runs in one kind of loop. Each is made when a check first needs it."""

    def __init__(self, case, loop, data, shared):
        self._case, self._loop, self._data, self._shared = case, loop, data, shared

    def stock(self) -> Run:
        return self._run(None, float("inf"))

    def tuned(self, workers=FORCED_WORKERS) -> Run:
        run = self._run(workers, self.stock().calls + STALL)
        if fallbacks := [line for line in run.log if line.startswith("lightning-dataperf: ")]:
            raise RuntimeError(f"our own code failed, and stock loading hid it: {fallbacks}")
        return run

    def fast(self) -> Run:
        name = f"{self._case.name} {self._loop} fast"
        return self._shared.once(name, _record_fast, self._case, LOOPS[self._loop], self._data, None, float("inf"))

    def _run(self, workers, call_limit):
        name = f"{self._case.name} {self._loop} {workers}"
        return self._shared.once(name, _record, self._case, LOOPS[self._loop], self._data, workers, call_limit)


class _KeepLines(logging.Handler):
    def __init__(self, lines):
        super().__init__()
        self._lines = lines

    def emit(self, record):
        self._lines.append(record.getMessage())


def _record(case, loop, data, workers, call_limit):
    run, process = Run(), psutil.Process()
    logging.getLogger("lightning_dataperf").addHandler(_KeepLines(run.log))

    def step(batch):
        with counter.paused():
            run.batches.append(leaves.describe(batch))
            if case.sample_ids:
                run.sample_ids.append(leaves.describe(case.sample_ids(batch)))
            run.children.append(_count_workers(process, workers or 0))
            run.torch_shared.append(any(torch.is_tensor(part) and part.is_shared() for _, part in leaves.walk(batch)))

    pl.seed_everything(0, verbose=False)
    loader = case.loader(data)
    with CallCounter(call_limit) as counter:
        try:
            decisions = loop(case, loader, workers, step)
        except (TypeError, ValueError, RuntimeError) as error:
            if case.placement or workers is None:
                raise
            return Run(refusal=str(error))
    run.calls, run.next_random_number = counter.calls, torch.rand(()).item()
    run.decided_workers = decisions[-1].workers if decisions else None
    return run


def _record_fast(*arguments):
    with FastLoading() as loading:
        run = _record(*arguments)
    run.kernels_turned_off = loading.stats().turned_off
    return run


def _count_workers(process, asked_for):
    """A template forks its workers one by one, and the first may load a whole small epoch before the last exists."""
    for _ in range(500):
        forked = sum(len(each.children()) for each in process.children())
        if not 0 < forked < asked_for:
            break
        time.sleep(0.01)
    return forked or len(process.children())


def _plain_loop(case, loader, workers, step):
    if workers is not None:
        loader = TunedLoader(loader, min_workers=workers, max_workers=workers)
    for batch in case.iterate(loader):
        step(batch)
    return [] if workers is None else loader.decisions


class _Model(pl.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.weight, self._step = torch.nn.Parameter(torch.zeros(1)), step

    def training_step(self, batch, batch_index):
        self._step(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def _trainer_loop(case, loader, workers, step):
    tuners = [] if workers is None else [WorkerTuner(min_workers=workers, max_workers=workers)]
    support.trainer(*tuners, max_epochs=2).fit(_Model(step), loader)
    return [decision for tuner in tuners for decision in tuner.decisions]


LOOPS = {"TunedLoader": _plain_loop, "WorkerTuner": _trainer_loop}
