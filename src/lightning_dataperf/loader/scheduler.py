"""Getting one batch: from a worker if that is allowed and faster, else from the main process."""

import logging
import os
import time
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_dataperf.loader.check.verdict import Check
from lightning_dataperf.loader.edits import EditTracker
from lightning_dataperf.loader.epoch import Epoch
from lightning_dataperf.loader.fetch import Fetcher, Loaded
from lightning_dataperf.loader.indices import IndexStream
from lightning_dataperf.loader.placement import Kind, Placement, place
from lightning_dataperf.loader.transport.arena import LARGE_BYTES, Arena, LazyWriter
from lightning_dataperf.loader.tuning.budget import Budget
from lightning_dataperf.loader.tuning.model import DEFAULT_PREFETCH, Limits, Observation, Setting
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.loader.workers import dispatcher
from lightning_dataperf.loader.workers.dispatcher import Dispatcher, Task, WorkerError
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.loader.workers.messages import Unsupported
from lightning_dataperf.loader.workers.pool import WorkerPool
from lightning_dataperf.process import host

_WAIT_FOR_FORK_S = 0.1
_SLOW_RESTARTS = (
    "its dataset may have changed, so its workers start afresh for each epoch. That takes seconds without a fork, and "
    "so it uses fewer. To keep them, pass `persistent_workers=True`, with `num_workers` at 1 or more."
)


class StepDown(Exception):
    """This loader cannot stay elastic, and its own workers must take over."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement


class Scheduler:
    """Decides where each batch of an elastic loader is loaded. It owns the workers and the shared memory."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, tuner: Tuner) -> None:
        self._loader, self._fetcher, self._tuner, self._evidence = loader, fetcher, tuner, tuner.evidence
        self._pid = os.getpid()
        self._edits = EditTracker(loader, fetcher)
        self._check = Check(loader, fetcher, self._evidence)
        self._budget = Budget(host.Host(tuner.local_ranks), loader.num_workers)
        self._arena = Arena(self._budget.shared_bytes)
        self._pool = WorkerPool(loader, fetcher, self._arena, self._budget.cores)
        self._dispatcher = Dispatcher(loader, self._pool, self._arena, tuner.tell, self._recheck_due)
        self._epoch: Epoch | None = None
        self._placed: tuple[object, Placement] | None = None
        self._corrections, self._longest_pass, self._last_load_s = 0, 0.0, _WAIT_FOR_FORK_S
        self._running_setting: Setting | None = None
        self._fresh_slots, self._trim_in = 0, 0
        # Random augmentation that rounds by the thread count must be loaded with one thread from the very first batch.
        self._rounding_unknown = self._pool.forks and tuner.max_workers != 0 and torch.get_num_threads() > 1
        tuner.attach(Setting(loader.num_workers, loader.prefetch_factor or DEFAULT_PREFETCH), self._limits)
        if host.allowed_cores() == 1 < host.machine_cores():
            confined = f"this process and its workers may use 1 of {host.machine_cores()} cores"
            tuner.tell_once("affinity", f"{confined}. If that is not meant, check the scheduler's CPU binding.")

    @property
    def inherited(self) -> bool:
        """In a forked child, the workers and the slots are still the parent's."""
        return os.getpid() != self._pid

    def check_early(self, indices: IndexStream) -> None:
        """In `iter()`, where the user's own workers would start: a fixed placement must start them there too."""
        if self._needs_check and (batches := indices.sample()):
            self._run_check(batches, wait=True)
            self._placement()

    def check_first(self, epoch: Epoch) -> None:
        """Before the first batch of a loader that has no workers. Raises `StepDown` if it has hidden state."""
        if self._needs_check and self._pool.forks and self._placement().kind is Kind.ELASTIC:
            self._run_check(epoch.indices.sample(epoch.horizon), wait=True)
        if self._evidence.repeats:
            raise StepDown(self._placement())
        self._tuner.place(self._placement())

    def fetch(self, epoch: Epoch, indices: Any) -> Loaded:
        """The epoch's current batch, or what the user's code raised for it."""
        self._drop_what_is_stale(epoch)
        failed: Task | None = None
        while (setting := self._setting(epoch)).workers or not self._dispatcher.idle:
            if setting.workers and not self._pool.workers and not self._workers_may_start(epoch):
                if self._setting(epoch).workers and not self._main_may_load:
                    continue
                break
            epoch.hold(self._fetcher.generators)
            task = self._dispatcher.take(epoch, indices, setting, self._wait_for_start_s())
            if failure := self._dispatcher.start_failure:
                self._dispatcher.start_failure = None
                return Loaded(None, failure.exception())
            if task is None:
                self._setting(epoch)  # Announces a limit that the attempt ran into, or steps down.
                break
            if loaded := self._accept(task):
                return loaded
            self._dispatcher.release(task)
            if not self._loader.num_workers:
                failed = task
                break
        loaded = self._load_here(epoch, indices)
        if failed and loaded.error is None:
            self._explain_retry(failed)
        return loaded

    def peek(self, epoch: Epoch) -> Any:
        """The next batch if it has arrived, else `None`. `fetch` returns this same object unless it has gone stale."""
        task = self._dispatcher.finished(epoch.indices.position + 1) if epoch is self._epoch else None
        if task is None or task.reply is None or task.reply.batch is None:
            return None
        return self._dispatcher.open(task)

    def observe(self, seen: Observation, starts_pass: bool) -> None:
        """Tell the policy about a delivered batch."""
        setting, running = self._tuner.setting, self._running_setting
        if running != setting and self._dispatcher.all_ready(setting.workers):
            if running is not None and setting < running:
                self._trim_in = running.workers * running.prefetch + 2
            running = self._running_setting = setting
        self._trim_in -= 1
        if self._trim_in == 0:  # What was loaded ahead under the larger setting has been used up.
            self._arena.trim()
        if self._fresh_slots != self._arena.fresh_slots and self._arena.batch_bytes >= LARGE_BYTES:
            self._fresh_slots = self._arena.fresh_slots
            self._tuner.disregard(setting.workers * setting.prefetch + 2 if setting.workers else 1)
        steady = running == setting and self._edits.workers_may_load and not self._edits.frozen
        if starts_pass or not steady:
            seen = seen._replace(steady=steady, pass_length=self._longest_pass * starts_pass)
        self._tuner.observe(seen)

    def close(self) -> None:
        if not self.inherited:
            self._check.close()
            self._dispatcher.close()
            self._arena.close()
            if self._epoch is not None:
                self._epoch.indices.close()

    def _drop_what_is_stale(self, epoch: Epoch) -> None:
        have_workers = bool(self._pool.workers)
        self._check.poll(0.0)
        if epoch is not self._epoch:
            if self._epoch is not None:
                self._epoch.indices.close()
            self._epoch = epoch
            self._dispatcher.cancel()
            outdated = self._edits.begin_pass(have_workers)
            if outdated and have_workers and not (self._pool.forks or self._loader.persistent_workers):
                self._tuner.tell_once("restart", _SLOW_RESTARTS)
            self._longest_pass = max(self._longest_pass, min(epoch.indices.length, epoch.horizon) - epoch.first, 1)
        else:
            outdated = self._edits.before_batch(have_workers)
            if epoch.indices.corrections != self._corrections:
                self._dispatcher.cancel()
        self._corrections = epoch.indices.corrections
        if outdated:
            self._dispatcher.stop_workers()

    def _placement(self) -> Placement:
        """From the latest scan and evidence. Raises `StepDown` if it is fixed."""
        evidence, ceiling, scan = self._evidence, self._dispatcher.ceiling, self._fetcher.scan
        if evidence.obstacle is None:
            if self._dispatcher.hung:
                evidence.found_hang(in_worker=True)
            elif self._edits.lazy_generator:
                evidence.found_lazy_generator(self._edits.lazy_generator)
            elif ceiling and not ceiling[0]:
                evidence.obstacle = ceiling[1]
        known = (scan.iterator, scan.unshareable, scan.shared, scan.library, evidence.obstacle)
        if self._placed is None or self._placed[0] != known:
            self._placed = (known, place(self._loader, scan, evidence, self._tuner.max_workers))
        if self._placed[1].kind is Kind.FIXED:
            raise StepDown(self._placed[1])
        return self._placed[1]

    def _setting(self, epoch: Epoch) -> Setting:
        """The policy's setting, as far as it is possible and safe right now."""
        tuner, edits = self._tuner, self._edits
        if not self._loader.num_workers and (reason := epoch.indices.unpredictable):
            self._dispatcher.limit(0, reason)
        if (placement := self._placement()).kind is Kind.MAIN_PROCESS:
            self._dispatcher.stop_workers()
            tuner.cap(0, placement.reason, placement.outcome, placement.fix)
            return Setting(0)
        if self._dispatcher.ceiling:
            tuner.cap(*self._dispatcher.ceiling)
        if not edits.workers_may_load:
            if edits.obstacle:
                tuner.cap(0, edits.obstacle)
            return Setting(0)
        if tuner.setting.workers == 0 and self._least_workers():
            tuner.enforce()
        if edits.frozen:
            return tuner.setting._replace(workers=max(min(tuner.setting.workers, len(self._pool.workers)), 1))
        return tuner.setting

    @property
    def _main_may_load(self) -> bool:
        return (self._edits.main_may_load and not self._evidence.worker_only) or self._tuner.max_workers == 0

    @property
    def _needs_check(self) -> bool:
        scan, evidence = self._fetcher.scan, self._evidence
        return not (evidence.obstacle or scan.shared or evidence.covers(scan) or self._tuner.max_workers == 0)

    def _workers_may_start(self, epoch: Epoch) -> bool:
        """No worker starts before the verdict. The main process loads meanwhile, if it may."""
        wait = not self._main_may_load or self._tuner.waits_for_check
        if (self._check.running and not wait) or not self._edits.before_first_worker():
            return False
        if self._needs_check and self._placement().kind is Kind.ELASTIC:
            self._run_check(epoch.indices.sample(epoch.horizon), wait)
            if self._check.running and wait:
                raise WorkerError(f"DataLoader timed out after {self._loader.timeout} seconds")
        return not self._needs_check and self._placement().kind is Kind.ELASTIC

    def _run_check(self, batches: list[Any], wait: bool) -> None:
        if change := self._check.take_change():
            self._edits.after_worker_loaded([change], first_of_worker=True)
            return
        if not self._check.running:
            self._check.start(batches)
        began = time.monotonic()
        while wait and self._check.running and not 0 < self._loader.timeout < time.monotonic() - began:
            self._check.poll(dispatcher.POLL_S)

    def _recheck_due(self) -> bool:
        return not (self._fetcher.scan.shared or self._fetcher.scan.only_indexes) and self._evidence.recheck_due()

    def _wait_for_start_s(self) -> float | None:
        """A forked worker is ready in a moment, and worth waiting for if that is quicker than a batch."""
        if not self._main_may_load:
            return None
        if self._tuner.min_workers:
            return dispatcher.NEW_WORKER_PATIENCE_S if self._pool.forks else dispatcher.START_PATIENCE_S
        return min(self._last_load_s, _WAIT_FOR_FORK_S) if self._pool.forks else 0.0

    def _accept(self, task: Task) -> Loaded | None:
        """What a worker loaded, or `None` if it must be loaded again."""
        reply, had_workers, evidence = task.reply, self._loader.num_workers, self._evidence
        assert reply is not None and task.worker is not None
        if isinstance(reply.failure, Unsupported):
            self._dispatcher.limit(0, reply.failure.reason)
            return None
        if reply.lazy_generator:
            evidence.found_lazy_generator(reply.lazy_generator, late=True)
            return None
        self._edits.workers_differ |= task.worker.set_up
        if change := self._edits.after_worker_loaded(reply.changes, reply.first):
            if had_workers:
                evidence.found_change(change.label)
            self._dispatcher.stop_workers()
            return None
        if reply.failure is not None:
            if not had_workers:
                return None  # Loading it again in the main process raises the very exception that the user expects.
            if self._edits.needs_a_worker and task.worker.id >= had_workers:  # Perhaps a table with a row per worker.
                self._dispatcher.limit(had_workers, f"worker {task.worker.id} raised {reply.failure.summary}")
                return None
            return Loaded(None, reply.failure.exception(), reply.cost)
        if reply.recheck is not None:
            evidence.rechecked(reply.recheck.cpu_s, reply.cost.cpu_s)
            if hidden := reply.recheck.differing - evidence.unprovable:
                evidence.found_hidden_state(hidden, late=True)
                return None
        self._last_load_s = reply.cost.wall_s
        self._tuner.note_workers_batch()
        return Loaded(self._dispatcher.open(task), None, reply.cost, reply.drew_from)

    def _explain_retry(self, task: Task) -> None:
        assert task.reply is not None and task.worker is not None
        if isinstance(failure := task.reply.failure, Failure):
            reason = f"a worker raised {failure.summary}, and the main process did not"
            if task.worker.delivered:
                self._tuner.tell(f"batch {task.position} was loaded twice: {reason}", logging.WARNING)
            else:
                self._dispatcher.limit(0, reason)

    def _load_here(self, epoch: Epoch, indices: Any) -> Loaded:
        watch_draws, self._rounding_unknown = self._rounding_unknown and self._needs_check, False
        epoch.hold(self._fetcher.generators)
        seed, writer = epoch.seed(epoch.indices.position), LazyWriter(self._arena)
        loaded = self._fetcher.load_here(indices, seed, writer.allocate, self._evidence.one_thread, watch_draws)
        self._arena.expect(writer.needed_bytes)
        self._last_load_s = loaded.cost.wall_s
        self._dispatcher.main_loaded(loaded.cost.wall_s)
        if self._edits.after_main_loaded(bool(self._pool.workers)) and not self._loader.num_workers:
            self._dispatcher.stop_workers()
        if watch_draws and loaded.drew and self._edits.before_first_worker():
            if self._placement().kind is Kind.ELASTIC and self._needs_check:
                self._run_check(epoch.indices.sample(epoch.horizon), wait=True)
            if self._evidence.one_thread:
                return self._load_here(epoch, indices)
        return loaded

    def _least_workers(self) -> int:
        least, ceiling = max(self._tuner.min_workers, int(not self._main_may_load)), self._dispatcher.ceiling
        return min(least, ceiling[0]) if ceiling else least

    def _limits(self) -> Limits:
        if self._placed is not None and self._placed[1].kind is not Kind.ELASTIC:
            return Limits(self._budget.cores, 0, 0)
        limits = self._budget.limits(
            self._least_workers(),
            self._tuner.max_workers,
            [each.process.pid for each in self._pool.workers],
            self._arena.batch_bytes,
            self._fetcher.scan.members,
        )
        if not self._edits.keeps_workers and self._longest_pass:
            limits = limits._replace(restart_s=self._pool.start_s / self._longest_pass)
        if (ceiling := self._dispatcher.ceiling) and ceiling[0] < limits.max_workers:
            limits = limits._replace(max_workers=ceiling[0], bound_by="an earlier failure")
        if 0 < self._longest_pass < limits.max_workers:
            limits = limits._replace(max_workers=int(self._longest_pass), bound_by="the batches in an epoch")
        return limits
