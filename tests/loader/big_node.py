"""A scripted node of 128 cores and 8 ranks, each with the real policy, budget and device timing.

The ranks' devices run behind their hosts, and meet in an all-reduce at each step. No process starts and no time passes.
"""

import collections
import dataclasses
import math
import random
from collections.abc import Callable

import psutil

from lightning_dataperf.loader.tuning.budget import Budget
from lightning_dataperf.loader.tuning.device_times import DeviceTimes
from lightning_dataperf.loader.tuning.model import Observation, Setting
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.shared_step import SharedStep
from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.process import affinity, host
from tests import support
from tests.simulated_cuda import SimulatedCuda, all_reduce

CORES, RANKS, GIB = 128, 8, 1 << 30
MAIN_BYTES, BATCH_BYTES = 3 * GIB, 40 << 20
LAUNCH_S, START_S = 0.004, 0.05


@dataclasses.dataclass
class Load:
    cpu_s: float
    blocked_s: float
    step_s: float
    noise: float = 0.0
    """The sigma of a log-normal factor on each batch's cost. The step gets a third of it."""
    drift: Callable[[int], float] = lambda step: 1.0
    worker_bytes: int = 300 << 20

    def workers_needed(self, step):
        """For one rank: to keep its device busy, or else its cores."""
        cpu_s, load_s = self.cpu_s * self.drift(step), (self.cpu_s + self.blocked_s) * self.drift(step)
        return load_s / max(self.step_s, cpu_s * RANKS / CORES)


class Store(collections.defaultdict):
    """In place of a `RankStore`."""

    def append(self, name, text):
        self[name] += text

    def read(self, names):
        return {name: self[name] for name in names if name in self}


class Rank:
    def __init__(self, node, number, workers):
        self.node, self.random = node, random.Random(f"{node.seed} {number}")
        self.clock = support.Clock()
        self.device = SimulatedCuda(self.clock, None)
        self.times, self.budget = DeviceTimes(self.device), Budget(host.Host(RANKS, node.root), workers)
        self.free_at, self.ahead = [], collections.deque()
        self.policy = Policy(Setting(workers), self.limits)
        self.policy.share_step = SharedStep(node.store, lambda: self.clock.now)

    def limits(self):
        return self.budget.limits(0, None, list(range(len(self.free_at))), BATCH_BYTES, 0)

    def factor(self, sigma):
        return self.random.lognormvariate(-(sigma**2) / 2, sigma)

    def cost(self, step):
        load = self.node.load
        factor = load.drift(step) * self.factor(load.noise)
        return LoadCost(load.cpu_s * factor, load.blocked_s * factor, load.cpu_s * factor * (self.node.crowding() - 1))

    def dispatch(self, step):
        workers, prefetch, _ = self.policy.setting
        del self.free_at[workers:]
        self.free_at += [self.clock.now + START_S * (1 + number) for number in range(workers - len(self.free_at))]
        while len(self.ahead) < workers * prefetch:
            worker, cost = self.free_at.index(min(self.free_at)), self.cost(step + len(self.ahead))
            self.free_at[worker] = max(self.free_at[worker], self.clock.now) + cost.wall_s
            self.ahead.append((self.free_at[worker], cost))

    def take_step(self, step):
        asked = self.clock.now
        self.times.begin_fetch()
        self.dispatch(step)
        ready, cost = self.ahead.popleft() if self.ahead else (asked + (own := self.cost(step)).wall_s, own)
        self.clock.now = max(asked, ready)
        self.dispatch(step + 1)
        seen = Observation(self.clock.now - asked, cost, LAUNCH_S if step else None, LAUNCH_S)
        self.policy.observe(self.times.end_fetch(seen, self.policy.setting))
        self.device.launch(self.node.load.step_s * self.factor(self.node.load.noise / 3))
        self.clock.now += LAUNCH_S


class Node:
    def __init__(self, monkeypatch, root, load, workers=0, memory_bytes=1024 * GIB, seed=0):
        self.root, self.load, self.memory_bytes, self.seed, self.ranks = root, load, memory_bytes, seed, []
        self.store, real = Store(str), psutil.virtual_memory()
        monkeypatch.setattr(affinity, "own", lambda: frozenset(range(CORES)))
        monkeypatch.setattr(host, "machine_cores", lambda: CORES)
        monkeypatch.setattr(host, "resident_bytes", lambda: MAIN_BYTES)
        monkeypatch.setattr(host, "private_memory_bytes", lambda pid: load.worker_bytes)
        monkeypatch.setattr(host.Host, "free_descriptors", lambda self: 60_000)
        monkeypatch.setattr(
            psutil, "virtual_memory", lambda: real._replace(total=memory_bytes, available=memory_bytes - self.used())
        )
        self.ranks = [Rank(self, number, workers) for number in range(RANKS)]

    def used(self):
        workers, batches = (sum(len(getattr(rank, name)) for rank in self.ranks) for name in ("free_at", "ahead"))
        return RANKS * MAIN_BYTES + workers * self.load.worker_bytes + batches * BATCH_BYTES

    def busy_cores(self):
        """If all workers loaded at once."""
        return sum(len(rank.free_at) for rank in self.ranks) * self.load.cpu_s / (self.load.cpu_s + self.load.blocked_s)

    def crowding(self):
        return max(self.busy_cores() / CORES, 1)

    def run(self, steps):
        """Yields each step's number, and every rank's worker count after it."""
        for step in range(steps):
            for rank in self.ranks:
                rank.take_step(step)
            all_reduce([rank.device for rank in self.ranks])
            assert self.used() <= self.memory_bytes, step
            yield step, [rank.policy.setting.workers for rank in self.ranks]

    def idle_share(self, last_steps):
        kernels = self.ranks[0].device.kernels[-last_steps:]
        return 1 - math.fsum(end - began for began, end in kernels) / (kernels[-1][1] - kernels[0][0])
