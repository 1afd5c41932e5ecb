"""A scripted Ray cluster, and ranks that each have the real policy and meet in an all-reduce at every step.

No process starts and no time passes.
"""

import collections
import dataclasses
import random

from lightning_dataperf.loader.remote.pool import MAX_PENDING
from lightning_dataperf.loader.tuning.model import Limits, Observation, Setting
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.shared_step import SharedStep
from lightning_dataperf.measure.load_cost import LoadCost
from tests.loader.big_node import Store

CONNECT_S, START_S, NODE_RETURNS_S = 3.0, 8.0, 60.0


@dataclasses.dataclass
class Job:
    load_s: float = 2.4
    step_s: float = 0.1
    noise: float = 0.1
    """The sigma of a log-normal factor on each batch's cost."""
    ranks: int = 16
    cores: int = 8
    """Of each rank."""
    nodes: int = 64
    cpus: int = 8
    """Of each node."""
    taken_cpus: int = 0
    """Of each node, by other jobs."""
    preempt_every_s: float = 1e9
    receive_s: float = 0.005
    network_s: float = 0.0
    """The least time between two remote batches of one rank."""
    local_slowdown: float = 1.0
    """Of the local workers, while any remote one runs."""


@dataclasses.dataclass(eq=False)
class Worker:
    node: int | None
    ready_at: float
    free_at: float = 0.0


class Rank:
    def __init__(self, cluster, number):
        self.cluster, self.job, self.random = cluster, cluster.job, random.Random(f"{cluster.seed} {number}")
        self.local, self.remote, self.ahead = [], [], collections.deque()
        self.connected_at, self.network_free_at, self.delivered_at, self.changes = None, 0.0, None, []
        self.policy = Policy(Setting(2), self.limits)
        if self.job.ranks > 1:
            self.policy.share_step = SharedStep(cluster.store, lambda: cluster.now)

    def limits(self):
        job, connected = self.job, self.connected_at is not None and self.cluster.now >= self.connected_at
        share = len(self.cluster.free) * job.cpus // job.ranks if connected else 0
        cpus = share if self.cluster.answers else None
        remote = {"remote_cpus": cpus, "remote_is_full": not any(self.cluster.free.values())}
        return Limits(job.cores, 1, 4 * job.cores, **remote, receive_s=job.receive_s, ranks=job.ranks)

    def loading(self):
        return [worker for worker in self.remote if worker.ready_at <= self.cluster.now]

    def adjust(self):
        cluster, setting = self.cluster, self.policy.setting
        self.local = (self.local + [Worker(None, 0.0) for _ in range(setting.workers - len(self.local))])[
            : setting.workers
        ]
        if setting.remote and self.connected_at is None:
            self.connected_at = cluster.now + CONNECT_S
        while len(self.remote) > setting.remote:
            cluster.free[self.remote.pop().node] += 1
        wanted = min(setting.remote - len(self.remote), MAX_PENDING)
        while cluster.pending.count(self) > wanted:
            cluster.pending.remove(self)
        if wanted and cluster.now >= self.connected_at:
            cluster.pending += [self] * (wanted - cluster.pending.count(self))

    def load(self):
        job, remote = self.job, self.loading()
        worker = min([*self.local, *remote], key=lambda each: each.free_at)
        cpu_s = job.load_s * self.random.lognormvariate(-(job.noise**2) / 2, job.noise)
        crowding = max(len(self.local) / job.cores, 1) * (job.local_slowdown if remote else 1)
        cost = LoadCost(cpu_s, 0.0, cpu_s * (crowding - 1) if worker.node is None else 0.0)
        worker.free_at = max(worker.free_at, self.cluster.now) + cost.wall_s
        if worker.node is not None and job.network_s:
            worker.free_at = self.network_free_at = max(worker.free_at, self.network_free_at + job.network_s)
        return worker, worker.free_at, cost

    def lose(self, node):
        self.remote = [worker for worker in self.remote if worker.node != node]
        lost = [worker.node == node and done_at > self.cluster.now for worker, done_at, _ in self.ahead]
        self.ahead = collections.deque(
            self.load() if gone else each for each, gone in zip(self.ahead, lost, strict=True)
        )

    def fetch(self):
        """When its batch arrives. A worker holds two at most, so the rest wait for whichever is free first."""
        now, workers = self.cluster.now, len(self.local) + len(self.loading())
        self.adjust()
        while len(self.ahead) <= min(self.policy.setting.depth, 3 * workers):
            self.ahead.append(self.load())
        _, done_at, cost = self.ahead.popleft()
        step_s = self.delivered_at and now - self.delivered_at
        self.delivered_at = max(now, done_at)
        seen = Observation(self.delivered_at - now, cost, step_s, 0.004, remote=len(self.loading()))
        if change := self.policy.observe(seen):
            self.changes.append((now, change))
        return self.delivered_at


class Cluster:
    def __init__(self, job, seed=0):
        self.job, self.seed, self.random, self.store = job, seed, random.Random(seed), Store(str)
        self.now, self.periods, self.answers = 0.0, [], True
        self.free = dict.fromkeys(range(job.nodes), job.cpus - job.taken_cpus)
        self.pending, self.returning, self.preempt_at = [], collections.deque(), job.preempt_every_s
        self.ranks = [Rank(self, number) for number in range(job.ranks)]

    def run(self, seconds):
        """Yields the time after each step."""
        end = self.now + seconds
        while self.now < end:
            self.schedule()
            self.periods.append(max(rank.fetch() for rank in self.ranks) + self.job.step_s - self.now)
            self.now += self.periods[-1]
            yield self.now

    def wait(self, seconds):
        """The mean period over that time."""
        steps = len(list(self.run(seconds)))
        return sum(self.periods[-steps:]) / steps

    def schedule(self):
        if self.now >= self.preempt_at:
            del self.free[node := self.random.choice(list(self.free))]
            for rank in self.ranks:
                rank.lose(node)
            self.returning.append((self.now + NODE_RETURNS_S, node))
            self.preempt_at += self.job.preempt_every_s
        while self.returning and self.returning[0][0] <= self.now:
            self.free[self.returning.popleft()[1]] = self.job.cpus - self.job.taken_cpus
        while self.pending and any(self.free.values()):
            self.free[node := max(self.free, key=self.free.get)] -= 1
            self.pending.pop(0).remote.append(Worker(node, self.now + START_S))
