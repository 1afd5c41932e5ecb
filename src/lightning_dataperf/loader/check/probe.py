"""A probe: a throwaway process that loads a few batches, and sends back only their digests."""

import math
import multiprocessing
import sys
import threading
import time
from typing import NamedTuple

import torch

from lightning_dataperf.introspect.watch import Change
from lightning_dataperf.loader.check import leaves
from lightning_dataperf.loader.seeding import BatchSeed
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.loader.transport.collate import nowhere
from lightning_dataperf.loader.transport.packing import Packed, pack, unpack
from lightning_dataperf.loader.workers import worker
from lightning_dataperf.process import checking, child
from lightning_dataperf.util.log import describe


class ProbePlan(NamedTuple):
    """What to load, in order. Each load has a number that gives its seed."""

    loads: list[tuple[int, Packed]]
    threads: int = 1
    """torch's, for a probe that loads as the main process does."""
    time_limit_s: float = math.inf
    """No load after that of number 0 begins later than this."""
    one_thread: bool = False
    """In every thread pool, as a worker has."""


class ProbeResult(NamedTuple):
    """Of one load. `leaves` is `None` if the user's code raised `error`."""

    number: int
    leaves: leaves.Leaves | None
    error: str | None
    changes: list[Change]
    library_changed: bool
    drew: bool
    lazy_generator: str | None


def run_probe(plan: ProbePlan, channel: Channel, config: worker.WorkerConfig, parent: child.Parent) -> None:
    if (copy := worker.start(channel, config, parent)) is None:
        return
    if copy.config.worker_id is None:
        multiprocessing.current_process().name = "MainProcess"  # Libraries tell a worker by its name, too.
    if copy.config.worker_id is not None or plan.one_thread:
        child.use_one_thread()
        _load_all(channel, copy, plan)
        return
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)  # Its pool does not survive a fork.
    # The OpenMP pool of the thread that forked is gone, and using it would hang. A new thread gets a new pool.
    thread = threading.Thread(target=_load_as_main, args=(channel, copy, plan, torch.is_grad_enabled()))
    thread.start()
    thread.join()


def _load_as_main(channel: Channel, copy: worker.DatasetCopy, plan: ProbePlan, gradients: bool) -> None:
    torch.set_num_threads(plan.threads)
    with torch.set_grad_enabled(gradients):
        _load_all(channel, copy, plan)


@checking.only_checking()
def _load_all(channel: Channel, copy: worker.DatasetCopy, plan: ProbePlan) -> None:
    copy.fetcher.scan.watch.accept_library_changes()  # Our own, to the environment.
    deadline = time.monotonic() + plan.time_limit_s
    for number, indices in plan.loads:
        if channel.closed or (number > 0 and time.monotonic() > deadline):
            break
        loaded, changes = copy.load(unpack(indices), BatchSeed(("check",), number), nowhere, watch_draws=True)
        digests, error = (None, describe(loaded.error)) if loaded.error else (leaves.digests(loaded.batch), None)
        channel.send(
            ProbeResult(number, digests, error, changes, copy.library_changed, loaded.drew, copy.lazy_generator),
            block=True,
        )
        if copy.loads == 1 and loaded.error is None and copy.config.worker_id is not None:
            try:
                pack(loaded.batch, had_workers=copy.fetcher.had_workers)
            except Exception as refusal:
                channel.send(worker.cannot_leave(refusal), block=True)
                break
    channel.send(None, block=True)  # Done. The end of the process may take much longer.
