"""The policy against a simulated machine: no processes, and no real time."""

import dataclasses
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.loader.tuning.budget import Budget
from lightning_dataperf.loader.tuning.model import Limits, Observation, Setting
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.process import host


@dataclasses.dataclass
class Machine:
    cpu_s: float = 0.0
    blocked_s: float = 0.0
    step_s: float = 0.005
    cores: float = 2
    storage_lanes: int = 1000
    harm_s: float = 0.0
    """What each worker adds to the step."""
    jitter: float = 0.0

    def observe(self, workers, noise):
        step_s = (self.step_s + workers * self.harm_s) * (1 + noise.uniform(-self.jitter, self.jitter))
        if workers == 0:
            return Observation(self.cpu_s + self.blocked_s, LoadCost(self.cpu_s, self.blocked_s), step_s)
        blocked_s = self.blocked_s * max(1, workers / self.storage_lanes)
        pace_s = max((self.cpu_s + blocked_s) / workers, self.cpu_s / self.cores)
        queued_s = pace_s * workers - self.cpu_s - blocked_s if pace_s > step_s else 0.0
        return Observation(max(pace_s - step_s, 0.0001), LoadCost(self.cpu_s, blocked_s, max(queued_s, 0)), step_s)

    def period_s(self, workers):
        seen = dataclasses.replace(self, jitter=0).observe(workers, random.Random())
        return seen.wait_s + seen.step_s


def start(machine, workers=0, low=0, high=64):
    return Policy(Setting(workers), lambda: Limits(machine.cores, low, high))


def drive(policy, machine, seconds=25.0):
    changes, noise = [], random.Random(0)
    while seconds > 0:
        seen = machine.observe(policy.setting.workers, noise)
        seconds -= seen.wait_s + seen.step_s
        changes += filter(None, [policy.observe(seen)])
    return changes


def counts(changes):
    return [change.setting.workers for change in changes]


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (Machine(cpu_s=0.001, blocked_s=0.04), [10]),
        (Machine(cpu_s=0.4), [2]),
        (Machine(cpu_s=0.4, cores=48), [48]),
        (Machine(cpu_s=3.6, step_s=0.25, cores=32), [18]),
        (Machine(cpu_s=0.0002), []),
        (Machine(cpu_s=0.01, step_s=1.0), []),
    ],
)
def test_the_count_is_predicted_in_one_move(machine, expected):
    assert counts(drive(start(machine), machine, 200)) == expected


@pytest.mark.parametrize(
    ("machine", "expected"), [(Machine(cpu_s=0.1), 2), (Machine(blocked_s=0.01), 3), (Machine(cpu_s=0.0001), 0)]
)
def test_workers_that_are_not_needed_are_given_back(machine, expected):
    assert counts(drive(start(machine, 16), machine)) == [expected]


def test_a_loss_is_reverted_and_tried_ever_more_rarely():
    machine = Machine(cpu_s=0.004, harm_s=0.01)
    policy = start(machine)
    changes = drive(policy, machine, 1000)
    assert counts(changes) == [1, 0] * 6
    assert changes[1].reason == "reverted: 15.1 ms a step against 9 ms before"


def test_drift_is_followed_both_ways():
    machine = Machine(blocked_s=0.01)
    policy = start(machine)
    seen = []
    for machine.blocked_s in (0.01, 0.08, 0.01, 0.0001):
        drive(policy, machine)
        seen.append(policy.setting.workers)
    assert seen == [3, 20, 3, 0]


def test_saturated_storage_gets_no_more_workers_than_it_can_serve():
    machine = Machine(blocked_s=0.1, storage_lanes=4)
    policy = start(machine)
    drive(policy, machine)
    assert 4 <= policy.setting.workers <= 6


def test_a_rank_that_then_waits_for_the_others_keeps_the_workers_that_it_needs():
    policy = start(Machine())
    while policy.setting.workers == 0:
        policy.observe(Observation(0.04, LoadCost(0, 0.04), 0.01))
    changes = [policy.observe(Observation(0.0, LoadCost(0, 0.04), 0.05)) for _ in range(200)]
    assert counts(filter(None, changes)) == [1]


def test_rare_slow_batches_deepen_the_prefetch_and_even_ones_undo_that():
    policy = Policy(Setting(4), lambda: Limits(8, 0, 4))
    for position in range(3000):
        load_s = 0.15 if position % 20 == 0 else 0.02
        wait_s = max(load_s - 4 * policy.setting.prefetch * 0.01, 0.0)
        policy.observe(Observation(wait_s, LoadCost(0, load_s), 0.01))
    assert policy.setting.workers == 4 and policy.setting.prefetch >= 4
    for _ in range(3000):
        policy.observe(Observation(0.0, LoadCost(0, 0.03), 0.01))
    assert policy.setting == Setting(4, 2)


def test_workers_go_when_starting_them_for_each_epoch_costs_more_than_they_save():
    policy = start(Machine(), 1)
    for _ in range(200):
        workers = policy.setting.workers
        policy.observe(Observation(0.1 if workers else 0.001, LoadCost(0.001), None, pass_length=10))
        for _ in range(9):
            policy.observe(Observation(0.0 if workers else 0.001, LoadCost(0.001), 0.005))
    assert policy.setting.workers == 0


def test_workers_that_must_restart_for_each_epoch_are_fewer():
    policy = Policy(Setting(0), lambda: Limits(2, 0, 64, restart_s=0.03 / 40))
    assert counts(drive(policy, Machine(blocked_s=0.012, step_s=0.0003))) == [4]


@given(
    st.builds(
        Machine,
        cpu_s=st.sampled_from([0, 0.0003, 0.002, 0.03, 0.3]),
        blocked_s=st.sampled_from([0, 0.002, 0.03, 0.3]),
        step_s=st.sampled_from([0.004, 0.02, 0.2]),
        cores=st.sampled_from([1, 2, 6, 32]),
        storage_lanes=st.sampled_from([2, 8, 1000]),
        jitter=st.sampled_from([0, 0.2]),
    ),
    st.integers(0, 16),
    st.integers(0, 3),
    st.integers(3, 40),
)
def test_it_ends_near_the_best_count_within_its_limits_and_then_rests(machine, workers, low, high):
    policy = start(machine, workers, low, high)
    policy.enforce()
    changes = drive(policy, machine, 120)
    assert all(low <= count <= high for count in counts(changes))
    assert machine.period_s(policy.settled.workers) <= 1.15 * min(map(machine.period_s, range(low, high + 1)))
    assert len(changes) <= 16


@pytest.fixture
def budget(monkeypatch):
    def make(free_bytes, worker_bytes=0, main_bytes=0):
        monkeypatch.setattr(host.Host, "free_memory_bytes", lambda self: free_bytes)
        monkeypatch.setattr(host, "private_memory_bytes", lambda pid: worker_bytes)
        monkeypatch.setattr(host, "resident_bytes", lambda: main_bytes)
        return Budget(host.Host(1))

    return make


def test_workers_stop_being_added_before_memory_runs_out(budget):
    limits = budget(4 << 30, worker_bytes=1 << 30).limits(0, None, [1, 2], 0, 0)
    assert (limits.max_workers, limits.bound_by) == (4, "free memory")


def test_a_long_python_list_is_counted_before_any_worker_has_copied_it(budget):
    assert budget(4 << 30).limits(0, None, [], 0, dataset_members=10_000_000).max_workers == 2


def test_workers_are_given_back_when_memory_is_overdrawn(budget):
    assert budget(-(1 << 30), worker_bytes=1 << 30).limits(0, None, [1, 2, 3], 0, 0).max_workers < 3


def test_large_batches_limit_how_many_are_in_flight(budget):
    limits = budget(8 << 30).limits(0, None, [], 256 << 20, 0)
    policy = Policy(Setting(4, 4), lambda: limits)
    assert limits.max_batches == 6
    assert policy.enforce().setting == Setting(4, 1)
