"""The real policy on a scripted node of 128 cores and 8 asynchronous devices."""

import dataclasses

import pytest
from torch.utils.data import DataLoader

from lightning_dataperf import WorkerTuner
from lightning_dataperf.loader.tuning.policy import Policy
from tests import support
from tests.loader.big_node import CORES, GIB, Load, Node

DECODE, STORAGE = Load(0.6, 0.0, 0.06), Load(0.05, 1.15, 0.05)
LOADS = {
    "decode": DECODE,
    "light decode": Load(0.4, 0.0, 0.1),
    "more decode than cores": Load(3.6, 0.0, 0.05),
    "storage": STORAGE,
    "decode and storage": Load(0.3, 0.3, 0.08),
    "noisy decode": dataclasses.replace(DECODE, noise=0.3),
    "noisy storage": dataclasses.replace(STORAGE, noise=0.3),
    "drifting up": Load(0.02, 0.28, 0.05, drift=lambda step: 3 ** (step / 1000)),
    "drifting down": Load(0.05, 0.85, 0.05, drift=lambda step: 2 ** (-step / 1000)),
}


@pytest.fixture
def node(monkeypatch, tmp_path):
    return lambda *arguments, **options: Node(monkeypatch, tmp_path, *arguments, **options)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", LOADS)
def test_each_rank_settles_in_50_steps_and_never_starts_twice_what_it_needs(node, name, seed):
    load = LOADS[name]
    machine = node(load, seed=seed)
    for step, counts in machine.run(1000 if "drift" in name else 300):
        needed = load.workers_needed(step)
        assert max(counts) <= 2 * needed and machine.busy_cores() <= CORES, (step, counts)
        assert step < 50 or needed / 1.5 <= min(counts) <= max(counts) <= 1.5 * needed, (step, counts)
    assert machine.idle_share(100) < 0.2 or name == "more decode than cores"
    assert not any(rank.device.syncs for rank in machine.ranks)


@pytest.mark.parametrize("seed", range(3))
def test_very_noisy_storage_takes_longer_and_still_ends_with_busy_devices(node, seed):
    machine = node(dataclasses.replace(STORAGE, noise=0.5), seed=seed)
    assert max(max(counts) for _, counts in machine.run(600)) <= 2 * 24 and machine.idle_share(200) < 0.25


def test_storage_that_suddenly_slows_is_answered_in_50_steps(node):
    load = Load(0.01, 0.19, 0.05, drift=lambda step: 1 if step < 300 else 4)
    counts = dict(node(load).run(400))
    assert all(16 / 1.5 <= count <= 16 * 1.5 for step in range(350, 400) for count in counts[step])


def test_too_many_workers_are_given_back(node):
    *_, (_, counts) = node(Load(0.2, 0.0, 0.1), workers=16).run(100)
    assert counts == [3] * 8


def test_a_load_that_the_devices_hide_gets_no_worker(node):
    assert not any(any(counts) for _, counts in node(Load(0.02, 0.0, 0.1)).run(200))


@pytest.mark.parametrize("memory_gib", [96, 256])
def test_large_workers_stay_within_the_nodes_memory(node, memory_gib):
    """`run` asserts the limit at each step. What the storage calls for would take 900 GiB."""
    machine = node(dataclasses.replace(STORAGE, worker_bytes=4 * GIB), memory_bytes=memory_gib * GIB)
    *_, (_, counts) = machine.run(600)
    assert min(counts) >= 1 and machine.used() > memory_gib * GIB / 2


def test_the_tuner_is_told_the_devices_step_and_wait(cuda, clock, monkeypatch):
    class Listening(Policy):
        def observe(self, seen):
            if seen.step_s is not None:
                observed.append((seen.step_s, seen.wait_s))

    class Slow(support.Numbers):
        def sample(self, index):
            clock.sleep(0.5 if index < 20 else 0.01)
            return index

    observed = []
    support.use_policy(Listening, monkeypatch.setattr)
    support.trainer(WorkerTuner(max_workers=0)).fit(support.Recorder(lambda: cuda.launch(0.1)), DataLoader(Slow(40)))
    assert observed[5] == pytest.approx((0.1, 0.4)) and observed[-1] == pytest.approx((0.1, 0.0))
    assert cuda.syncs == 0
