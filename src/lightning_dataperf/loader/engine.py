"""Getting one batch: from a worker if that is allowed and faster, else from the main process."""

import logging
import os
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_dataperf.loader.reader import Loaded, Reader
from lightning_dataperf.loader.safety.guard import Guard
from lightning_dataperf.loader.stream import Stream
from lightning_dataperf.loader.transport.arena import LARGE_BYTES, Arena, LazyWriter
from lightning_dataperf.loader.tuning.budget import Budget
from lightning_dataperf.loader.tuning.model import DEFAULT_PREFETCH, Limits, Observation, Setting
from lightning_dataperf.loader.tuning.steering import Steering
from lightning_dataperf.loader.workers import pipeline
from lightning_dataperf.loader.workers.crew import Crew
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.loader.workers.messages import Unfit
from lightning_dataperf.loader.workers.pipeline import Pipeline, Task
from lightning_dataperf.process import host

_BRIDGE_AFTER_S = 0.1


class HandBack(Exception):
    """We cannot keep our promises for this loader. The argument says why."""


class Engine:
    def __init__(self, loader: DataLoader[Any], reader: Reader, steering: Steering) -> None:
        self._loader, self._reader, self._steering = loader, reader, steering
        self._pid = os.getpid()
        self._guard = Guard(loader, reader)
        self._budget = Budget(host.Host(steering.local_ranks))
        self._arena = Arena(self._budget.shared_bytes)
        self._crew = Crew(loader, reader, self._arena)
        self._pipeline = Pipeline(loader, self._crew, self._arena, steering.tell)
        self._pipeline.inspect = torch.get_num_threads() > 1
        self._stream: Stream | None = None
        self._corrections = 0
        self._longest_pass = 0.0
        self._one_thread = False
        self._last_load_s = _BRIDGE_AFTER_S
        self._staffed_for: Setting | None = None
        self._fresh_slots, self._trim_in = 0, 0
        self._ceiling: tuple[int, str] | None = None
        steering.attach(Setting(loader.num_workers, loader.prefetch_factor or DEFAULT_PREFETCH), self._limits)
        if host.allowed_cores() == 1 < host.machine_cores():
            confined = f"this process and its workers may use 1 of {host.machine_cores()} cores"
            steering.tell_once("affinity", f"{confined}. If that is not meant, check the scheduler's CPU binding.")

    @property
    def inherited(self) -> bool:
        """In a forked child, the workers and the slots are still the parent's."""
        return os.getpid() != self._pid

    def fetch(self, stream: Stream, indices: Any) -> Loaded:
        """The feed's current batch, or what the user's code raised for it."""
        self._drop_what_is_stale(stream)
        failed: Task | None = None
        while (setting := self._setting(stream)).workers or not self._pipeline.idle:
            if setting.workers and not self._crew.workers and not self._guard.before_first_worker():
                continue
            task = self._pipeline.take(stream, indices, setting, self._wait_for_start_s())
            if failure := self._pipeline.start_failure:
                self._pipeline.start_failure = None
                return Loaded(None, failure.exception())
            if task is None:
                self._setting(stream)  # Announces a limit that the attempt ran into.
                break
            if loaded := self._accept(task):
                return loaded
            self._pipeline.release(task)
            if not self._loader.num_workers:
                failed = task
                break
        loaded = self._load_here(stream, indices)
        if failed and loaded.error is None:
            self._explain_retry(failed)
        return loaded

    def peek(self, stream: Stream) -> Any:
        """The next batch if it has arrived, else `None`. `fetch` returns this same object unless it has gone stale."""
        task = self._pipeline.finished(stream.feed.position + 1) if stream is self._stream else None
        if task is None or task.reply is None or task.reply.batch is None:
            return None
        return self._pipeline.open(task)

    def observe(self, seen: Observation, starts_pass: bool) -> None:
        """Tell the policy about a batch, unless it was loaded under other settings than the policy's."""
        setting = self._steering.setting
        if self._staffed_for != setting:
            if not self._pipeline.staffed(setting.workers):
                return
            if self._staffed_for is not None and setting < self._staffed_for:
                self._trim_in = self._staffed_for.workers * self._staffed_for.prefetch + 2
            self._staffed_for = setting
        self._trim_in -= 1
        if self._trim_in == 0:  # What was loaded ahead under the larger setting has been used up.
            self._arena.trim()
        if self._fresh_slots != self._arena.fresh_slots and self._arena.batch_bytes >= LARGE_BYTES:
            self._fresh_slots = self._arena.fresh_slots
            self._steering.disregard(setting.workers * setting.prefetch + 2 if setting.workers else 1)
        if self._guard.workers_may_load and not self._guard.frozen:
            if starts_pass:
                self._steering.observe_start(seen.wait_s, self._longest_pass)
            elif seen.step_s is not None:
                self._steering.observe(seen)

    def close(self) -> None:
        if not self.inherited:
            self._pipeline.close()
            self._arena.close()
            if self._stream is not None:
                self._stream.feed.close()

    def _drop_what_is_stale(self, stream: Stream) -> None:
        have_workers = bool(self._crew.workers)
        if stream is not self._stream:
            if self._stream is not None:
                self._stream.feed.close()
            self._stream = stream
            self._pipeline.cancel()
            outdated = self._guard.begin_pass(have_workers)
            self._longest_pass = max(self._longest_pass, min(stream.feed.length, stream.horizon), 1)
        else:
            outdated = self._guard.before_batch(have_workers)
            if stream.feed.corrections != self._corrections:
                self._pipeline.cancel()
        self._corrections = stream.feed.corrections
        if outdated:
            self._pipeline.stop_workers()

    def _setting(self, stream: Stream) -> Setting:
        """The policy's setting, as far as it is possible and safe right now."""
        steering, guard, had_workers = self._steering, self._guard, self._loader.num_workers > 0
        if stream.feed.unpredictable and not had_workers:
            self._pipeline.limit(0, "its sampler's next indices depend on the steps in between")
        if self._pipeline.ceiling != self._ceiling and (ceiling := self._pipeline.ceiling):
            self._ceiling = workers, reason = ceiling
            if workers == 0 and had_workers:
                raise HandBack(reason)
            if workers == 0:
                self._pipeline.stop_workers()
            steering.retreat(workers, reason)
        if not guard.workers_may_load:
            if guard.obstacle:
                steering.retreat(0, guard.obstacle)
            return Setting(0)
        setting = steering.setting
        if setting.workers == 0 and self._least_workers():
            steering.enforce()
            return steering.setting
        if guard.frozen:
            return setting._replace(workers=max(min(setting.workers, len(self._crew.workers)), 1))
        return setting

    def _wait_for_start_s(self) -> float | None:
        """A forked worker is ready in a moment, and worth waiting for if that is quicker than a batch."""
        if not self._guard.main_may_load:
            return None
        if self._steering.min_workers:
            return pipeline.NEW_WORKER_PATIENCE_S if self._crew.forks else pipeline.START_PATIENCE_S
        return min(self._last_load_s, _BRIDGE_AFTER_S) if self._crew.forks else 0.0

    def _accept(self, task: Task) -> Loaded | None:
        """What a worker loaded, or `None` if it must be loaded again."""
        reply, had_workers = task.reply, self._loader.num_workers
        assert reply is not None and task.worker is not None
        if isinstance(reply.failure, Unfit):
            self._pipeline.limit(0, reply.failure.reason)
            return None
        self._guard.workers_differ |= task.worker.set_up
        if change := self._guard.after_worker_loaded(reply.changes, reply.first):
            if had_workers:
                raise HandBack(f"loading changes `{change.label}`, so its samples may depend on the worker count")
            self._pipeline.stop_workers()
            return None
        if reply.failure is not None:
            if not had_workers:
                return None  # Loading it again in the main process raises the very exception that the user expects.
            if self._guard.needs_a_worker and task.worker.id >= had_workers:  # Perhaps a table with a row per worker.
                self._pipeline.limit(had_workers, f"worker {task.worker.id} raised {reply.failure.summary}")
                return None
            return Loaded(None, reply.failure.exception(), reply.cost)
        if self._pipeline.inspect and reply.first and not self._rounds_alike(reply.long_sum, reply.drew):
            return None
        self._last_load_s = reply.cost.wall_s
        return Loaded(self._pipeline.open(task), None, reply.cost)

    def _explain_retry(self, task: Task) -> None:
        assert task.reply is not None and task.worker is not None
        if isinstance(failure := task.reply.failure, Failure):
            reason = f"a worker raised {failure.summary}, and the main process did not"
            if task.worker.proven:
                self._steering.tell(f"batch {task.position} was loaded twice: {reason}", logging.WARNING)
            else:
                self._pipeline.limit(0, reason)

    def _rounds_alike(self, long_sum: str | None, drew: bool) -> bool:
        """Whether a worker's single thread may compute these batches."""
        self._pipeline.inspect = False
        if long_sum and not drew and not self._loader.num_workers:
            self._pipeline.limit(
                0,
                f"its `{long_sum}` over a large tensor would round differently on a worker's single thread. "
                "If the last bit does not matter to you, pass `num_workers=1`",
            )
            return False
        self._one_thread = long_sum is not None
        return True

    def _load_here(self, stream: Stream, indices: Any) -> Loaded:
        inspect = self._pipeline.inspect and not self._loader.num_workers
        writer = LazyWriter(self._arena)
        key = partial(stream.key, stream.feed.position)
        loaded = self._reader.load_here(indices, key, writer.allocate, inspect, self._one_thread)
        self._arena.expect(writer.needed_bytes)
        self._last_load_s = loaded.cost.wall_s
        self._pipeline.main_loaded(loaded.cost.wall_s)
        if inspect and loaded.error is None:
            self._rounds_alike(loaded.long_sum, loaded.drew)
        if self._guard.after_main_loaded(bool(self._crew.workers)) and not self._loader.num_workers:
            self._pipeline.stop_workers()
        return loaded

    def _least_workers(self) -> int:
        high = self._steering.max_workers
        least = max(self._steering.min_workers, int(not self._guard.main_may_load and high != 0))
        return least if self._ceiling is None else min(least, self._ceiling[0])

    def _limits(self) -> Limits:
        limits = self._budget.limits(
            self._least_workers(),
            self._steering.max_workers,
            [member.process.pid for member in self._crew.workers],
            self._arena.batch_bytes,
            self._reader.survey.members,
        )
        if not self._guard.keeps_workers and self._longest_pass:
            limits = limits._replace(restart_s=self._crew.start_s / self._longest_pass)
        if self._ceiling is not None and self._ceiling[0] < limits.max_workers:
            limits = limits._replace(max_workers=self._ceiling[0], bound_by="an earlier failure")
        if 0 < self._longest_pass < limits.max_workers:
            limits = limits._replace(max_workers=int(self._longest_pass), bound_by="the batches in an epoch")
        return limits
