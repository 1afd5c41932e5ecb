"""TunedLoader in a plain loop."""

import copy
import os
import pickle

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_dataperf import TunedLoader
from lightning_dataperf.compat import cuda as cuda_api
from tests.support import (
    Features,
    Located,
    Net,
    Numbers,
    children,
    column,
    from_workers,
    retune,
    script_times,
    seed,
    trainer,
    weights,
)


def test_it_finds_workers_for_samples_that_wait_and_says_what_to_paste(said, monkeypatch):
    script_times(monkeypatch, asleep_s=0.02, step_s=0.002)
    with TunedLoader(DataLoader(Located(10**6), 4)) as loader:
        batches = []
        for batch in loader:
            batches.append(batch)
            if len(batches) > 100 and os.getpid() not in batch[1]:  # The main process loads until workers are ready.
                break
    first = loader.decisions[0]
    assert column(batches, 0) == list(range(4 * len(batches)))
    assert first.workers > 2 and first.step < 20 and "I/O wait" in first.reason
    assert os.getpid() not in batches[-1][1]
    assert len(said(" -> ")) == len(loader.decisions)
    assert "DataLoader(..., num_workers=" in said()[-1]


def test_it_reports_its_own_data_time(clock):
    class Slow(Numbers):
        def sample(self, index):
            sleep(0.25)
            return index

    sleep = clock.sleep
    with TunedLoader(DataLoader(Slow(40), 4), max_workers=0) as loader:
        for _ in loader:
            clock.sleep(3)
        clock.sleep(100)
        for _ in loader:
            clock.sleep(3)
            break
        clock.sleep(100)
        loop = loader.report().to_dict()["loops"]["train"]
    assert (loop["steps"], loop["samples"], loop["data_s"], loop["wall_s"]) == (11, 44, 11, 44)
    assert loop["data_fraction"] == 0.25


def test_a_report_inside_the_loop_has_the_finished_steps_and_changes_no_figure(clock):
    class Slow(Numbers):
        def sample(self, index):
            sleep(1)
            return index

    sleep, inside = clock.sleep, []
    with TunedLoader(DataLoader(Slow(4)), max_workers=0) as loader:
        for _ in loader:
            inside.append(loader.report().loops["train"])
            clock.sleep(7)
    loops = [*inside, loader.report().loops["train"]]
    assert [(loop.steps, loop.data_s, loop.wall_s) for loop in loops] == [(n, n, 8 * n) for n in range(5)]


def test_a_report_inside_the_loop_does_not_wait_for_the_device(cuda, monkeypatch):
    monkeypatch.setattr(cuda_api, "in_use", lambda: cuda)
    with TunedLoader(DataLoader(Numbers(8)), max_workers=0) as loader:
        for _ in loader:
            cuda.launch(1)
            loader.report()
        assert cuda.syncs == 0 and loader.report().loops["train"].wall_s == 8


def test_it_stands_in_for_the_loader():
    sampler = DistributedSampler(Numbers(), 2, 0)
    stock = DataLoader(Numbers(), 4, sampler=sampler)
    with TunedLoader(stock) as loader:
        loader.set_epoch(5)
        assert (len(loader), loader.dataset, loader.batch_size, sampler.epoch) == (6, stock.dataset, 4, 5)
        assert column(loader) == column(stock)
        assert len(iter(loader)) == 6
        loader.collate_fn = sum
        assert list(loader) == list(stock) and stock.collate_fn is sum


def test_a_running_loader_can_be_copied():
    with TunedLoader(DataLoader(Numbers(), 4), 1, 1) as loader:
        next(iter(loader))
        for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            with clone:
                assert column(clone) == list(range(48))


def test_an_empty_loader_yields_nothing():
    with TunedLoader(DataLoader(Numbers(0), 4), 2) as loader:
        assert list(loader) == []
        assert loader.report().loops["train"].steps == 0


def test_under_a_trainer_it_gives_the_stock_weights(monkeypatch):
    def fit(wrap):
        seed()
        model = Net()
        trainer(max_epochs=3).fit(model, wrap(DataLoader(Features(), 4, shuffle=True)))
        return weights(model)

    retune(monkeypatch)
    assert fit(TunedLoader) == fit(lambda loader: loader)
    assert not children()


def test_it_wraps_what_fabric_has_set_up():
    fabric = lightning.Fabric(accelerator="cpu")
    with TunedLoader(fabric.setup_dataloaders(DataLoader(Located(), 4)), 1, 1) as loader:
        batches = list(loader)
    assert column(batches, 0) == list(range(48))
    assert from_workers(batches)


def test_the_users_pin_memory_is_honoured(cuda):
    with TunedLoader(DataLoader(Numbers(), 4, pin_memory=True), 1, 1) as loader:
        batches = list(loader)
    assert column(batches) == list(range(48))
    assert set(map(cuda.memory_of, batches)) == {"pinned"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loader": Numbers()}, r"`loader` must be a DataLoader; got Numbers\. For a dataset"),
        ({"loader": None}, "`loader` must be a DataLoader"),
        ({"loader": TunedLoader(DataLoader(torch.zeros(1)))}, "already tuned"),
        ({"min_workers": -1}, "`min_workers` must be 0 or more; got -1"),
        ({"min_workers": True}, "`min_workers` must be a whole number"),
        ({"max_workers": "4"}, "`max_workers` must be a whole number"),
        ({"min_workers": 3, "max_workers": 2}, r"`max_workers` \(2\) is below `min_workers` \(3\)"),
        ({"seed": 1.5}, "`seed` must be a whole number"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TunedLoader(**{"loader": DataLoader(Numbers()), **arguments})
