"""Running the probes, and drawing the verdict from what they send back.

Two probes load the same batches after different histories, one as a worker and one as the main process. If any leaf
differs, a second round adds two more, to tell fresh entropy and rounding from hidden state.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_dataperf.introspect.watch import Change
from lightning_dataperf.loader.check import leaves
from lightning_dataperf.loader.check.evidence import Evidence
from lightning_dataperf.loader.check.probe import ProbePlan, ProbeResult, run_probe
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.placement import needs_a_worker
from lightning_dataperf.loader.seeding import BatchSeed
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.packing import pack
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.loader.workers.messages import Unsupported
from lightning_dataperf.loader.workers.pool import CannotStart, Worker, WorkerPool
from lightning_dataperf.measure import labels

PATIENCE_S = 120.0
"""For one load. The hang detector answers within seconds where it works."""
_MAX_ROUNDS, _TIME_LIMIT_S = 16, 0.04
_MAX_ATTEMPTS = 2
_HISTORY = -1


@dataclasses.dataclass
class _Probe:
    """The main process's record of one probe."""

    worker: Worker
    results: list[ProbeResult] = dataclasses.field(default_factory=list)
    change: Change | None = None
    """What loading changed in the user's own objects. The results stop before that load."""
    failure: Failure | Unsupported | None = None
    hung: bool = False
    done: bool = False


@labels.stage("start")
class Check:
    """One attempt to show that workers may load this dataset. It writes what it finds into `evidence`."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, evidence: Evidence) -> None:
        self._loader, self._fetcher, self._evidence = loader, fetcher, evidence
        self._pool = WorkerPool(loader, fetcher)
        self._probes: list[_Probe] = []
        self._plans: list[ProbePlan] = []
        self._differing: set[str] = set()
        """In the first round."""
        self._code: set[Any] = set()
        self._change: Change | None = None

    @property
    def running(self) -> bool:
        return bool(self._probes)

    def start(self, batches: list[Any]) -> None:
        """`batches` holds the indices of a few batches."""
        loads = list(zip(range(_MAX_ROUNDS), itertools.cycle(map(pack, batches))))
        swapped = [load for pair in zip(loads[2::2], loads[1::2], strict=False) for load in pair]
        history = (_HISTORY, pack(_mixed(batches[0], batches[1 % len(batches)])))
        self._plans = [
            ProbePlan(loads, 1, _TIME_LIMIT_S),
            ProbePlan([history, loads[0], *swapped], torch.get_num_threads(), _TIME_LIMIT_S),
        ]
        self._differing, self._code = set(), self._fetcher.scan.code
        self._start_round(self._plans)

    def poll(self, timeout_s: float) -> None:
        self._pool.reap()
        waiting = [each for each in self._probes if not each.done]
        if waiting:
            channel.wait([each.worker.channel for each in waiting], timeout_s)
        for each in waiting:
            self._receive(each)
        if self._probes and all(each.done for each in self._probes):
            probes, self._probes = self._probes, []
            self._conclude(probes)
            if self._evidence.obstacle:
                self._evidence.code = self._code

    def take_change(self) -> Change | None:
        """What loading changed in the user's own objects, if that left nothing to compare."""
        change, self._change = self._change, None
        return change

    def cancel(self) -> None:
        self._probes = []
        for worker in list(self._pool.workers):
            self._pool.dismiss(worker)

    def close(self) -> None:
        self.cancel()
        self._pool.reap(block=True)

    def _start_round(self, plans: list[ProbePlan]) -> None:
        """Even plans are loaded as a worker would, and odd ones as the main process would, if it may load at all."""
        count = max(self._loader.num_workers, 2)
        last_id = count - 1 if self._loader.num_workers != 1 or not self._evidence.attempts else 0
        worker_only = self._evidence.worker_only or needs_a_worker(self._loader, self._fetcher.scan)
        roles = itertools.cycle((last_id, 0 if worker_only else None))
        try:
            for plan, worker_id in zip(plans, roles, strict=False):
                worker = self._pool.start(partial(run_probe, plan), worker_id, count, BatchSeed(("check", worker_id)))
                self._probes.append(_Probe(worker))
        except CannotStart as error:
            self.cancel()
            self._evidence.obstacle = str(error)

    def _receive(self, each: _Probe) -> None:
        worker = each.worker
        for message in worker.channel.receive():
            worker.heard_at, worker.ready = time.monotonic(), True
            each.done |= message is None
            if isinstance(message, (Failure, Unsupported)):
                each.failure = message
            elif isinstance(message, ProbeResult) and each.change is None:
                each.change = self._lasting(message.changes, first=not each.results)
                each.results += [] if each.change else [message]
        if not (each.done or worker.channel.closed):
            each.hung = worker.hang_detector.hangs() or time.monotonic() - worker.heard_at > PATIENCE_S
        if each.done or each.hung or worker.channel.closed:
            each.done = True
            self._pool.dismiss(worker, kill=each.hung)

    def _lasting(self, changes: list[Change], first: bool) -> Change | None:
        """Each process may open its own files. The user's own workers each set themselves up on first use, too."""
        if first and self._loader.num_workers:
            return None
        return next((change for change in changes if not change.opened), None)

    def _conclude(self, probes: list[_Probe]) -> None:
        evidence, (as_worker, as_main) = self._evidence, probes[:2]
        change = next((each.change for each in probes if each.change), None)
        evidence.draws |= any(result.drew for each in probes for result in each.results)
        comparable = _loaded(as_worker) & _loaded(as_main)
        if any(each.hung for each in probes):
            evidence.found_hang(in_worker=as_worker.hung)
        elif isinstance(as_worker.failure, Unsupported):
            evidence.obstacle = as_worker.failure.reason
        elif lazy := next(filter(None, (result.lazy_generator for each in probes for result in each.results)), None):
            evidence.found_lazy_generator(lazy)
        elif change and self._loader.num_workers:
            evidence.found_change(change.label)
        elif change and not comparable:
            self._change = change
        elif not comparable:
            self._inconclusive(as_worker, as_main)
        elif self._differing:
            self._explain(*probes)
        elif differing := _differing([*as_worker.results, *as_main.results]):
            self._differing, first = differing, self._plans[0].loads[0]
            plans = [  # The same loads, and then the first batch once more.
                ProbePlan([*plan.loads[: len(each.results)], first], plan.threads)
                for plan, each in zip(self._plans, probes, strict=True)
            ]
            self._start_round([*plans, plans[0], plans[1]._replace(one_thread=True)])
        else:
            evidence.code = self._code

    def _inconclusive(self, as_worker: _Probe, as_main: _Probe) -> None:
        """The user's code raised, or crashed its process. A bad sample does that in any process, so we try again."""
        evidence = self._evidence
        evidence.attempts += 1
        evidence.worker_only |= self._loader.num_workers > 0 and bool(_loaded(as_worker))
        errors = (result.error for result in (*as_worker.results, *as_main.results))
        error = next((error.rstrip(".") for error in errors if error), None)
        if isinstance(as_worker.failure, Failure):
            detail = "" if self._loader.num_workers else f" ({as_worker.failure.summary})"  # Theirs will raise it.
            reason, certain = f"`worker_init_fn` failed in a worker{detail}", True
        elif error and _loaded(as_main):
            reason, certain = f"a worker raised {error}, and the main process did not", True
        else:
            reason, certain = f"the samples that we tried failed to load ({error or 'the process died'})", False
        if evidence.attempts >= _MAX_ATTEMPTS or (certain and not self._loader.num_workers):
            evidence.obstacle = reason

    def _explain(self, as_worker: _Probe, as_main: _Probe, twin: _Probe, one_thread: _Probe) -> None:
        """`twin` has done exactly what `as_worker` has, and `one_thread` what `as_main` has, but with one thread."""
        evidence = self._evidence
        fresh = _differing_in_step(as_worker, twin)
        rounded = _differing_in_step(as_main, one_thread) - fresh
        hidden = (self._differing - rounded | _differing([*as_worker.results, *one_thread.results])) - fresh
        if any(result.library_changed for result in as_worker.results):
            hidden |= fresh & _differing(as_worker.results)  # Unlike a process id, it differs from load to load.
        if hidden:
            evidence.found_hidden_state(hidden)
        elif rounded and not self._loader.num_workers and not any(result.drew for result in as_worker.results):
            evidence.obstacle = (
                f"`{min(rounded)}` would round differently on a worker's single thread. "
                "If the last bit does not matter to you, pass `num_workers=1`"
            )
        else:
            evidence.code, evidence.unprovable, evidence.one_thread = self._code, frozenset(fresh), bool(rounded)


def _mixed(first: Any, second: Any) -> Any:
    """A quarter of each batch. Loaded before `first`, it shows state that a sample leaves for itself or the next."""
    if type(first) is list and type(second) is list:
        return first[: math.ceil(len(first) / 4)] + second[-math.ceil(len(second) / 4) :]
    return second


def _loaded(each: _Probe) -> set[int]:
    return {result.number for result in each.results if result.leaves is not None}


def _differing(results: Iterable[ProbeResult]) -> set[str]:
    """The leaves that differ between any loads of one batch with one seed."""
    first: dict[int, leaves.Leaves] = {}
    found: set[str] = set()
    for result in results:
        if result.leaves is not None:
            found |= leaves.differing(first.setdefault(result.number, result.leaves), result.leaves)
    return found


def _differing_in_step(one: _Probe, other: _Probe) -> set[str]:
    """The same for two probes with one plan, load by load."""
    return set().union(*map(_differing, zip(one.results, other.results, strict=False)))
