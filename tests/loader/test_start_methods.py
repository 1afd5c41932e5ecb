"""Workers that do not fork, and what a fork must not do."""

import gc
import multiprocessing
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dataperf import TunedLoader
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.process import child
from lightning_dataperf.util import memory_files
from tests.resume.support import DrawingAsItGoes
from tests.support import Located, Numbers, column


class Large(Located):
    """Writes a line each time that it is pickled for a worker."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def __getstate__(self):
        with open("pickled.txt", "a") as file:
            print("x" * bool(multiprocessing.context.get_spawning_popen()), end="", file=file)
        return vars(self)

    def sample(self, index):
        return int(self.values[-1 - index]), os.getpid()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize(("kind", "pickles"), [(np, 2), (torch, 4)], ids=["an array", "a tensor, which is shared"])
def test_50_mb_reach_the_workers_with_no_message_from_the_loop(method, kind, pickles, monkeypatch, tmp_path):
    """One pickle serves the check's two processes and one the three workers, unless it holds a descriptor."""
    sent, send, count = [], Channel.send, 50 << 17
    monkeypatch.setattr(Channel, "send", lambda self, message: send(self, message) or sent.append(message))
    stock = DataLoader(Large(kind.arange(count)), 4, num_workers=3, multiprocessing_context=method)
    with TunedLoader(stock, 3, 3) as loader:
        batches = list(loader)
    assert column(batches, 0) == [count - 1 - index for index in range(48)] and os.getpid() not in column(batches, 1)
    assert sent and max(len(pickle.dumps(message)) for message in sent) < 2000
    assert len((tmp_path / "pickled.txt").read_text()) == pickles


class Writing(Numbers):
    def __init__(self):
        super().__init__(8)
        self.loads = torch.zeros(3)
        self.view = self.loads[1:]

    def sample(self, index):
        self.loads += 1
        return self.view[0].item()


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
