"""Workers that die, hang, raise, or start in other ways; and what they do to themselves."""

import multiprocessing
import os
import platform
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Sampler, get_worker_info

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader.sources import no_workers, prefetch
from lightning_dataperf.loader.tuning import steps
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.process import child, host
from lightning_dataperf.util.log import FallbackWarning
from tests import support
from tests.support import Located, Numbers, children, column, retune


def test_the_count_changes_within_an_epoch_from_zero_and_to_zero(monkeypatch):
    retune(monkeypatch, schedule=[(4, 2), (1, 2), (0, 2), (0, 2)], every=40)
    with TunedLoader(DataLoader(Located(160, 0.01))) as loader:
        batches = list(loader)
        assert not children()
    pids = column(batches, 1)
    assert column(batches, 0) == list(range(160))
    assert set(pids[:40]) == set(pids[135:]) == {os.getpid()}
    assert len(set(pids[45:80]) - {os.getpid()}) == 4
    assert len(set(pids[100:120])) == 1 and pids[110] != os.getpid()


@pytest.mark.forks
def test_a_slow_worker_start_does_not_hold_up_the_batches(monkeypatch):
    def wait_for_the_end(worker_id):
        time.sleep(600)

    retune(monkeypatch, schedule=[(2, 2)], waits=False)
    with TunedLoader(DataLoader(Numbers(), 2, worker_init_fn=wait_for_the_end)) as loader:
        assert column(loader) == list(range(48))


def test_a_killed_workers_batches_are_loaded_again(said):
    seen = []
    with TunedLoader(DataLoader(Located(120, 0.002), 4), 2, 2) as loader:
        for position, (indices, pids) in enumerate(loader):
            seen += indices.tolist()
            if position in (5, 15):
                os.kill(pids[0].item(), signal.SIGKILL)
    assert seen == list(range(120))
    assert len(said("died (signal 9")) == 2


@pytest.mark.forks
def test_a_sample_that_kills_every_worker_is_a_clear_error():
    class Deadly(Numbers):
        def sample(self, index):
            if index == 21:
                os._exit(3)
            return index

    with pytest.raises(RuntimeError, match=r"3 workers in a row died \(exit code 3\).*batch 5.*\[20, 21, 22, 23\]"):
        list(TunedLoader(DataLoader(Deadly(), 4), 2, 2))


@pytest.mark.forks
def test_a_worker_that_hangs_on_an_inherited_lock_is_abandoned(monkeypatch, said):
    lock = threading.Lock()

    class Locking(Numbers):
        def sample(self, index):
            if get_worker_info():
                lock.acquire()
            return index

    monkeypatch.setattr(child, "HANG_S", 0.3)
    with lock, TunedLoader(DataLoader(Locking(), 4), min_workers=2) as loader:
        assert column(loader) == column(loader) == list(range(48))
        assert loader.decisions[-1].workers == 0
    assert len(said("hung")) == 1


@pytest.mark.slow
def test_a_slow_batch_is_not_taken_for_a_hang(monkeypatch, said):
    monkeypatch.setattr(no_workers, "PATIENCE_S", 0.3)
    monkeypatch.setattr(child, "HANG_S", 0.3)
    with TunedLoader(DataLoader(Located(3, 0.4)), 1, 1) as loader:
        batches = list(loader)
    assert column(batches, 0) == list(range(3))
    assert batches[-1][1].item() != os.getpid()
    assert not said("hung")


def test_the_users_timeout_holds():
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(TunedLoader(DataLoader(Numbers(1, 1.0), num_workers=1, timeout=0.2)))


class BadSample(Exception):
    def __init__(self, index, path):
        super().__init__(f"sample {index} in {path}")
        self.index = index


class Raising(Numbers):
    def sample(self, index):
        if index == 21:
            raise BadSample(index, "here")
        return index


@pytest.mark.parametrize(("users_workers", "min_workers"), [(0, 0), (0, 2), (2, 2)])
def test_the_users_exception_arrives_unchanged_in_its_turn(users_workers, min_workers):
    with TunedLoader(DataLoader(Raising(), 4, num_workers=users_workers), min_workers) as loader:
        batches = iter(loader)
        assert column(next(batches) for _ in range(5)) == list(range(20))
        with pytest.raises(BadSample) as caught:
            next(batches)
        assert (str(caught.value), caught.value.index) == ("sample 21 in here", 21)
        assert "in sample" in str(caught.getrepr(style="native"))
        assert column(batches) == list(range(24, 48))


def test_the_samplers_exception_arrives_in_its_turn():
    class Failing(Sampler):
        def __iter__(self):
            yield from range(10)
            raise KeyError("no more")

    seen = []
    with TunedLoader(DataLoader(Numbers(), sampler=Failing()), 2) as loader, pytest.raises(KeyError, match="no more"):
        seen.extend(batch.item() for batch in loader)
    assert seen == list(range(10))


@pytest.mark.forks
def test_an_exception_in_worker_init_fn_is_the_users_only_if_they_had_workers(said):
    def failing(worker_id):
        raise LookupError("no such shard")

    with pytest.raises(LookupError, match="no such shard"):
        list(TunedLoader(DataLoader(Numbers(), 4, num_workers=1, worker_init_fn=failing)))
    with TunedLoader(DataLoader(Numbers(), 4, worker_init_fn=failing), min_workers=2) as loader:
        assert column(loader) == list(range(48))
    assert len(said("main process placement: not tuned, because `worker_init_fn` failed")) == 1


@pytest.mark.forks
def test_a_dataset_that_works_only_in_the_main_process_stays_there(said):
    class MainOnly(Numbers):
        def sample(self, index):
            if get_worker_info():
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
            return index

    with TunedLoader(DataLoader(MainOnly(), 4), min_workers=2) as loader:
        assert column(loader) == list(range(48))
    assert len(said("Cannot re-initialize CUDA")) == 1


@pytest.mark.parametrize("users_workers", [0, 2])
def test_our_own_failure_falls_back_to_stock_loading_with_one_warning(monkeypatch, users_workers):
    def epochs(loader):
        torch.manual_seed(0)
        return [column(loader) for _ in range(3)]

    def failing(self, *arguments):
        if self._indices.batch_index == 5:
            raise ZeroDivisionError("our bug")
        return take(self, *arguments)

    take = prefetch.Prefetcher.take
    monkeypatch.setattr(prefetch.Prefetcher, "take", failing)
    stock = DataLoader(Numbers(), 4, shuffle=True, num_workers=users_workers)
    with pytest.warns(FallbackWarning, match="our bug") as warned, TunedLoader(stock, min_workers=2) as loader:
        assert epochs(loader) == epochs(stock)
    assert len(warned) == 1


@pytest.mark.forks
def test_ctrl_c_inside_a_fetch_stops_the_workers_and_leaves_the_loader_usable():
    class Interrupting(Numbers):
        def sample(self, index):
            if index == 21 and not os.path.exists("sent"):
                Path("sent").touch()
                while not is_fetching():
                    time.sleep(0.01)
                os.kill(main, signal.SIGINT)
                time.sleep(600)
            return index

    def is_fetching():
        return os.path.exists("fetching") and psutil.Process(main).status() == psutil.STATUS_SLEEPING

    main = os.getpid()
    with TunedLoader(DataLoader(Interrupting(), 4, num_workers=2), 2, 2) as loader:
        batches = iter(loader)
        assert column(next(batches) for _ in range(5)) == list(range(20))
        Path("fetching").touch()
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        assert not children()
        assert column(loader) == list(range(48))


def test_dropping_the_loader_stops_its_persistent_workers():
    loader = TunedLoader(DataLoader(Numbers(), 4, num_workers=1, persistent_workers=True))
    next(iter(loader))
    assert children()
    del loader
    assert not children()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.slow
def test_nothing_outlives_a_killed_parent(method):
    command = support.script_command("hangs.py", method)
    with subprocess.Popen(command, env=support.script_environment(), stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"stuck\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        mapped = {each.path for member in (psutil.Process(parent.pid), *family) for each in member.memory_maps()}
        parent.kill()
    assert len(family) >= 3  # Two workers, and the sampler's forecast or the fork server.
    assert not support.survivors(family)
    assert not [path for path in mapped if path.startswith("/dev/shm/") and os.path.exists(path)]


@pytest.fixture
def spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


class LargeDraws(Numbers):
    def sample(self, index):
        return torch.rand(100_000), os.getpid()


@pytest.mark.slow
def test_spawned_workers_give_the_same_draws(spawn):
    with (
        TunedLoader(DataLoader(LargeDraws(), 4), 0, 0, seed=1) as here,
        TunedLoader(DataLoader(LargeDraws(), 4), 1, 1, seed=1) as there,
    ):
        batches = list(there)
        assert all(torch.equal(ours[0], expected[0]) for ours, expected in zip(batches, here, strict=True))
    assert support.from_workers(batches)


def test_a_dataset_that_does_not_pickle_stays_in_the_main_process_under_spawn(spawn, said):
    dataset = Numbers()
    dataset.transform = lambda sample: sample
    with TunedLoader(DataLoader(dataset, 4), min_workers=2) as loader:
        assert column(loader) == column(loader) == list(range(48))
    assert len(said("`spawn` workers need a dataset that pickles")) == 1


SCALE = 1


class Scaled(Numbers):
    def sample(self, index):
        return index * SCALE


@pytest.mark.slow
def test_a_global_that_a_spawned_worker_would_not_see_keeps_loading_in_the_main_process(spawn, said, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2)
    with TunedLoader(DataLoader(Scaled(), 4), 1, 1) as loader:
        assert column(loader) == list(range(0, 96, 2))
    assert said("`SCALE` has another value")


@pytest.mark.slow
def test_a_script_with_no_main_guard_is_not_run_again_under_spawn():
    done = support.run(support.script_command("unguarded.py"))
    assert done.stdout == "started\n66\n"
    assert "would run the script again" in done.stderr


@pytest.mark.forks
def test_workers_use_one_thread_in_every_pool():
    import cv2
    import threadpoolctl

    def pools(samples):
        np.ones((300, 300)) @ np.ones((300, 300))
        sizes = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        return [torch.get_num_threads(), max(cv2.getNumThreads(), 1), *sizes], psutil.Process().num_threads()

    cv2.GaussianBlur(np.zeros((2000, 2000), np.uint8), (9, 9), 0)  # So that its pool exists at the fork.
    with TunedLoader(DataLoader(Numbers(4), 4, collate_fn=pools, num_workers=1), 1, 1) as loader:
        [(sizes, threads)] = loader
    assert len(sizes) > 2 and set(sizes) == {1}
    assert threads == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt is glibc's")
@pytest.mark.slow
def test_workers_keep_large_allocations_between_samples():
    ours, stock = map(int, support.run(support.script_command("page_faults.py")).stdout.split())
    assert 10 * ours < stock


def test_few_descriptors_mean_fewer_workers():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 60, hard))
    try:
        with TunedLoader(DataLoader(Numbers(200), 2, num_workers=40), max_workers=40) as loader:
            assert column(loader) == list(range(200))
            assert loader.decisions[0].workers <= 9
            assert "open files" in loader.decisions[0].reason
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_being_confined_to_one_core_is_reported(monkeypatch, said):
    monkeypatch.setattr(host, "allowed_cores", lambda: 1)
    monkeypatch.setattr(host, "machine_cores", lambda: 64)
    with TunedLoader(DataLoader(Numbers(), 4)) as loader:
        list(loader)
    assert len(said("1 of 64 cores")) == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_processes_end_with_the_pass_and_run_at_normal_priority(workers):
    with TunedLoader(DataLoader(Numbers(), 4, num_workers=workers), 2, 2) as loader:
        batches = iter(loader)
        assert column(next(batches) for _ in range(3)) == list(range(12))
        assert {each.nice() for each in children()} == {os.nice(0)}
        del batches
        assert not children()
        assert column(loader) == list(range(48)) and not children()


def test_a_loader_with_workers_is_tuned_down_to_one(monkeypatch):
    retune(monkeypatch, schedule=[(0, 2)])
    with TunedLoader(DataLoader(Located(), 2, num_workers=2)) as loader:
        assert os.getpid() not in column(loader, 1)
    assert [decision.workers for decision in loader.decisions] == [1]


@pytest.mark.forks
def test_system_exit_in_the_dataset_keeps_its_code():
    class Exiting(Numbers):
        def sample(self, index):
            return sys.exit(3) if index == 30 else index

    with pytest.raises(SystemExit, match="3"), TunedLoader(DataLoader(Exiting(), 4), min_workers=2) as loader:
        list(loader)


def test_a_loop_that_takes_a_whole_steps_batches_at_once_is_timed_by_that_step(monkeypatch):
    class Watching(Policy):
        def observe(self, observation):
            seen.append(observation)

    seen, clock, optimiser = [], support.Clock(), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    clock.process_time = float
    monkeypatch.setattr(steps, "time", clock)
    support.use_policy(Watching, monkeypatch.setattr)
    with TunedLoader(DataLoader(Numbers())) as loader:
        for position, _ in enumerate(loader, 1):
            if position % 8 == 0:
                clock.sleep(8)
                optimiser.step()
    assert {(each.step_s, each.burst) for each in seen[9:]} == {(1, 8)} and len(seen) == 41


@pytest.mark.slow
def test_a_pass_that_is_open_as_the_interpreter_ends_says_nothing():
    code = """
import logging, os
from torch.utils.data import DataLoader
from lightning_dataperf import TunedLoader
logging.getLogger("lightning_dataperf").setLevel(logging.ERROR)
class Own:
    def __iter__(self):
        return iter(range(99))
batches = iter(TunedLoader(DataLoader(range(99), 2, sampler=Own()), min_workers=1))
print(len([next(batches) for _ in range(9)]))
os.register_at_fork(after_in_child=lambda: None)  # Keeps these globals until the modules have lost theirs.
"""
    done = support.run([sys.executable, "-c", code])
    assert (done.stdout, done.stderr) == ("9\n", "")
