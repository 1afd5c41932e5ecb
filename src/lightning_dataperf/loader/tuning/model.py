"""From what batches cost to how many workers they need. Plain arithmetic."""

import itertools
import math
import sys
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from lightning_dataperf.measure.load_cost import QUICK_LOAD_S, LoadCost

HANDOVER_S = 0.00025
"""What it costs the main process to take a batch from a worker."""
HEADROOM = 1.2
WORTH_FIXING = 0.03
"""Of a step. Less wait than this is left alone."""
DEFAULT_PREFETCH = 2
BULK_PREFETCH = 8
"""Batches that load quickly are handed over several at a time, which takes this much prefetch."""
REMOTE_PREFETCH = 3
"""A remote worker has one batch more in flight than a local one, since one is on the network."""


class Setting(NamedTuple):
    """What the tuner chooses."""

    workers: int
    prefetch: int = DEFAULT_PREFETCH
    """Batches in flight for each worker, as `prefetch_factor` is."""
    remote: int = 0
    """The workers to ask a Ray cluster for, beside the local ones."""

    @property
    def depth(self) -> int:
        """Batches in flight at most."""
        return self.workers * self.prefetch + self.remote * max(self.prefetch, REMOTE_PREFETCH)


class Adjustment(NamedTuple):
    """A new setting, and why."""

    setting: Setting
    reason: str


class Limits(NamedTuple):
    """What the machine and the user allow."""

    cores: float
    min_workers: int
    max_workers: int
    max_batches: int = 1 << 30
    """In flight at once."""
    bound_by: str = "max_workers"
    small_batches: bool = True
    restart_s: float = 0.0
    """For each worker and batch, if workers must start afresh in every pass."""
    remote_cpus: int | None = None
    """This rank's share of a Ray cluster: 0 until that has answered, and `None` with none that this loader can use."""
    remote_is_full: bool = False
    receive_s: float = 0.0
    """The CPU time that it takes here to receive a remote worker's batch."""
    ranks: int = 1


class Observation(NamedTuple):
    """One delivered batch."""

    wait_s: float
    load: LoadCost
    step_s: float | None
    """The user's time since the batch before; `None` at the start of a pass, or after a pause such as validation."""
    step_cpu_s: float = 0.0
    steady: bool = True
    """False if it was not loaded under the policy's setting, as while workers start."""
    pass_length: float = 0
    """If not 0, `wait_s` is what it cost to start a pass of this many batches."""
    burst: int = 1
    """How many batches the loop takes at once, as Hugging Face's `Trainer` does for an optimiser step."""
    remote: int = 0
    """The remote workers that were loading."""


@dataclass(frozen=True)
class Averages:
    """Means for one batch over a stretch of the run."""

    wait_s: float
    step_s: float
    step_cpu_s: float
    cpu_s: float
    blocked_s: float
    queued_s: float = 0.0
    slowest_load_s: float = 0.0
    noise_s: float = 0.0
    """The standard error of `step_s`."""
    load_noise_s: float = 0.0
    """That of `load_s`."""
    burst: int = 1
    remote: float = 0.0

    @property
    def period_s(self) -> float:
        return self.wait_s + self.step_s

    @property
    def load_s(self) -> float:
        return self.cpu_s + self.blocked_s

    @property
    def wait_share(self) -> float:
        return max(self.wait_s - HANDOVER_S, 0.0) / self.period_s if self.period_s else 0.0

    def cautious(self) -> "Averages":
        """A standard error towards needing fewer workers, so that a few slow batches start no crowd of them."""
        share = max(1 - self.load_noise_s / self.load_s, 0.0) if self.load_s else 1.0
        return replace(
            self, cpu_s=self.cpu_s * share, blocked_s=self.blocked_s * share, step_s=self.step_s + self.noise_s
        )

    def fastest_s(self, cores: float) -> float:
        """The shortest period that these cores allow, however many workers there are."""
        return max(self.cpu_s + self.step_cpu_s, 1e-9) / cores


def average(observations: list[Observation]) -> Averages:
    steps = sorted((seen.step_s or 0.0, seen.step_cpu_s) for seen in observations)
    if len(steps) > 2 and steps[-1][0] > 10 * steps[-2][0]:  # A checkpoint or a compilation, not a step.
        steps.pop()
    step_s = fmean([step for step, _ in steps])
    return Averages(
        wait_s=fmean([seen.wait_s for seen in observations]),
        step_s=step_s,
        step_cpu_s=fmean([cpu for _, cpu in steps]),
        cpu_s=fmean([seen.load.cpu_s for seen in observations]),
        blocked_s=fmean([seen.load.blocked_s for seen in observations]),
        queued_s=fmean([seen.load.queued_s for seen in observations]),
        slowest_load_s=max(seen.load.wall_s for seen in observations),
        noise_s=standard_error([step for step, _ in steps]),
        load_noise_s=standard_error([seen.load.cpu_s + seen.load.blocked_s for seen in observations]),
        burst=max(seen.burst for seen in observations),
        remote=fmean([seen.remote for seen in observations]),
    )


def step_after_waiting(observations: list[Observation]) -> float:
    """The mean step after the longest waits, when other ranks are least likely to be later still. Else infinite."""
    pairs = sorted(((one.wait_s, after.step_s or 0.0) for one, after in itertools.pairwise(observations)), reverse=True)
    steps = [step_s for wait_s, step_s in pairs[: math.ceil(len(pairs) / 4)] if wait_s > max(step_s / 4, HANDOVER_S)]
    return fmean(steps) if steps else math.inf


def workers_for_step(seen: Averages) -> int:
    """Enough to load a batch in the time of a step."""
    return math.ceil(HEADROOM * seen.load_s / max(seen.step_s, HANDOVER_S))


def workers_for_cores(seen: Averages, cores: float) -> int:
    """Enough to keep every core busy: one for each core, and more for the time that they spend asleep."""
    return math.ceil((seen.cpu_s + HEADROOM * seen.blocked_s) / seen.fastest_s(cores) - 0.25)


def workers_needed(seen: Averages, limits: Limits, have_workers: bool) -> int:
    saved_s = seen.load_s - HANDOVER_S - 2 * limits.restart_s  # The first worker needs a template too.
    # Keeping a worker takes less gain than starting one, so that the count does not oscillate.
    if saved_s <= (WORTH_FIXING / 2 if have_workers else WORTH_FIXING) * (seen.step_s + seen.load_s):
        return 0
    # n workers take load / n for a batch, and n restarts. The sum is least at the square root.
    worth_starting = round(math.sqrt(seen.load_s / limits.restart_s)) if limits.restart_s else sys.maxsize
    return max(1, min(workers_for_step(seen), workers_for_cores(seen, limits.cores), worth_starting))


def least_prefetch(seen: Averages, limits: Limits, workers: int) -> int:
    in_bulk = limits.small_batches and seen.load_s < QUICK_LOAD_S / 1.5
    return max(BULK_PREFETCH if in_bulk else DEFAULT_PREFETCH, math.ceil(seen.burst / max(workers, 1)))


def within(setting: Setting, limits: Limits) -> Setting:
    workers = max(min(setting.workers, limits.max_workers, limits.max_batches), limits.min_workers)
    if workers == 0:
        return Setting(0, setting.prefetch)
    local = Setting(workers, max(min(setting.prefetch, limits.max_batches // workers), 1))
    room = max(limits.max_batches - local.depth, 0) // max(local.prefetch, REMOTE_PREFETCH)
    return local._replace(remote=min(setting.remote, room))


def standard_error(values: list[float]) -> float:
    mean = fmean(values)
    return math.sqrt(fmean([(value - mean) ** 2 for value in values]) / max(len(values) - 1, 1))
