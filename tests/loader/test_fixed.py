"""Loaders that keep the user's worker count: the stock bytes, through our transport."""

import os
import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from lightning_dataperf import TunedLoader, WorkerTuner
from lightning_dataperf.process import child
from tests.support import Numbers, Recorder, children, column, seed, trainer


class Stream(IterableDataset):
    def __init__(self, length=48):
        self.length = length

    def __iter__(self):
        worker = get_worker_info()
        for index in range(worker.id, self.length, worker.num_workers):
            yield {
                "image": torch.rand(3, 64, 64) + np.random.rand() + random.random(),
                "index": index,
                "name": str(index),
            }


def epochs(loader, count=3):
    seed()
    return [batch for _ in range(count) for batch in loader], torch.rand(()).item()


def assert_same(ours, stock):
    assert ours[1] == stock[1], "the main process's random state"
    for one, other in zip(ours[0], stock[0], strict=True):
        assert one["name"] == other["name"]
        assert torch.equal(one["image"], other["image"]) and torch.equal(one["index"], other["index"])


def set_up(worker_id):
    np.random.seed(worker_id)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True},
        {"prefetch_factor": 1, "worker_init_fn": set_up},
        pytest.param({"multiprocessing_context": "spawn", "persistent_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_an_iterable_gives_the_stock_bytes_although_every_batch_is_kept(said, options):
    def stock():
        return DataLoader(Stream(), 2, num_workers=2, **options)

    expected = epochs(stock())
    with TunedLoader(users := stock(), min_workers=3) as loader:
        assert_same(epochs(loader), expected)
    assert users.collate_fn is default_collate and users.worker_init_fn is options.get("worker_init_fn")
    assert "_get_iterator" not in vars(users)
    assert len(said("keeps your 2 workers")) == 1


def test_batches_come_through_reused_memory_and_not_through_torchs_files():
    assert all(batch["image"].is_shared() for batch in DataLoader(Stream(), 2, num_workers=1))
    with TunedLoader(DataLoader(Stream(), 2, num_workers=1)) as loader:
        seen = [(batch["image"].data_ptr(), batch["image"].is_shared()) for batch in loader]
    assert len(seen) == 24 and len(set(seen)) <= 6 and not any(shared for _, shared in seen)


def test_a_pass_that_is_cut_short_leaves_no_slot_taken():
    with TunedLoader(DataLoader(Stream(), 2, num_workers=1)) as loader:
        assert not any(next(iter(loader))["image"].is_shared() for _ in range(8))
    assert not children()


def test_two_passes_at_once_do_not_overwrite_each_other():
    def pairs(loader):
        seed()
        return [batch["image"].clone() for pair in zip(loader, loader, strict=True) for batch in pair]

    stock = DataLoader(Stream(), 2, num_workers=2)
    with TunedLoader(stock) as loader:
        torch.testing.assert_close(pairs(loader), pairs(stock), rtol=0, atol=0)


@pytest.mark.forks
def test_a_collate_fn_that_keeps_its_batches_finds_them_unchanged():
    kept = []

    def mixing(samples):
        kept.append(default_collate(samples)["image"])
        return kept[-1], kept[0].clone()

    with TunedLoader(DataLoader(Stream(), 2, num_workers=1, collate_fn=mixing)) as loader:
        assert len({first.sum().item() for _, first in loader}) == 1


@pytest.mark.forks
def test_the_users_exception_arrives_as_from_the_stock_loader():
    class Failing(Stream):
        def __iter__(self):
            yield from super().__iter__()
            raise KeyError("no such shard")

    with pytest.raises(KeyError, match="no such shard"):
        list(TunedLoader(DataLoader(Failing(), 2, num_workers=1)))


def test_a_subclass_that_yields_its_batches_gets_the_transport_and_keeps_its_own_code():
    class Doubling(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                yield batch["image"].is_shared(), 2 * batch["index"]

    with TunedLoader(Doubling(Stream(), 2, num_workers=1)) as loader:
        batches = list(loader)
    assert column(batches, 1) == list(range(0, 96, 2)) and not any(shared for shared, _ in batches)


def test_a_trainer_gets_the_stock_bytes():
    def fit(*callbacks):
        seed()
        model = Recorder()
        trainer(*callbacks, max_epochs=2).fit(model, DataLoader(Stream(), 2, num_workers=2))
        return model.batches, torch.rand(()).item()

    ours = fit(WorkerTuner())
    assert_same(ours, fit())
    assert not ours[0][0]["image"].is_shared()


@pytest.mark.skipif(sys.platform != "linux", reason="a hang is seen in /proc")
@pytest.mark.forks
def test_workers_that_hang_get_one_line_while_the_loop_waits(monkeypatch, said):
    class Hanging(IterableDataset):
        def __iter__(self):
            threading.Event().wait()
            yield from Numbers()

    def end_the_workers():
        while not said("hung"):
            threading.Event().wait(0.05)
        for worker in children():
            os.kill(worker.pid, 9)

    monkeypatch.setattr(child, "HANG_S", 0.3)
    threading.Thread(target=end_the_workers, daemon=True).start()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(TunedLoader(DataLoader(Hanging(), num_workers=1, timeout=60)))
    assert len(said("hung")) == 1
