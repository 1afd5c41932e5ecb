"""One loader's settings over a whole run: the policy, and the record of what it decided."""

import logging
import multiprocessing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat.torch import an_optimiser_exists
from lightning_dataperf.loader.placement import ELASTIC, Kind, Placement
from lightning_dataperf.loader.planned import PlannedSampler
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.loader.seeds import LoaderSeeds
from lightning_dataperf.loader.tuning.model import DEFAULT_PREFETCH, Limits, Observation, Setting, within
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.shared_step import SharedStep
from lightning_dataperf.process import host
from lightning_dataperf.process.rank_store import RankStore
from lightning_dataperf.report.schema import Decision, LoaderPlacement
from lightning_dataperf.util.log import count, describe, say, warn_fallback

if TYPE_CHECKING:
    from lightning_dataperf.loader.remote.cluster import Cluster

_MAX_HELD_LINES = 20
_KEEP_TUNING = "Keep tuning on if the dataset holds an open file or a random generator, which stock workers mishandle"
_WORKERS_BEFORE_A_STEP, _BATCHES_BEFORE_A_STEP = 4, 64

MakePolicy = Callable[[Setting, Callable[[], Limits]], Policy]


class Tuner:
    """Outlives the loader when Lightning builds a new one for each epoch."""

    def __init__(
        self,
        name: str,
        worker_range: tuple[int, int | None],
        seeds: LoaderSeeds,
        keep: Callable[[Decision], None],
        make_policy: MakePolicy,
        cluster: "Cluster | None",
    ) -> None:
        self.name, (self.min_workers, self.max_workers) = name, worker_range
        self.seeds, self._make_policy, self.cluster = seeds, make_policy, cluster
        self.evidence = Evidence()
        self.refused_at_once = False
        """The evidence came before the first batch, so a loader with no workers can be left wholly to the stock one."""
        self.rank = 0
        self.local_ranks: int | None = None
        self.device: Callable[[], cuda_api.Cuda | None] = cuda_api.in_use
        """Where the steps run, if that is asynchronous."""
        self.step: Callable[[], int] = lambda: self.batches
        self.batches = self.passes = 0
        self.counts_optimiser_steps, self.has_seen_a_step = True, False
        self._keep = keep
        self.remembered: Setting | None = None
        self.policy: Policy | None = None
        self.pauses = 0
        """Goes up when the time between two batches was no step, as around validation."""
        self.placement: LoaderPlacement | None = None
        """The latest, or `None` until the loader starts."""
        self.left_alone: str | None = None
        self.failed = False
        """Our own code raised, so the stock loader has taken over."""
        self._concluded_at = self._most_remote = 0
        self._told: set[str] = set()
        self._limits: Callable[[], Callable[[], Limits] | None] = lambda: None
        self._code: set[Any] = set()
        self._users = Setting(0)
        self._arguments: list[str] | None = []
        """The user's own that go with the tuner's, or `None` for one of our datamodules."""
        self._held: list[str] | None = []
        """Decisions to use workers, which are printed once a worker has delivered: the dataset may yet be refused."""

    @property
    def setting(self) -> Setting:
        assert self.policy is not None
        return self.policy.setting

    @property
    def waits_for_workers(self) -> bool:
        return self.min_workers > 0 or (self.policy is not None and self.policy.waits_for_workers)

    @property
    def is_fixed(self) -> bool:
        return self.placement is not None and self.placement.placement == Kind.FIXED.value

    def adopt(self, loader: DataLoader[Any], code: set[Any]) -> None:
        """A new loader has this name. It inherits nothing unless it has the last one's workers and loading code."""
        users = Setting(loader.num_workers, loader.prefetch_factor or DEFAULT_PREFETCH)
        if self._code and (users.workers != self._users.workers or code != self._code):
            self.conclude()
            self.evidence, self.refused_at_once, self.policy, self.remembered = Evidence(), False, None, None
            self.left_alone, self.batches, self.passes, self._concluded_at = None, 0, 0, 0
        self._users, self._code = users, code
        self._arguments = [f"{name}=True" for name in ("persistent_workers", "pin_memory") if getattr(loader, name)]
        self._arguments = None if isinstance(loader.sampler, PlannedSampler) else self._arguments

    def note_code(self, code: set[Any]) -> None:
        """Loading code that the user has added since the check needs a check of its own."""
        if not code <= self._code:
            self._code = self._code | code
            self.evidence.checked = self.evidence.matches_main = False

    def attach(self, limits: Callable[[], Callable[[], Limits] | None]) -> None:
        """Begin tuning an elastic loader, from what is known so far. `limits` is a weak reference."""
        self._limits = limits
        if host.allowed_cores() == 1 < host.machine_cores():
            confined = f"this process and its workers may use 1 of {host.machine_cores()} cores"
            self.tell_once("affinity", f"{confined}. If that is not meant, check the scheduler's CPU binding.")
        if self.policy is None:
            self.policy = self._make_policy(self._users, self._current_limits)
            if host.rank_and_world_size()[1] > 1 and not multiprocessing.current_process().daemon:
                self.policy.share_step = SharedStep(RankStore(f"step/{self.name}"))
            if self.remembered is not None:
                self.impose(within(self.remembered, self._current_limits()), "resuming from what was learned before")
        before = self.setting
        if change := self.policy.enforce():
            self._record(before, change.reason)

    def impose(self, setting: Setting, reason: str) -> None:
        assert self.policy is not None
        before = self.setting
        if setting != before and (setting.workers or before.workers):
            self.policy.impose(setting)
            self._record(before, reason)

    def cap(self, workers: int, reason: str, outcome: str = "", fix: str = "") -> None:
        """Go down to `workers`, because more would fail or change the data."""
        assert self.policy is not None
        if self.setting.workers > workers:
            self.policy.impose(Setting(workers, self.setting.prefetch))
            self._keep(Decision(self.step(), workers, reason, self.setting.prefetch, self.name))
        if workers:
            self.tell_once(reason, f"staying at {count(workers, 'worker')}, because {reason}.")
        else:
            self.place(Placement(Kind.MAIN_PROCESS, reason, outcome, fix))

    def pause_workers(self, reason: str, level: int) -> None:
        self.placement, self.left_alone = LoaderPlacement(self.name, Kind.MAIN_PROCESS.value, reason), reason
        self.tell_once("pause", f"the rest of this pass loads in the main process, because {reason}.", level)

    def note_workers_batch(self) -> None:
        if self.left_alone and not self.evidence.obstacle:
            self.left_alone = None
            self.place(ELASTIC)
        held, self._held = self._held, None
        for line in held or ():
            self.tell(line)

    def observe(self, seen: Observation) -> None:
        assert self.policy is not None
        before, self._most_remote = self.setting, max(self._most_remote, seen.remote)
        if change := self.policy.observe(seen):
            self._record(before, change.reason)

    def tell(self, message: str, level: int = logging.INFO) -> None:
        say(f"{self.name}: {message}", self.rank, level)

    def tell_once(self, topic: str, message: str, level: int = logging.WARNING) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self.tell(message, level)

    def place(self, placement: Placement) -> None:
        """Record it for the report, and say it once."""
        kind, reason, outcome, fix = placement
        self.placement = LoaderPlacement(self.name, kind.value, reason, fix)
        if kind is not Kind.ELASTIC:
            self.left_alone, self._held = reason, []
            nor = " and not loaded on the Ray cluster" if self.cluster else ""
            line = f"{kind.value} placement: not tuned{nor}, because {reason}. {outcome}"
            self.tell_once("placement", line.rstrip())
        else:
            self.tell_once("elastic", f"elastic placement, because {reason}. {outcome}", logging.INFO)

    def fail(self, error: Exception) -> None:
        self.left_alone = f"tuning failed ({describe(error)})"
        self.placement = LoaderPlacement(self.name, "stock", self.left_alone)
        if not self.failed:
            self.failed = True
            warn_fallback(f"tuning of {self.name} failed, so it goes on with your own settings", error)

    def stop(self, users_workers: int) -> None:
        """The user's own worker count has taken over."""
        if self.policy is not None and self.setting.workers != users_workers:
            self._keep(Decision(self.step(), users_workers, self.left_alone or "", DEFAULT_PREFETCH, self.name))
        self.policy = None

    def conclude(self) -> None:
        """Give the `DataLoader` arguments that match what we settled on."""
        if self.policy is None or self.left_alone or self._concluded_at == self.batches:
            return
        self._concluded_at = self.batches
        workers, prefetch, _ = self.policy.settled
        arguments = [f"num_workers={workers}", *[f"prefetch_factor={prefetch}"] * bool(workers)]
        arguments += [each for each in self._arguments or () if workers or each.startswith("pin")]
        lead = "to start here next time, use" if self.policy.latest else "too few batches to tune, so it ran as"
        planned = self._arguments is None
        call = f"the datamodule with `{arguments[0]}`" if planned else f"DataLoader(..., {', '.join(arguments)})"
        remote = f". It also had up to {count(self._most_remote, 'remote worker')}" if self._most_remote else ""
        keep = f". {_KEEP_TUNING}" if workers and not (self._users.workers or planned) else ""
        self.tell(f"{lead} {call}{remote}{keep}")

    def _current_limits(self) -> Limits:
        of_the_loader = self._limits()
        assert of_the_loader is not None
        limits, most = of_the_loader(), max(_WORKERS_BEFORE_A_STEP, self._users.workers)
        early = self.counts_optimiser_steps and not self.has_seen_a_step and self.batches < _BATCHES_BEFORE_A_STEP
        if early and self.batches and limits.max_workers > most and torch.is_grad_enabled() and an_optimiser_exists():
            return limits._replace(max_workers=most, bound_by="not having seen a whole optimiser step yet")
        return limits

    def _record(self, before: Setting, reason: str) -> None:
        now = self.setting
        decision = Decision(self.step(), now.workers, reason, now.prefetch, self.name, now.remote)
        self._keep(decision)
        if before.remote and self.cluster and self.cluster.cpus_for(self.name) is None:
            return  # A warning has said why.
        moves = [f"{before.workers} -> {count(now.workers, 'worker')}"] if now.workers != before.workers else []
        if now.remote != before.remote:
            moves.append(f"{before.remote} -> {count(now.remote, 'remote worker')}")
        if now.workers and now.prefetch != before.prefetch:
            moves.append(f"prefetch {before.prefetch} -> {now.prefetch}")
        line = f"step {decision.step}, {', '.join(moves)}: {reason}"
        if self._held is not None and (now.workers or self._held):
            self._held = [*self._held[-_MAX_HELD_LINES:], line]
        else:
            self.tell(line)
