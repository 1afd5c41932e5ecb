"""Workers that do not fork, and what a fork must not do."""

import gc
import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader.executors.processes import ProcessExecutor
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.process import child, host
from lightning_dataperf.util import memory_files
from tests.loader.spawned import Large, Writing
from tests.resume.support import DrawingAsItGoes
from tests.support import Numbers, column


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kind"), [("spawn", np), ("forkserver", torch)])
def test_50_mb_reach_the_workers_with_no_message_from_the_loop(method, kind, monkeypatch, tmp_path):
    """One pickle serves the check's two processes, and one serves both workers."""
    sent, send, count = [], Channel.send, 50 << 17
    monkeypatch.setattr(Channel, "send", lambda self, message: send(self, message) or sent.append(message))
    stock = DataLoader(Large(kind.arange(count)), 4, num_workers=2, multiprocessing_context=method)
    with TunedLoader(stock, 2, 2) as loader:
        assert column(loader) == [count - 1 - index for index in range(12)]
    assert len(sent) >= 3 and max(len(pickle.dumps(message)) for message in sent) < 2000
    assert len((tmp_path / "pickled.txt").read_text()) == 2


@pytest.mark.slow
def test_spawned_workers_start_a_few_at_a_time_from_the_pickle_of_iter(monkeypatch):
    def adjust(executor, inner=ProcessExecutor._adjust_workers):
        inner(executor)
        starting.append(len(executor._workers) - executor.ready_workers)

    starting, dataset = [], Large([1] * 12)
    monkeypatch.setattr(host.Host, "cores", lambda self: 1)
    monkeypatch.setattr(ProcessExecutor, "_adjust_workers", adjust)
    with TunedLoader(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"), 2, 2) as loader:
        batches = iter(loader)
        dataset.values = [2] * 12
        assert column(batches) == [1] * 12
    assert max(starting) == 1 and len(Path("pickled.txt").read_text()) == 2


@pytest.mark.slow
def test_the_checks_spawned_processes_do_not_write_to_the_users_tensors(start_method):
    start_method("spawn")
    with TunedLoader(DataLoader(dataset := Writing(), 4), min_workers=1) as loader:
        assert column(loader) == list(range(1, 9)) and not dataset.loads.is_shared()


@pytest.fixture
def start_method():
    before = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(before, force=True)


def test_a_user_who_chose_spawn_gets_no_fork_for_a_sampler(start_method, monkeypatch, said):
    start_method("spawn")
    monkeypatch.delattr(os, "fork")
    with TunedLoader(DataLoader(Numbers(12), batch_sampler=DrawingAsItGoes()), min_workers=1) as loader:
        assert sorted(column(loader)) == list(range(12))
    assert len(said("only a fork could foresee")) == 1


@pytest.mark.parametrize(
    ("default", "chosen", "own", "allowed"),
    [
        ("fork", None, None, True),
        ("fork", "forkserver", None, False),
        ("fork", "spawn", "fork", True),
        ("fork", None, "spawn", False),
        ("forkserver", None, None, True),
        ("forkserver", None, "forkserver", False),
        ("forkserver", "spawn", None, False),
    ],
)
def test_only_a_choice_of_the_users_rules_out_a_fork(start_method, monkeypatch, default, chosen, own, allowed):
    start_method(chosen)
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: [default])
    assert child.may_fork(own and multiprocessing.get_context(own)) == allowed


class Collector(Numbers):
    def sample(self, index):
        return gc.isenabled()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield gc.isenabled()


_in_child = []
os.register_at_fork(after_in_child=lambda: [action() for action in _in_child])


@pytest.mark.parametrize(
    "settings",
    [{"dataset": Collector(12)}, {"dataset": Collector(12), "batch_sampler": DrawingAsItGoes()}, {"dataset": Stream()}],
    ids=["elastic", "forecast", "fixed"],
)
def test_no_collection_can_free_a_cuda_event_before_a_child_is_set_up(cuda, settings):
    def collect_as_an_allocation_would():
        return gc.isenabled() and gc.collect()

    loader = TunedLoader(DataLoader(**settings, num_workers=1, multiprocessing_context="fork"), 2, 2)
    garbage = [cuda.mark()]
    garbage.append(garbage)
    held = [garbage]
    del garbage
    _in_child[:] = [held.clear, collect_as_an_allocation_would]
    try:
        with loader:
            assert all(column(loader)) and gc.isenabled()
    finally:
        _in_child.clear()


@pytest.mark.skipif(sys.platform != "linux", reason="Linux alone has such files")
def test_batches_stay_in_memory_on_a_python_that_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(memory_files.create("test"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:test")
        assert not os.get_inheritable(file.fileno())
